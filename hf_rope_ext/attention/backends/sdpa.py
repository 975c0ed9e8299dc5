"""Plain attention through torch's public SDPA, without repeating K and V or a dense mask. It returns no LSE."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint

from hf_rope_ext.attention.inputs import MAX_ACCUMULATED_KEYS, AttentionInputs
from hf_rope_ext.attention.token_order import TokenOrder
from hf_rope_ext.utils.memoization import memoize

# The maximum number of mask elements built at once.
_CPU_MASK_ELEMENTS = 1 << 22
_CUDA_MASK_ELEMENTS = 1 << 27
_ALL = slice(None)


def supports_inputs(inputs: AttentionInputs) -> bool:
    """Whether a fused kernel gives the output in linear memory."""
    q, keys = inputs.q, inputs.k.shape[2]
    batch, _, queries, _ = q.shape
    if queries == 1:
        return not (q.is_cpu and q.dtype == torch.float32 and keys > MAX_ACCUMULATED_KEYS)
    on_cuda = q.is_cuda and q.dtype != torch.float64
    if inputs.order is not None:
        return on_cuda or (q.is_cpu and batch * queries * keys <= _CPU_MASK_ELEMENTS)
    if queries == keys:
        return on_cuda or q.is_cpu
    return on_cuda and not torch.compiler.is_compiling()


def attend(inputs: AttentionInputs, scope: object = None) -> torch.Tensor:
    (q, k, v), order, scale = inputs[:3], inputs.order, inputs.scale
    queries, keys = q.shape[2], k.shape[2]
    if queries == 1 and order is None and _has_flash(q, k, v):
        # FlashAttention splits one query's keys across the GPU. By default SDPA selects cuDNN on an H100, which builds
        # a new plan for every length.
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return F.scaled_dot_product_attention(q, k, v, scale=scale, enable_gqa=True)
    if queries == 1:
        # A KV head's query heads are rows of one matmul, so K and V are read once.
        mask = None if order is None else memoize(scope, build_dense_mask, order)
        rows = q.reshape(*k.shape[:2], -1, q.shape[3])
        return F.scaled_dot_product_attention(rows, k, v, mask, scale=scale).reshape(q.shape)
    if order is not None:
        return _attend_masked_tiles(q, k, v, order, scale)
    if queries == keys:
        return _attend_gqa(q, k, v, is_causal=True, scale=scale)
    return _attend_gqa(q, k, v, attn_mask=causal_lower_right(queries, keys), scale=scale)


def build_dense_mask(order: TokenOrder) -> torch.Tensor:
    return order.visible(_ALL, _ALL, _ALL).unsqueeze(1)


def _has_flash(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> bool:
    if not q.is_cuda or torch.compiler.is_compiling():
        return False
    return can_use_flash_attention(SDPAParams(q, k, v, None, 0.0, False, True))


def _attend_gqa(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any) -> torch.Tensor:
    flash = q.dtype.itemsize == 2 and q.shape[-1] <= 256 and options.get("is_causal")
    if q.is_cpu or q.shape[1] == k.shape[1] or (flash and torch.cuda.get_device_capability(q.device)[0] >= 8):
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)
    return _attend_per_kv_head(q, k, v, **options)


def _attend_per_kv_head(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any) -> torch.Tensor:
    """CUDA's memory-efficient kernel does not support GQA, and `enable_gqa` would select the quadratic kernel."""
    group = q.shape[1] // k.shape[1]
    outputs = [
        F.scaled_dot_product_attention(heads, key.expand(-1, group, -1, -1), value.expand(-1, group, -1, -1), **options)
        for heads, key, value in zip(q.split(group, 1), k.split(1, 1), v.split(1, 1), strict=True)
    ]
    return torch.cat(outputs, 1)


def _attend_masked(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, order: TokenOrder, scale: float, queries: slice, keys: slice
) -> torch.Tensor:
    mask = order.visible(_ALL, queries, keys).unsqueeze(1)
    return _attend_gqa(q, k[:, :, keys], v[:, :, keys], attn_mask=mask, scale=scale)


def _attend_masked_tiles(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, order: TokenOrder, scale: float
) -> torch.Tensor:
    batch, queries, keys = q.shape[0], q.shape[2], k.shape[2]
    tile_queries = max(1, _CUDA_MASK_ELEMENTS // (batch * keys))
    if tile_queries >= queries:
        return _attend_masked(q, k, v, order, scale, _ALL, _ALL)
    outputs = []
    for index, tile in enumerate(q.split(tile_queries, 2)):
        stop = index * tile_queries + tile.shape[2]
        slices = slice(index * tile_queries, stop), slice(keys - queries + stop)
        # Recomputed in backward: the masks, if kept, would add up to a dense one.
        outputs.append(checkpoint(_attend_masked, tile, k, v, order, scale, *slices, use_reentrant=False))
    return torch.cat(outputs, 2)
