"""Which keys a query attends to, and at what relative distance, in memory linear in length."""

from typing import NamedTuple

import torch


class TokenOrder(NamedTuple):
    """Tokens numbered by how many unmasked ones precede them.

    A query sees the keys with `first ≤ key ≤ query`, at relative distance `query − key`. Where an order is optional,
    None means no padding, one document per sequence, and the queries as the last keys.
    """

    keys: torch.Tensor
    """(batch, keys), −1 for padding."""
    queries: torch.Tensor
    """(batch, queries). Padding repeats the number before it, which is −1 at the start of a sequence."""
    first: torch.Tensor
    """(batch, queries): the first token of each query's document."""

    @classmethod
    def of(
        cls,
        mask: torch.Tensor,
        queries: int | None = None,
        *,
        starts: torch.Tensor | None = None,
        past: int | torch.Tensor | None = None,
    ) -> "TokenOrder":
        """The order of a padded or packed batch.

        Args:
            mask: (batch, keys), zero for padding.
            queries: how many of the tokens are queries; all by default.
            starts: (batch, queries), true where a packed document begins.
            past: how many key slots precede the queries; by default the queries are the last slots.
        """
        mask = mask.bool()
        queries = mask.shape[1] if queries is None else queries
        key_indices = mask.cumsum(-1) - 1
        slots = torch.arange(queries, device=mask.device) + (mask.shape[1] - queries if past is None else past)
        query_indices = key_indices[:, slots]
        first = (
            torch.zeros_like(query_indices)
            if starts is None
            else (query_indices * (starts & mask[:, slots])).cummax(-1).values
        )
        return cls(key_indices.masked_fill_(~mask, -1), query_indices, first)

    def within(self, window: int, past: int | torch.Tensor) -> "TokenOrder":
        """Apply a sliding window.

        Args:
            window: how many slots each query sees, including its own and padding.
            past: how many key slots precede the queries.
        """
        window_start = (torch.arange(self.queries.shape[1], device=self.keys.device) + past - window + 1).clamp_min(0)
        is_token = (self.keys >= 0).long()
        return TokenOrder(
            self.keys, self.queries, torch.maximum(self.first, (is_token.cumsum(-1) - is_token)[:, window_start])
        )

    def visible(self, rows: slice, queries: slice, keys: slice) -> torch.Tensor:
        """(rows, queries, keys), true where the query sees the key."""
        key_indices = self.keys[rows, None, keys]
        return (self.first[rows, queries, None] <= key_indices) & (key_indices <= self.queries[rows, queries, None])

    def to(self, device: torch.device) -> "TokenOrder":
        return TokenOrder(self.keys.to(device), self.queries.to(device), self.first.to(device))
