"""Tile sizes and key ranges for the tiled torch backend."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from hf_rope_ext.attention.token_order import TokenOrder

# Damping inside a query tile is split into e^(+x) and e^(−x). This bound on x keeps their product inside fp32.
MAX_EXPONENT = 20.0
# A single fp32 sum over more keys than this is less precise than a sum of per-tile sums.
MAX_TILE_KEYS = 1 << 14


class _TileLimits(NamedTuple):
    rows: int  # query heads × queries of one KV head's matmul
    keys: int  # the minimum for an efficient matmul
    elements: int  # scores, or copied keys, held at once


_CPU_LIMITS = _TileLimits(rows=768, keys=512, elements=1 << 21)
_ACCELERATOR_LIMITS = _TileLimits(rows=4096, keys=2048, elements=1 << 26)


class KeyTile(NamedTuple):
    keys: slice
    masked_from: int | None
    """The first column that some query must not see, if there is one."""


class QueryTile(NamedTuple):
    rows: slice
    queries: slice
    key_tiles: list[KeyTile]


def plan_tiles(
    q: torch.Tensor, k: torch.Tensor, order: TokenOrder | None, gamma: torch.Tensor | None
) -> Iterator[QueryTile]:
    """Yield each query tile with its visible key tiles."""
    batch, heads, length, dim = q.shape
    kv_heads, slots = k.shape[1:3]
    limits = _CPU_LIMITS if q.is_cpu else _ACCELERATOR_LIMITS
    # Short inputs take narrower tiles, since half of a diagonal tile is wasted.
    height = min(length, max(32, min(limits.rows * kv_heads // heads, slots // 8 if q.is_cpu else slots)))
    if gamma is not None and height > 1 and (max_gamma := float(gamma.abs().max())) * height > 2 * MAX_EXPONENT:
        height = max(1, int(2 * MAX_EXPONENT / max_gamma))
    elements_per_key = max(heads * height, kv_heads * dim)
    width = min(slots, MAX_TILE_KEYS, max(limits.keys, limits.elements // elements_per_key // 64 * 64))
    tile_batch_size = max(1, limits.elements // (elements_per_key * width))
    host_order = order.to(torch.device("cpu")) if order is not None and _can_read_order(q) else None

    for row in range(0, batch, tile_batch_size):
        rows = slice(row, min(row + tile_batch_size, batch))
        for start in range(0, length, height):
            queries = slice(start, min(start + height, length))
            if order is None:
                unmasked = range(slots - length + start + 1)
                visible = range(slots - length + queries.stop)
            elif host_order is None:
                visible, unmasked = range(slots), range(0)
            else:
                visible, unmasked = get_key_ranges(host_order, rows, queries)
            yield QueryTile(rows, queries, list(_iter_key_tiles(visible, unmasked, width)))


def _can_read_order(q: torch.Tensor) -> bool:
    """False for a decode step on an accelerator, which masks instead: a CUDA graph cannot replay a host sync."""
    return q.is_cpu or q.shape[2] > 1


def get_key_ranges(order: TokenOrder, rows: slice, queries: slice) -> tuple[range, range]:
    """Return the slots that any of `queries` sees, and a contiguous range that all of them see."""
    keys, query_indices, first = order.keys[rows], order.queries[rows, queries], order.first[rows, queries]
    visible = ((first[:, :1] <= keys) & (keys <= query_indices[:, -1:])).any(0)
    unmasked = ((first[:, -1:] <= keys) & (keys <= query_indices[:, :1])).all(0)
    return _get_bounding_range(visible), bounds if len(bounds := _get_bounding_range(unmasked)) == int(
        unmasked.sum()
    ) else range(0)


def _get_bounding_range(flags: torch.Tensor) -> range:
    if not flags.any():
        return range(0)
    flags = flags.view(torch.uint8)
    return range(int(flags.argmax()), len(flags) - int(flags.flip(0).argmax()))


def _iter_key_tiles(visible: range, unmasked: range, width: int) -> Iterator[KeyTile]:
    # From the end, so that only one tile intersects the causal diagonal.
    for stop in range(visible.stop, visible.start, -width):
        start = max(visible.start, stop - width)
        masked_from = unmasked.stop - start if start in unmasked else 0
        yield KeyTile(slice(start, stop), masked_from if masked_from < stop - start else None)
