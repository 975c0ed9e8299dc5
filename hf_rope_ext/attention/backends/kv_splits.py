"""Keys that must be dequantized or rotated before attention, prepared one KV split at a time."""

from collections.abc import Iterator

import torch

from hf_rope_ext.attention.backends.tiling import get_key_ranges
from hf_rope_ext.attention.inputs import AttentionInputs
from hf_rope_ext.attention.key_rotation import KeyRotation
from hf_rope_ext.attention.token_order import TokenOrder
from hf_rope_ext.quantization.kv import dequantize_kv, infer_quantization_spec, is_quantized
from hf_rope_ext.utils.memoization import memoize
from hf_rope_ext.utils.memory import ScratchBuffers, allocate_empty, get_compute_dtype

# Elements of K per KV split. With few queries a split should fit in the processor's cache; with many, larger splits
# leave fewer outputs to merge.
_CPU_DECODE_ELEMENTS, _CPU_ELEMENTS, _ACCELERATOR_ELEMENTS = 1 << 20, 1 << 22, 1 << 25
_MAX_DECODE_QUERIES, _MIN_SPLIT_KEYS = 16, 256
_ALL = slice(None)


def get_max_split_elements(device: torch.device) -> int:
    return _CPU_ELEMENTS if device.type == "cpu" else _ACCELERATOR_ELEMENTS


def iter_splits(
    inputs: AttentionInputs, scope: object = None, key_rotation: KeyRotation | None = None
) -> Iterator[AttentionInputs]:
    """Yield the inputs of each KV split of the visible slots. Each overwrites the k and v of the previous one."""
    q, k = inputs[:2]
    (batch, kv_heads, slots, _), (queries, dim) = k.shape, q.shape[2:]
    elements = get_max_split_elements(q.device)
    if q.is_cpu and queries <= _MAX_DECODE_QUERIES:
        elements = _CPU_DECODE_ELEMENTS
        if is_quantized(k):  # casting K to 16 bits would cost more than 16-bit matmuls save
            q = q.to(get_compute_dtype(q))
    size = max(_MIN_SPLIT_KEYS, elements // (batch * kv_heads * dim))
    splits = memoize(scope, _plan_splits, inputs.order, batch, queries, slots, size, q.device)
    scratch, buffers = ScratchBuffers(q), None
    if is_quantized(k):
        buffers = allocate_empty((2, batch, kv_heads, splits[0][0].stop - splits[0][0].start, dim), q)
    for kv_range, order in splits:
        split_k, split_v = load_kv_range(inputs, kv_range, None, scratch, buffers)
        if key_rotation is not None:
            split_k = key_rotation.rotate_split(split_k, kv_range.start, scratch)
        yield inputs._replace(q=q, k=split_k, v=split_v, **({} if order is None else order._asdict()))


def load_kv_range(
    inputs: AttentionInputs,
    kv_range: slice,
    key_rotation: KeyRotation | None,
    scratch: ScratchBuffers,
    buffers: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return k and v in floating point, with k rotated. `buffers` is (2, batch, kv_heads, at least the range, dim)."""
    k, v, dim = inputs.k[:, :, kv_range], inputs.v[:, :, kv_range], inputs.q.shape[3]
    if is_quantized(k):
        buffers = allocate_empty((2, *k.shape[:3], dim), inputs.q) if buffers is None else buffers
        k, v = (
            dequantize_kv(x, infer_quantization_spec(x, dim, is_key=is_key), buffer[:, :, : x.shape[2]], scratch)
            for x, is_key, buffer in zip((k, v), (True, False), buffers, strict=True)
        )
    return k if key_rotation is None else key_rotation.rotate_range(k, kv_range.start), v


def _plan_splits(
    order: TokenOrder | None, batch: int, queries: int, slots: int, size: int, device: torch.device
) -> list[tuple[slice, TokenOrder | None]]:
    """The first split is the longest. Keys keep their indices, so relative distances are preserved."""
    if order is None and slots <= size:
        return [(slice(0, slots), None)]
    if order is None:
        key_indices = torch.arange(slots, device=device)[None]
        query_indices = key_indices[:, slots - queries :]
        order, visible = (
            TokenOrder(*(x.expand(batch, -1) for x in (key_indices, query_indices, 0 * query_indices))),
            range(slots),
        )
    else:
        visible = get_key_ranges(order.to(torch.device("cpu")), _ALL, _ALL)[0] or range(1)
    # From the end, so that few splits intersect the causal diagonal.
    splits = (slice(max(visible.start, stop - size), stop) for stop in range(visible.stop, visible.start, -size))
    return [(kv_range, order._replace(keys=order.keys[:, kv_range])) for kv_range in splits]
