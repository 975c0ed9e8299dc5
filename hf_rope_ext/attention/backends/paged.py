"""Attention on a paged KV cache, one KV split at a time, each copied into one fixed-size buffer.

Short sequences share a KV split, and pages that sequences share are copied once, so a batch takes few calls.
"""

import functools
from collections.abc import Callable

import torch

from hf_rope_ext.attention.backends.page_splits import PageSplit, SequenceGroup, plan_page_splits
from hf_rope_ext.attention.inputs import (
    EMPTY_LSE,
    AttentionInputs,
    AttentionOutput,
    allocate_output,
    merge_attention_states,
)
from hf_rope_ext.attention.key_rotation import KeyRotation
from hf_rope_ext.utils.memoization import memoize
from hf_rope_ext.utils.memory import ScratchBuffers, allocate_empty
from hf_rope_ext.utils.triton_support import use_triton

# Elements of K per KV split. On a CPU, a split fits in the processor's cache.
_CPU_SPLIT_ELEMENTS, _ACCELERATOR_SPLIT_ELEMENTS = 1 << 21, 1 << 25
# `dispatch.forward_split`, which is passed in because `dispatch` imports this module.
SplitForward = Callable[[AttentionInputs, object, ScratchBuffers | None], AttentionOutput]


class Workspace:
    """Buffers for `keys` keys, which all layers reuse. `like` gives the dtype and device."""

    def __init__(self, like: torch.Tensor, kv_heads: int, dim: int, keys: int | None = None) -> None:
        self.keys = keys or (_CPU_SPLIT_ELEMENTS if like.is_cpu else _ACCELERATOR_SPLIT_ELEMENTS) // (kv_heads * dim)
        self.buffer, self.scratch = allocate_empty((self.keys, kv_heads, 2 * dim), like), ScratchBuffers(like)


class PagedKV:
    """Replaces both k and v in `AttentionInputs`, whose `order` then numbers keys by their index in the sequence.

    Args:
        cache: (pages, page size, kv_heads, 2·dim), each key beside its value.
        table: (rows, pages), each sequence's pages in order.
        keys: the length of the longest sequence.
    """

    requires_grad = False

    def __init__(self, cache: torch.Tensor, table: torch.Tensor, keys: int, workspace: Workspace) -> None:
        self.cache, self.table, self.workspace = cache, table, workspace
        self.shape, self.dtype = (len(table), cache.shape[2], keys, cache.shape[3] // 2), cache.dtype

    def copy_slots(self, slots: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Return k and v at `slots`, (rows, keys). The next call overwrites them."""
        cache, buffer = self.cache, self.workspace.buffer[: slots.numel()]
        if cache.stride(0) == cache.shape[1] * cache.stride(1):
            torch.index_select(cache.flatten(0, 1), 0, slots.view(-1), out=buffer)
        else:  # there are gaps between the pages
            buffer = cache[slots // cache.shape[1], slots % cache.shape[1]]
        return buffer.view(*slots.shape, *cache.shape[2:]).transpose(1, 2).chunk(2, 3)


def forward(
    inputs: AttentionInputs,
    paged: PagedKV,
    scope: object,
    forward_split: SplitForward,
    key_rotation: KeyRotation | None = None,
) -> AttentionOutput:
    sizes = inputs.q.shape[2], paged.shape[2], paged.cache.shape[1], paged.workspace.keys
    group_lists = memoize(scope, plan_page_splits, inputs.order, paged.table, *sizes)
    is_decode = sizes[0] == 1 and not use_triton(inputs.q)

    def attend(group_inputs: AttentionInputs, split: PageSplit, rows: torch.Tensor | None = None) -> AttentionOutput:
        k, v = paged.copy_slots(split.slots)
        if len(k) < len(group_inputs.q):
            if is_decode and group_inputs.is_plain and key_rotation is None:
                return _attend_shared_keys(group_inputs, k, v, forward_split)
            k, v = (x.expand(len(group_inputs.q), -1, -1, -1) for x in (k, v))
        if key_rotation is not None:  # sequences that share pages may still shift the keys differently
            k = key_rotation.rotate_gathered(k, rows, split.key_indices)
        keys, queries, first = split.order or (None, None, None)
        split_inputs = group_inputs._replace(k=k, v=v, keys=keys, queries=queries, first=first)
        return forward_split(split_inputs, scope, paged.workspace.scratch)

    def attend_groups(groups: list[SequenceGroup]) -> AttentionOutput:
        if groups and groups[0].rows is None:
            return functools.reduce(merge_attention_states, (attend(inputs, split) for split in groups[0].splits))
        out, softmax_lse = allocate_output(inputs)
        out, softmax_lse = out.zero_().to(softmax_lse.dtype), softmax_lse.fill_(EMPTY_LSE)
        for rows, splits in groups:
            group_inputs = inputs._replace(q=inputs.q[rows], shear=None if inputs.shear is None else inputs.shear[rows])
            result = functools.reduce(merge_attention_states, (attend(group_inputs, split, rows) for split in splits))
            out[rows], softmax_lse[rows] = result.out.to(out.dtype), result.softmax_lse
        return AttentionOutput(out, softmax_lse)

    return functools.reduce(merge_attention_states, map(attend_groups, group_lists or [[]]))


def _attend_shared_keys(
    inputs: AttentionInputs,
    k: torch.Tensor,
    v: torch.Tensor,
    forward_split: SplitForward,
) -> AttentionOutput:
    """Plain decode attention for sequences that all see every key of `k`, with the batch folded into the heads."""
    (batch, heads, _, dim), kv_heads = inputs.q.shape, k.shape[1]
    q = inputs.q.view(batch, kv_heads, -1, dim).transpose(0, 1).reshape(1, -1, 1, dim)
    result = forward_split(AttentionInputs.from_qkv(q, k, v, None, inputs.scale), None, None)
    return AttentionOutput._make(
        x.reshape(kv_heads, batch, -1).transpose(0, 1).reshape(batch, heads, 1, -1) for x in result
    )
