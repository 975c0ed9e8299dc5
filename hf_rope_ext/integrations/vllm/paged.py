"""A method's attention for a batch of requests on a paged KV cache. Does not import vLLM."""

import math
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple, cast

import torch
from torch import nn

from hf_rope_ext.attention.backends.paged import PagedKV, Workspace
from hf_rope_ext.attention.token_order import TokenOrder
from hf_rope_ext.modeling.encoding import AttentionMetadata, LayerInputs, PositionEncoding
from hf_rope_ext.rotary.angles import MemoizedRotation, Rotation
from hf_rope_ext.rotary.rotation import rotate
from hf_rope_ext.utils.memoization import MemoizationScope, memoize


class RequestGroup(NamedTuple):
    """Requests that attend in one call: a single request, or adjacent requests with one new token each."""

    tokens: slice
    """The group's slice of the batch's tokens."""
    page_table: torch.Tensor
    """(requests, pages)."""
    key_length: int
    """The longest request's length, its new tokens included."""
    order: TokenOrder | None
    consecutive_pages: slice | None
    """A single request's pages, if attention can read them in place."""


class Requests:
    """The requests of a batch. See `Batch` for the arguments."""

    def __init__(self, starts: list[int], lengths: torch.Tensor, page_table: torch.Tensor, page_size: int) -> None:
        self.starts, self.page_size = starts, page_size
        self.lengths, self.page_table = lengths[: len(starts) - 1].long(), page_table[: len(starts) - 1]

    def iter_groups(self, in_place_threshold: float) -> Iterator[RequestGroup]:
        """Group adjacent decode requests, except those with `in_place_threshold` or more keys in consecutive pages."""
        starts, lengths = self.starts, self.lengths.tolist()
        page_table = self.page_table[:, : -(-max(lengths) // self.page_size)]
        index = torch.arange(page_table.shape[1], dtype=page_table.dtype, device=page_table.device)
        is_consecutive = (page_table - index == page_table[:, :1]) | (index * self.page_size >= self.lengths[:, None])
        first_pages = page_table[:, 0].where(is_consecutive.all(1), -1).tolist()

        def get_group_key(row: int) -> int | None:
            is_batched = starts[row + 1] - starts[row] == 1 and (
                lengths[row] < in_place_threshold or first_pages[row] < 0
            )
            return None if is_batched else row

        for row, members in groupby(range(len(lengths)), get_group_key):
            first, *others = members
            rows = slice(first, first + 1 + len(others))
            tokens, key_length = slice(starts[first], starts[rows.stop]), max(lengths[rows])
            if others:
                query_indices = self.lengths[rows, None] - 1
                key_indices = torch.arange(key_length, device=query_indices.device).expand(len(query_indices), -1)
                yield RequestGroup(
                    tokens,
                    page_table[rows],
                    key_length,
                    TokenOrder(key_indices, query_indices, torch.zeros_like(query_indices)),
                    None,
                )
            elif tokens.start < tokens.stop:
                page = -1 if row is None else first_pages[row]
                pages = slice(page, page - (-key_length // self.page_size)) if page >= 0 else None
                yield RequestGroup(tokens, page_table[rows], key_length, None, pages)


class Batch(MemoizationScope):
    """The metadata that all layers share in one forward pass.

    Args:
        starts: where each request's tokens begin, and where the last one's end.
        lengths: (requests,), with the new tokens.
        page_table: (requests, pages), each request's pages in order.
        slots: (tokens,), page · `page_size` + offset for each token, or −1 if it is not to be cached.
    """

    def __init__(
        self, starts: list[int], lengths: torch.Tensor, page_table: torch.Tensor, slots: torch.Tensor, page_size: int
    ) -> None:
        self.token_count, self.requests = starts[-1], Requests(starts, lengths, page_table, page_size)
        slots = slots[: self.token_count]
        self.cached_tokens = slice(None) if (slots >= 0).all() else (slots >= 0).nonzero()[:, 0]
        self.cache_indices = slots[self.cached_tokens] // page_size, slots[self.cached_tokens] % page_size


class PagedAttention(nn.Module):
    """One layer's attention. Replaces `rotary_emb` to capture the positions, and applies the rotation in `attend`.

    Args:
        heads, kv_heads: the slices of the model's heads on this tensor-parallel rank.
    """

    def __init__(
        self, encoding: PositionEncoding, scale: float, heads: slice, kv_heads: slice, workspace: Workspace
    ) -> None:
        super().__init__()
        self.encoding, self.scale, self.heads, self.kv_heads = encoding, scale, heads, kv_heads
        self.workspace = workspace
        self.layer_inputs: LayerInputs = None

    def set_layer_inputs(self, layer_inputs: LayerInputs) -> None:
        """`layer_inputs` covers all of the model's heads."""
        self.layer_inputs = self.encoding.select_heads(layer_inputs, self.heads, self.kv_heads)

    def forward(self, positions: torch.Tensor, q: torch.Tensor, k: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        self.positions = positions
        return q, k

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, cache: torch.Tensor, batch: Batch, out: torch.Tensor
    ) -> None:
        """q, k, v and `out` are (tokens, heads, dim), and `cache` is (pages, page size, KV heads, 2·dim)."""
        # On a CPU, a method with per-layer inputs decodes faster from a KV split's copy than from the cache itself.
        in_place_threshold = math.inf if q.is_cpu and self.layer_inputs is not None else self.workspace.keys
        rotation, group_metadata = memoize(
            batch, _build_group_metadata, batch.requests, self.encoding, self.positions, in_place_threshold
        )
        rotated = rotate(torch.cat([q, k], 1)[None, : batch.token_count].transpose(1, 2), rotation)[0].transpose(0, 1)
        q, k = rotated.split_with_sizes([q.shape[1], k.shape[1]], 1)
        # All writes come first: a request may share a prefix that another one computes in the same forward pass.
        cache[batch.cache_indices] = torch.cat([k, v[: batch.token_count]], 2)[batch.cached_tokens]
        for group, metadata in group_metadata:
            group_query, group_output = (
                x[group.tokens].unflatten(0, (len(group.page_table), -1)).transpose(1, 2) for x in (q, out)
            )
            group_output.copy_(
                metadata.attend(group_query, *self._get_keys_and_values(cache, group), self.scale, self.layer_inputs)
            )

    def _get_keys_and_values(self, cache: torch.Tensor, group: RequestGroup) -> tuple[torch.Tensor, torch.Tensor]:
        if group.consecutive_pages and cache.is_contiguous():
            k, v = cache[group.consecutive_pages].flatten(0, 1)[None, : group.key_length].transpose(1, 2).chunk(2, 3)
            return k, v
        paged = cast(torch.Tensor, PagedKV(cache, group.page_table, group.key_length, self.workspace))
        return paged, paged


def _build_group_metadata(
    requests: Requests, encoding: PositionEncoding, positions: torch.Tensor, in_place_threshold: float
) -> tuple[Rotation, list[tuple[RequestGroup, AttentionMetadata]]]:
    """Return the rotation of the full batch, and each group's attention metadata."""
    group_metadata = [
        (
            group,
            encoding.build_metadata(
                positions[..., group.tokens].unflatten(-1, (len(group.page_table), -1)), group.key_length, group.order
            ),
        )
        for group in requests.iter_groups(in_place_threshold)
    ]
    rotation_tables = zip(*(metadata.rotation for _, metadata in group_metadata), strict=True)
    return MemoizedRotation(
        *(torch.cat([x.flatten(0, 1) for x in tables])[None] for tables in rotation_tables)
    ), group_metadata
