"""Plain attention on torch's fused CPU kernel, which also returns the softmax LSE.

The keys of a query tile are divided into a rectangle and a causal square, which need no mask. Only short tiles that fit
neither, as under a sliding window, are masked.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from hf_rope_ext.attention.inputs import (
    EMPTY_LSE,
    LOG2_E,
    MAX_ACCUMULATED_KEYS,
    AttentionInputs,
    AttentionOutput,
    allocate_grads,
    allocate_output,
    merge_attention_states,
)
from hf_rope_ext.attention.token_order import TokenOrder
from hf_rope_ext.utils.memoization import memoize

_ALL = slice(None)
# The maximum number of queries, and of elements, in one mask.
_MAX_MASKED_QUERIES, _MAX_MASK_ELEMENTS = 256, 1 << 18


class _KernelCall(NamedTuple):
    keys: slice
    causal: bool = False
    mask: torch.Tensor | None = None  # (rows, 1, queries or 1, keys), added to the logits
    fully_masked: torch.Tensor | None = None  # (rows, 1, queries, 1), true where the mask hides every key

    def fold_query_heads(self, x: torch.Tensor, kv_heads: int) -> torch.Tensor:
        """If all queries see the same keys, fold a KV head's query heads into rows, so K and V are read once."""
        if self.causal or (self.mask is not None and self.mask.shape[2] > 1):
            return x
        return x.reshape(len(x), kv_heads, -1, x.shape[3])


class _Tile(NamedTuple):
    rows: slice
    queries: slice
    calls: list[_KernelCall]


def supports_inputs(inputs: AttentionInputs) -> bool:
    return inputs.is_plain and inputs.q.is_cpu


def forward(inputs: AttentionInputs, scope: object = None) -> AttentionOutput:
    tiles = _get_tiles(inputs, scope)
    if len(tiles) == 1 and tiles[0].calls:
        return _attend(inputs, tiles[0])
    out, softmax_lse = result = allocate_output(inputs)
    for tile in tiles:
        index = tile.rows, _ALL, tile.queries
        out[index], softmax_lse[index] = _attend(inputs, tile) if tile.calls else (0, EMPTY_LSE)
    return result


def _attend(inputs: AttentionInputs, tile: _Tile) -> AttentionOutput:
    q = _make_last_dim_contiguous(inputs.q[tile.rows, :, tile.queries])

    def run_kernel(call: _KernelCall) -> AttentionOutput:
        k, v = (_make_last_dim_contiguous(x[tile.rows, :, call.keys]) for x in (inputs.k, inputs.v))
        out, softmax_lse = torch._scaled_dot_product_flash_attention_for_cpu(
            call.fold_query_heads(q, k.shape[1]), k, v, is_causal=call.causal, attn_mask=call.mask, scale=inputs.scale
        )
        softmax_lse = softmax_lse.reshape(*q.shape[:3], 1).mul_(LOG2_E)
        if call.fully_masked is not None:
            softmax_lse.masked_fill_(call.fully_masked, EMPTY_LSE)
        return AttentionOutput(out.reshape(q.shape), softmax_lse)

    return functools.reduce(merge_attention_states, map(run_kernel, tile.calls))


def backward(
    inputs: AttentionInputs, out: torch.Tensor, softmax_lse: torch.Tensor, grad: torch.Tensor
) -> list[torch.Tensor]:
    grads = grad_q, grad_k, grad_v, _, _ = [x.zero_() for x in allocate_grads(inputs)]
    softmax_lse = softmax_lse / LOG2_E
    for tile in _get_tiles(inputs):
        index, d_queries = (tile.rows, _ALL, tile.queries), []
        for call in tile.calls:
            keys = tile.rows, _ALL, call.keys
            k, v = _make_last_dim_contiguous(inputs.k[keys]), _make_last_dim_contiguous(inputs.v[keys])
            tile_grad, q, tile_out, tile_lse = (
                call.fold_query_heads(x[index], k.shape[1]) for x in (grad, inputs.q, out, softmax_lse)
            )
            args = (
                _make_last_dim_contiguous(tile_grad),
                _make_last_dim_contiguous(q),
                k,
                v,
                tile_out,
                tile_lse.squeeze(3),
            )
            d_q, d_k, d_v = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *args, 0.0, call.causal, attn_mask=call.mask, scale=inputs.scale
            )
            d_queries.append(d_q.reshape(grad_q[index].shape).to(softmax_lse.dtype))
            grad_k[keys].add_(d_k)
            grad_v[keys].add_(d_v)
        grad_q[index] = sum(d_queries)
    return grads


def _make_last_dim_contiguous(x: torch.Tensor) -> torch.Tensor:
    return x if x.stride(3) == 1 else x.contiguous()


def _get_tiles(inputs: AttentionInputs, scope: object = None) -> list[_Tile]:
    if (order := inputs.order) is not None:
        return memoize(scope, _plan_tiles, order, inputs.q.dtype)
    queries, keys = inputs.q.shape[2], inputs.k.shape[2]
    shared = keys if queries == 1 else keys - queries
    square = [_KernelCall(slice(shared, keys), causal=True)] if shared < keys else []
    return [_Tile(_ALL, _ALL, [*(_KernelCall(slice(*kv_range)) for kv_range in _split_kv_range(0, shared)), *square])]


