"""The slots of a paged KV cache that each attention call reads. They are planned once for all layers."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch

from hf_rope_ext.attention.token_order import TokenOrder

# The overhead of one call, as a fraction of a full KV split's cost. It is the most padding that a split may have, and
# the least saving for which a shared prefix gets its own split.
_CALL_OVERHEAD = 1 / 8
# The maximum number of sequences that share one copy of a prefix, which bounds the size of their logits.
_MAX_SHARING_SEQUENCES = 32


class PageSplit(NamedTuple):
    """Sequences are right-aligned. Padding repeats a sequence's first key, since an unwritten slot may hold NaN."""

    slots: torch.Tensor  # (rows, keys), or (1, keys) if the rows have them in common
    order: TokenOrder | None  # numbers each key by its column
    key_indices: torch.Tensor  # like `slots`: the index of each key in its row


class SequenceGroup(NamedTuple):
    """Sequences, and the KV splits in which they are batched."""

    rows: torch.Tensor | None  # None for all
    splits: list[PageSplit]


class _KVRange(NamedTuple):
    row: int
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


def plan_page_splits(
    order: TokenOrder | None, table: torch.Tensor, queries: int, keys: int, page_size: int, capacity: int
) -> list[list[SequenceGroup]]:
    """Cover the visible keys with KV splits of at most `capacity` slots. Groups in one list have disjoint rows."""
    batch_size, device = len(table), table.device
    if order is None:
        last = torch.arange(keys - queries, keys, device=device).expand(batch_size, -1)
        first, ranges = torch.zeros_like(last), [_KVRange(row, 0, keys) for row in range(batch_size)]
    else:
        last, first = order.queries, order.first
        bounds = torch.stack([first[:, 0], last[:, -1] + 1], 1).tolist()
        ranges = [_KVRange(row, start, stop) for row, (start, stop) in enumerate(bounds) if start < stop]

    def build_group(members: list[_KVRange], is_shared: bool) -> SequenceGroup:
        rows, start, stop = torch.tensor(sorted(members)).to(device, non_blocking=True).unsqueeze(2).unbind(1)
        rows, lengths, splits = rows[:, 0], [kv_range.length for kv_range in members], []
        query_indices, first_indices, copied_rows = (
            last[rows],
            torch.maximum(first[rows], start),
            slice(1 if is_shared else None),
        )
        columns = torch.arange(min(max(lengths), capacity), device=device).expand(len(members), -1)
        is_padded = min(lengths) < max(lengths)
        # From the end, so that few splits intersect the causal diagonal.
        for end_offset in range(0, max(lengths), capacity):
            split_columns = columns[:, : max(lengths) - end_offset]
            base = stop - end_offset - split_columns.shape[1]
            key_indices = torch.maximum(base[copied_rows] + split_columns[copied_rows], start[copied_rows])
            slots = (
                table[rows[copied_rows, None], key_indices // page_size].long() * page_size + key_indices % page_size
            )
            split_order = TokenOrder(
                split_columns, (query_indices - base).clamp_min_(-1), (first_indices - base).clamp_min_(0)
            )
            ends_at_query = end_offset == 0 and not is_shared
            is_causal = (queries == 1 or (order is None and keys <= capacity)) and ends_at_query and not is_padded
            splits.append(PageSplit(slots, None if is_causal else split_order, key_indices))
        return SequenceGroup(None if len(members) == batch_size else rows, splits)

    shared = (
        list(_group_shared_prefixes(ranges, table, page_size, capacity)) if queries == 1 and len(ranges) > 1 else []
    )
    shared_stops = {kv_range.row: kv_range.stop for members in shared for kv_range in members}
    unshared = _group_by_length(
        [kv_range._replace(start=shared_stops.get(kv_range.row, kv_range.start)) for kv_range in ranges], capacity
    )
    lists = [build_group(members, True) for members in shared], [build_group(members, False) for members in unshared]
    return [groups for groups in lists if groups]


def _group_shared_prefixes(
    ranges: list[_KVRange], table: torch.Tensor, page_size: int, capacity: int
) -> Iterator[list[_KVRange]]:
    """Group the sequences that start with the same pages, as under prefix caching. Ranges cover the shared keys."""
    representatives = (table[:, :1] == table[:, 0]).int().argmax(1)
    differs = table != table[representatives]
    pages = differs.view(torch.uint8).argmax(1).where(differs.any(1), table.shape[1])
    prefixes, by_start = torch.stack([representatives, pages * page_size], 1).tolist(), defaultdict(list)
    for kv_range in ranges:
        representative, prefix_length = prefixes[kv_range.row]
        if prefix_length > kv_range.start:
            by_start[representative, kv_range.start].append(kv_range._replace(stop=min(kv_range.stop, prefix_length)))
    for candidates in by_start.values():
        candidates.sort(key=lambda kv_range: kv_range.stop, reverse=True)
        while candidates:
            # Take the number of longest prefixes that saves the most copying.
            saved, size = max(
                (index * kv_range.length, index + 1)
                for index, kv_range in enumerate(candidates[:_MAX_SHARING_SEQUENCES])
            )
            if saved >= _CALL_OVERHEAD * capacity:
                yield [kv_range._replace(stop=candidates[size - 1].stop) for kv_range in candidates[:size]]
            del candidates[:size]


def _group_by_length(ranges: list[_KVRange], capacity: int) -> Iterator[list[_KVRange]]:
    """Group sequences of similar length that fit in one KV split. A longer sequence forms its own group."""
    members: list[_KVRange] = []
    padding = 0
    for kv_range in sorted(
        (kv_range for kv_range in ranges if kv_range.length), key=lambda kv_range: kv_range.length, reverse=True
    ):
        if members:
            padding += members[0].length - kv_range.length
            if (len(members) + 1) * members[0].length > capacity or padding > _CALL_OVERHEAD * capacity:
                yield members
                members, padding = [], 0
        members.append(kv_range)
    if members:
        yield members
