"""Block selection coverage: the fraction of dense attention mass in the blocks that sparse prefill selects.

Perplexity, copy and needles score tokens that use dense attention, so they can pass despite a poor selection.
"""

from collections import Counter

import numpy as np
import torch

from hf_rope_ext.attention.backends.block_sparse import BLOCK, TILE
from hf_rope_ext.attention.inputs import LOG2_E
from hf_rope_ext.sparse_prefill.attention import BlockSelection
from hf_rope_ext.sparse_prefill.projection import get_float_keys
from hf_rope_ext.utils.memory import ScratchBuffers

# The plugin's selection, and two baselines that select the same number of blocks.
SELECTION_METHODS = CHOSEN, MEAN_KEYS, RANDOM = "chosen", "mean keys", "random"
# Exact attention mass is computed for one query tile in about one of this many calls, to limit the overhead.
_SAMPLING_INTERVAL = 4
_KEYS_PER_SPLIT = 256 * BLOCK


class Coverage:
    """Observer that accumulates coverage statistics from sparse attention calls."""

    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng([seed, 2])
        self.totals: Counter[str] = Counter()
        self.sequence_label = ""
        self.was_sparse: dict[str, bool] = {}

    def begin_sequence(self, task: str, length: int) -> None:
        self.sequence_label = f"{task} at {length:,}"
        self.was_sparse.setdefault(self.sequence_label, False)

    def __call__(self, selections: list[BlockSelection]) -> None:
        self.was_sparse[self.sequence_label] = True
        for selection in selections:
            self.totals.update(read=int(selection.blocks.counts.sum()), blocks=selection.blocks.ranking.numel())
        if not self.totals["tiles"] or self.rng.integers(_SAMPLING_INTERVAL) == 0:
            self._accumulate_tile_mass(
                selections, tile_index=int(self.rng.integers(selections[0].blocks.counts.shape[1]))
            )

    def summarize(self) -> dict[str, object] | None:
        """Return the statistics, or None if no sequence was long enough for sparse attention."""
        totals = self.totals
        if not totals["blocks"]:
            return None
        scored, rows = totals["scored"], totals["rows"]
        return {
            "blocks_read": totals["read"] / totals["blocks"],
            "too_short": [label for label, was_sparse in self.was_sparse.items() if not was_sparse],
            "tiles_weighed": totals["tiles"],
            "scored_weight": scored / rows,
            "of_scored_weight": {name: totals[name] / scored if scored else 1.0 for name in SELECTION_METHODS},
            "of_all_weight": {name: 1 - (scored - totals[name]) / rows for name in SELECTION_METHODS},
        }

    def _accumulate_tile_mass(self, selections: list[BlockSelection], tile_index: int) -> None:
        sums: dict[str, torch.Tensor] = {}
        for selection in selections:
            exact_mass, mean_key_mass = _compute_block_mass(
                selection, slice(tile_index * TILE, (tile_index + 1) * TILE)
            )
            ranking, counts = selection.blocks.ranking[:, tile_index], selection.blocks.counts[:, tile_index, None]
            rankings = {
                CHOSEN: ranking,
                MEAN_KEYS: (mean_key_mass / mean_key_mass.sum(2, keepdim=True).clamp_min(1))
                .amax(1)
                .argsort(descending=True),
                RANDOM: torch.tensor(self.rng.random(ranking.shape)).argsort().to(ranking.device),
            }
            weights = {
                name: (exact_mass * (method_ranking.argsort() < counts)[:, None]).sum(2)
                for name, method_ranking in rankings.items()
            }
            for name, weight in (weights | {"scored": exact_mass.sum(2)}).items():
                sums[name] = sums.get(name, 0) + weight
        dense_total = 1 + sums["scored"] - sums[CHOSEN]  # the attended keys have a total mass of 1
        self.totals.update({name: float((weight / dense_total).sum()) for name, weight in sums.items()})  # type: ignore[misc]
        self.totals.update(rows=dense_total.numel(), tiles=len(dense_total))


def _compute_block_mass(selection: BlockSelection, query_slice: slice) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each block's exact attention mass and its mean-key estimate, both (kv_heads, rows, blocks)."""
    inputs, scratch = selection.inputs, ScratchBuffers(selection.inputs.q)
    kv_heads, key_count = inputs.k.shape[1:3]
    q = inputs.q[0, :, query_slice].reshape(kv_heads, -1, inputs.q.shape[3]).float() * (inputs.scale * LOG2_E)
    softmax_lse = selection.softmax_lse[0, :, query_slice].reshape(kv_heads, -1, 1)
    exact_mass, mean_key_mass = [], []
    for start in range(0, key_count, _KEYS_PER_SPLIT):
        logits = (q @ get_float_keys(inputs, slice(start, start + _KEYS_PER_SPLIT), scratch).float().mT).sub_(
            softmax_lse
        )
        logits = logits.unflatten(2, (-1, BLOCK)).clamp_(-100, 100)
        mean_key_mass.append(BLOCK * logits.mean(3).exp2())
        exact_mass.append(logits.exp2_().sum(3))
    return torch.cat(exact_mass, 2), torch.cat(mean_key_mass, 2)
