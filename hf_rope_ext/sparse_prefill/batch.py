"""Sparse attention for a batch. Each sequence is unpadded first, so its result does not depend on the batch."""

from typing import NamedTuple

import torch

from hf_rope_ext.sparse_prefill.attention import sparse_attention
from hf_rope_ext.sparse_prefill.plan import SegmentSource, SparsePlan
from hf_rope_ext.sparse_prefill.settings import SparseSettings
from hf_rope_ext.utils.memoization import MemoizationScope, memoize


class _Sequence(NamedTuple):
    queries: int  # counted from the end of the prefill chunk
    keys: int
    slots: slice | torch.Tensor


class SparseBatch(MemoizationScope):
    """One prefill chunk's batch. `mask` is (batch, keys), and padding within the chunk must be on the left."""

    def __init__(
        self, settings: SparseSettings, batch: int, queries: int, keys: int, mask: torch.Tensor | None
    ) -> None:
        self.settings = settings
        self.sequences = [_Sequence(queries, keys, slice(None))] * batch
        if mask is not None:
            self.sequences = [_remove_padding(sequence, queries) for sequence in mask.cpu()]

    @torch.compiler.disable
    def attend(
        self,
        rotary: SegmentSource | None,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        scale: float,
        sink_logits: torch.Tensor | None,
    ) -> torch.Tensor:
        """`rotary` is None for a layer that doesn't rotate."""
        width = q.shape[1] * q.shape[3]
        out, (threshold, rank, _) = torch.zeros_like(q), self.settings
        for index, sequence in enumerate(self.sequences):
            if sequence.queries:
                entry = slice(index, index + 1)
                plan = memoize(self, SparsePlan, sequence.queries, sequence.keys, q.device, rotary, width)
                inputs = q[entry, :, -sequence.queries :], k[entry, :, sequence.slots], v[entry, :, sequence.slots]
                out[entry, :, -sequence.queries :] = sparse_attention(
                    *inputs, plan, threshold, rank, scale, sink_logits
                )
        return out


def _remove_padding(is_token: torch.Tensor, queries: int) -> _Sequence:
    keys = int(is_token.sum())
    last = slice(len(is_token) - keys, None)
    return _Sequence(int(is_token[-queries:].sum()), keys, last if is_token[last].all() else is_token.nonzero()[:, 0])
