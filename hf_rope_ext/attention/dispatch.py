"""Backend selection for attention over one range of keys.

docs/results/cpu.md has the timings for each choice. `scope` is the `MemoizationScope` in which a model's layers share
what they derive from the token order. It never changes a result.
"""

import functools
from types import ModuleType

import torch

from hf_rope_ext.attention.backends import cpu_flash, decode, kv_splits, paged, sdpa, tiled
from hf_rope_ext.attention.backends.block_sparse import BlockList, attend_gathered
from hf_rope_ext.attention.inputs import AttentionInputs, AttentionOutput, merge_attention_states
from hf_rope_ext.attention.key_rotation import KeyRotation
from hf_rope_ext.quantization.kv import is_quantized
from hf_rope_ext.utils.memory import ScratchBuffers
from hf_rope_ext.utils.triton_support import use_triton

# The Triton kernels dequantize K and V for every query tile. From this many query rows per KV head, dequantizing once
# beforehand is faster.
_MIN_ROWS_TO_DEQUANTIZE_FIRST = 8192


def _import_triton_backend() -> ModuleType:
    from hf_rope_ext.attention.backends.triton import attention

    return attention


def forward(inputs: AttentionInputs, scope: object = None, key_rotation: KeyRotation | None = None) -> AttentionOutput:
    if isinstance(inputs.k, paged.PagedKV):
        return paged.forward(inputs, inputs.k, scope, forward_split, key_rotation)
    if key_rotation is not None or _should_dequantize_first(inputs):
        splits = kv_splits.iter_splits(inputs, scope, key_rotation)
        return functools.reduce(merge_attention_states, (forward_split(split, scope) for split in splits))
    if use_triton(inputs.q):
        return _import_triton_backend().forward(inputs)
    return cpu_flash.forward(inputs, scope) if cpu_flash.supports_inputs(inputs) else tiled.forward(inputs)


def forward_split(inputs: AttentionInputs, scope: object, scratch: ScratchBuffers | None = None) -> AttentionOutput:
    """`forward` for one KV split, whose k and v are in floating point. Successive splits may share `scratch`."""
    if not inputs.is_plain and decode.supports_inputs(inputs) and not use_triton(inputs.q):
        return decode.forward(inputs, scope, scratch)
    return forward(inputs, scope)


def forward_block_sparse(inputs: AttentionInputs, blocks: BlockList) -> AttentionOutput:
    """Plain attention for one sequence, in which each query tile attends to every key of its selected blocks."""
    if use_triton(inputs.q):
        return _import_triton_backend().forward_block_sparse(inputs, blocks)
    return attend_gathered(inputs, blocks, forward)


def _should_dequantize_first(inputs: AttentionInputs) -> bool:
    if not is_quantized(inputs.k):
        return False
    _, heads, queries, _ = inputs.q.shape
    return heads // inputs.k.shape[1] * queries >= _MIN_ROWS_TO_DEQUANTIZE_FIRST or not use_triton(inputs.q)


def backward(
    inputs: AttentionInputs, merged: AttentionOutput, grad: torch.Tensor, key_rotation: KeyRotation | None = None
) -> list[torch.Tensor]:
    """Return gradients as in `allocate_grads`. If `merged` includes other keys, they are the merged softmax's."""
    if key_rotation is not None:
        grad_q, grad_k, *others = backward(inputs._replace(k=key_rotation.rotate_range(inputs.k)), merged, grad)
        return [grad_q, key_rotation.rotate_range(grad_k, inverse=True), *others]
    if use_triton(inputs.q):
        return _import_triton_backend().backward(inputs, *merged, grad)
    return (cpu_flash if cpu_flash.supports_inputs(inputs) else tiled).backward(inputs, *merged, grad)


def try_attend_without_lse(
    inputs: AttentionInputs, scope: object = None, layer_scope: object = None
) -> torch.Tensor | None:
    """Return the output from a faster backend that gives no LSE, or None. `layer_scope` memoizes γ's tables."""
    if is_quantized(inputs.k) or isinstance(inputs.k, paged.PagedKV):
        return None
    uses_triton = use_triton(inputs.q)
    if inputs.is_plain:
        prefers_triton = uses_triton and _import_triton_backend().prefers_triton_over_sdpa(
            inputs.q, inputs.k, inputs.order
        )
        return sdpa.attend(inputs, scope) if sdpa.supports_inputs(inputs) and not prefers_triton else None
    return decode.attend(inputs, layer_scope, scope) if decode.supports_inputs(inputs) and not uses_triton else None


def needs_host_sync(inputs: AttentionInputs) -> bool:
    """Whether the backend reads `order` on the host to skip keys, which a CUDA graph cannot replay."""
    return _should_dequantize_first(inputs) or (inputs.q.shape[2] > 1 and not use_triton(inputs.q))
