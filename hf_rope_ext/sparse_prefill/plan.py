"""Which keys a prefill chunk attends to densely, and which are scored for selection. It depends only on lengths."""

import itertools
from collections.abc import Hashable
from typing import NamedTuple, Protocol

import torch

from hf_rope_ext.attention.backends.block_sparse import BLOCK
from hf_rope_ext.attention.segments import KVSegment, KVSegments, unbind_segments
from hf_rope_ext.attention.token_order import TokenOrder
from hf_rope_ext.utils.memoization import MemoizationScope

# The number of keys before a query group that are never skipped.
LOCAL_WINDOW = 512


class _Limits(NamedTuple):
    max_group_queries: int  # a group shares one low-rank projection and one local window
    min_queries: int  # below either minimum, selection costs more than it saves
    min_keys: int


# Qwen3.8-27B's heads × dims, at which an H100 gained 2.5 times over dense attention on 65,536 keys.
_REFERENCE_WIDTH = 6144


def _get_limits(device: torch.device, width: int) -> _Limits:
    """On an accelerator, selection has a fixed host overhead, so a smaller `width` needs more keys to repay it."""
    if device.type == "cpu":
        return _Limits(1024, 16, 1024)
    return _Limits(8192, 256, 32_768 * _REFERENCE_WIDTH // min(width, _REFERENCE_WIDTH))


def get_min_sparse_keys(device: torch.device, width: int) -> int:
    """No query with fewer keys than this skips any."""
    return BLOCK + _get_limits(device, width).min_keys + LOCAL_WINDOW


class SegmentPlan(NamedTuple):
    """The dense and the sparse keys of one KV segment."""

    segment: KVSegment
    dense_orders: list[TokenOrder]
    sparse_range: slice | None  # whole blocks, visible to every query of the group


class QueryGroup(NamedTuple):
    queries: slice
    keys: int
    segments: KVSegments | None
    segment_plans: list[SegmentPlan]  # one per KV segment, or one for all keys


class SegmentSource(Hashable, Protocol):
    """The part of `PositionEncoding` that sparse prefill needs."""

    def build_segments(self, query_count: int, key_count: int) -> KVSegments | None: ...

    def get_segment_boundaries(self, key_count: int) -> list[int]: ...


class SparsePlan(MemoizationScope):
    """For the last `queries` tokens of one unpadded document of `keys` tokens. It needs no device-to-host sync.

    Args:
        encoding: None for plain causal attention.
        width: the query heads × their dims.
    """

    def __init__(
        self,
        queries: int,
        keys: int,
        device: torch.device,
        encoding: SegmentSource | None = None,
        width: int = _REFERENCE_WIDTH,
    ) -> None:
        limits, past = _get_limits(device, width), keys - queries
        key_indices = torch.arange(keys, device=device)[None]
        self.query_groups = []
        for start, stop in itertools.pairwise(_get_group_boundaries(past, keys, limits.max_group_queries, encoding)):
            query_indices = torch.arange(start, stop, device="cpu")[None]
            segments = None if encoding is None else encoding.build_segments(stop - start, stop)
            ranges = (
                [(0 * query_indices, query_indices)]
                if segments is None
                else list(zip(segments.first, segments.last, strict=True))
            )
            segments = segments and segments.to(device)
            unbound = (
                [KVSegment(TokenOrder(key_indices, query_indices, query_indices))]
                if segments is None
                else unbind_segments(segments, 1)
            )
            segment_plans = [
                SegmentPlan(segment, *_partition_keys(first, last, start, key_indices[:, :stop], limits))
                for segment, (first, last) in zip(unbound, ranges, strict=True)
            ]
            self.query_groups.append(QueryGroup(slice(start - past, stop - past), stop, segments, segment_plans))


def _get_group_boundaries(past: int, keys: int, max_queries: int, encoding: SegmentSource | None) -> list[int]:
    """Return the boundaries of the query groups. No group crosses a segment boundary."""
    segment_boundaries = [] if encoding is None else encoding.get_segment_boundaries(keys)
    boundaries = sorted({past, keys, *(index for index in segment_boundaries if past < index < keys)})
    return [
        *(index for start, stop in itertools.pairwise(boundaries) for index in range(start, stop, max_queries)),
        keys,
    ]


def _partition_keys(
    first: torch.Tensor, last: torch.Tensor, group_start: int, key_indices: torch.Tensor, limits: _Limits
) -> tuple[list[TokenOrder], slice | None]:
    """Divide the keys from `first` to `last` into dense ranges and one range that is scored for selection."""
    start = max(int(first.max()), BLOCK)
    count = (min(int(last.min()) + 1, group_start - LOCAL_WINDOW) - start) // BLOCK * BLOCK
    ranges, sparse_range = [(first, last)], None
    if count >= limits.min_keys and first.shape[1] >= limits.min_queries:
        ranges = [(first, last.clamp_max(start - 1)), (first.clamp_min(start + count), last)]
        sparse_range = slice(start, start + count)
    return [
        TokenOrder(key_indices, high, low).to(key_indices.device) for low, high in ranges if (low <= high).any()
    ], sparse_range
