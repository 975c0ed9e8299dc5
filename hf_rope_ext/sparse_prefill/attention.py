"""Sparse attention: dense attention to the keys that are never skipped, merged with that to the selected blocks."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

import torch

from hf_rope_ext.attention import dispatch
from hf_rope_ext.attention.backends.block_sparse import BlockList
from hf_rope_ext.attention.backends.kv_splits import load_kv_range
from hf_rope_ext.attention.inputs import AttentionInputs, AttentionOutput, merge_attention_states
from hf_rope_ext.attention.lag_attention import check_inputs
from hf_rope_ext.attention.segments import add_sink_logits
from hf_rope_ext.sparse_prefill.plan import QueryGroup, SparsePlan
from hf_rope_ext.sparse_prefill.selection import select_blocks
from hf_rope_ext.utils.memory import ScratchBuffers, allocate_token_major, needs_grad


class BlockSelection(NamedTuple):
    """The blocks that one query group selected from one range of keys."""

    inputs: AttentionInputs
    blocks: BlockList
    softmax_lse: torch.Tensor
    """Over all keys that the group attended to: a key's weight is 2^(its base-2 logit in `inputs` − this)."""


Observer = Callable[[list[BlockSelection]], None]
_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


@contextlib.contextmanager
def observe_selections(observer: Observer) -> Iterator[None]:
    """Call `observer` with the block selections of each query group that has any."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def sparse_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    plan: SparsePlan,
    threshold: float,
    rank: int | None = None,
    scale: float | None = None,
    sink_logits: torch.Tensor | None = None,
) -> torch.Tensor:
    """Sparse `lag_attention` or `dual_chunk_attention` for one sequence. The queries of a tile share their selection,
    so later queries influence earlier ones.

    Args:
        threshold: the attention weight that some key of a block must get from some query. 0 selects every block.
        rank: the rank of the projection in which keys are scored; head_dim / 4 by default.
    """
    check_inputs(q, k, v, None, None)
    if needs_grad(q, k, v):
        raise ValueError("Sparse attention has no gradient. Call it under torch.no_grad().")
    out, rank = allocate_token_major(q), min(q.shape[3], rank or max(1, q.shape[3] // 4))
    with torch.autocast(q.device.type, enabled=False):
        for group in plan.query_groups:
            inputs = AttentionInputs.from_qkv(
                q[:, :, group.queries], k[:, :, : group.keys], v[:, :, : group.keys], None, scale
            )
            out[:, :, group.queries] = _attend(inputs, group, threshold, rank, sink_logits, plan)
    return out


def _attend(
    inputs: AttentionInputs,
    group: QueryGroup,
    threshold: float,
    rank: int,
    sink_logits: torch.Tensor | None,
    scope: object,
) -> torch.Tensor:
    """The far segments come last, since the contrast measures them against the near ones."""
    selections: dict[int, tuple[AttentionInputs, BlockList]] = {}
    segments = [segment_plan.segment for segment_plan in group.segment_plans]
    get_query = functools.cache(lambda index: segments[index].rotate_query(inputs.q))

    def attend_dense(index: int) -> Iterator[AttentionOutput]:
        for order in group.segment_plans[index].dense_orders:
            dense = AttentionInputs.from_qkv(get_query(index), inputs.k, inputs.v, order, inputs.scale)
            yield dispatch.forward(dense, scope, segments[index].key_rotation)

    def attend_selected(index: int, known_lse: torch.Tensor) -> Iterator[AttentionOutput]:
        if (kv_range := group.segment_plans[index].sparse_range) is not None:
            k, v = inputs.k[:, :, kv_range], inputs.v[:, :, kv_range]
            if key_rotation := segments[index].key_rotation:
                k, v = load_kv_range(inputs, kv_range, key_rotation, ScratchBuffers(inputs.q))
            sparse = AttentionInputs.from_qkv(get_query(index), k, v, None, inputs.scale)
            selections[index] = sparse, select_blocks(sparse, known_lse, threshold, rank)
            yield dispatch.forward_block_sparse(*selections[index])

    def unshift_lse(index: int, output: AttentionOutput) -> torch.Tensor:
        return segments[index].shift_lse(output.softmax_lse.clone(), near, sign=-1)

    near_count = 1 if group.segments is None else group.segments.near_count
    near = functools.reduce(merge_attention_states, (x for index in range(near_count) for x in attend_dense(index)))
    near = add_sink_logits(near, sink_logits)
    for index in range(near_count):
        near = functools.reduce(merge_attention_states, attend_selected(index, near.softmax_lse), near)
    merged = near
    for index in range(near_count, len(segments)):
        far = list(attend_dense(index))
        known_lse = functools.reduce(torch.logaddexp2, (x.softmax_lse for x in far), unshift_lse(index, merged))
        for output in [*far, *attend_selected(index, known_lse)]:
            segments[index].shift_lse(output.softmax_lse, near, sign=1)
            merged = merge_attention_states(merged, output)
    if selections and (observer := _observer.get()):
        observer([BlockSelection(*selection, unshift_lse(index, merged)) for index, selection in selections.items()])
    return merged.out