def _split_kv_range(start: int, stop: int) -> Iterator[tuple[int, int]]:
    return (
        (split_start, min(split_start + MAX_ACCUMULATED_KEYS, stop))
        for split_start in range(start, stop, MAX_ACCUMULATED_KEYS)
    )


def _plan_tiles(order: TokenOrder, dtype: torch.dtype) -> list[_Tile]:
    (rows, queries), slots = order.queries.shape, order.keys.shape[1]
    if rows == 1 or not any(x.stride(0) for x in order):  # every row is the same
        return [_Tile(_ALL, *tile) for tile in _SequencePlanner(order, 0, dtype).iter_tiles(0, queries)]
    # For few queries, as in decoding, one masked call is faster than one call per sequence.
    if queries <= _MAX_MASKED_QUERIES and queries * slots <= MAX_ACCUMULATED_KEYS:
        visible_slots = order.visible(_ALL, _ALL, _ALL).flatten(0, 1).any(0).nonzero()
        calls = (
            [_build_masked_call(order, _ALL, _ALL, slice(int(visible_slots[0]), int(visible_slots[-1]) + 1), dtype)]
            if len(visible_slots)
            else []
        )
        return [_Tile(_ALL, _ALL, calls)]
    return [
        _Tile(slice(row, row + 1), *tile)
        for row in range(rows)
        for tile in _SequencePlanner(order, row, dtype).iter_tiles(0, queries)
    ]


def _build_masked_call(order: TokenOrder, rows: slice, queries: slice, keys: slice, dtype: torch.dtype) -> _KernelCall:
    visible = order.visible(rows, queries, keys).unsqueeze(1)
    fully_masked = ~visible.any(3, keepdim=True)
    return _KernelCall(
        keys,
        mask=torch.where(visible, 0.0, -math.inf).to(dtype),
        fully_masked=fully_masked if fully_masked.any() else None,
    )


class _SequencePlanner:
    """One sequence's order, on the host. Key ranges are token indices, which `_get_slots` maps to padded slots."""

    def __init__(self, order: TokenOrder, row: int, dtype: torch.dtype) -> None:
        self.order, self.rows, self.dtype = order, slice(row, row + 1), dtype
        keys = order.keys[row].numpy()
        self.token_slots = np.flatnonzero(keys >= 0)
        key_indices = keys[self.token_slots]
        self.start = np.searchsorted(key_indices, order.first[row].numpy())
        self.stop = np.maximum(self.start, np.searchsorted(key_indices, order.queries[row].numpy(), side="right"))

    def iter_tiles(self, begin: int, end: int) -> Iterator[tuple[slice, list[_KernelCall]]]:
        """Divide the queries from `begin` to `end` into tiles, each with the kernel calls that cover its keys."""
        queries = slice(begin, end)
        if (calls := self._plan_calls(queries)) is not None:
            yield queries, calls
            return
        # Prefer to split at a document or chunk boundary.
        jumps = np.flatnonzero((np.diff(self.start[queries]) > 1) | (np.diff(self.stop[queries]) > 1)) + begin + 1
        middle = int(jumps[len(jumps) // 2]) if len(jumps) else (begin + end) // 2
        yield from self.iter_tiles(begin, middle)
        yield from self.iter_tiles(middle, end)

    def _plan_calls(self, queries: slice) -> list[_KernelCall] | None:
        """None if these queries would need too large a mask."""
        start, stop = self.start[queries], self.stop[queries]
        count = len(start)
        if (start == stop).all():
            return []
        if start[0] == start[-1] and stop[0] == stop[-1]:
            return self._plan_rectangle(queries, start[0], stop[0])
        if start[0] == start[-1] < stop[0] and (np.diff(stop) == 1).all():
            square = self._get_slots(stop[0] - 1, stop[-1])
            if square.stop - square.start == count:
                return [*self._plan_rectangle(queries, start[0], stop[0] - 1), _KernelCall(square, causal=True)]

        has_rectangle = stop[0] - start[-1] > 2 * count
        ragged = [(start[0], start[-1]), (stop[0], stop[-1])] if has_rectangle else [(start[0], stop[-1])]
        edges = [self._get_slots(*edge) for edge in ragged if edge[0] < edge[1]]
        if count > _MAX_MASKED_QUERIES or count * sum(edge.stop - edge.start for edge in edges) > _MAX_MASK_ELEMENTS:
            return None
        calls = [_build_masked_call(self.order, self.rows, queries, edge, self.dtype) for edge in edges]
        return calls + self._plan_rectangle(queries, start[-1], stop[0]) if has_rectangle else calls

    def _plan_rectangle(self, queries: slice, start: int, stop: int) -> list[_KernelCall]:
        """For keys that all these queries see. Padding among them is hidden by one query's mask."""
        calls = []
        for low, high in _split_kv_range(start, stop):
            keys, one_query = self._get_slots(low, high), slice(queries.start, queries.start + 1)
            has_padding = keys.stop - keys.start > high - low
            calls.append(
                _build_masked_call(self.order, self.rows, one_query, keys, self.dtype)
                if has_padding
                else _KernelCall(keys)
            )
        return calls

    def _get_slots(self, start: int, stop: int) -> slice:
        return slice(int(self.token_slots[start]), int(self.token_slots[stop - 1]) + 1)
