"""Perplexity by token position. One forward pass over a window scores every position in it."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from hf_rope_ext.evaluation.intervals import Estimate, compute_student_interval, create_estimate
from hf_rope_ext.evaluation.plan import Plan
from hf_rope_ext.evaluation.scorer import Scorer
from hf_rope_ext.prefix_cache.cache import ProgressCallback

_CURVE_POINTS = 16


def token_losses(model: Any, ids: torch.Tensor, advance: ProgressCallback | None = None) -> torch.Tensor:
    """Return the loss in nats of each token after the first. The mean equals the model's `loss` output.

    Args:
        model: A causal language model.
        ids: 1D tensor of token ids.
        advance: Progress callback, called with the token count of each prefill chunk.
    """
    return Scorer(model, len(ids), advance).score(ids)[0]


class Perplexity:
    """Aggregates token losses over the window positions at which `text_mask` is True."""

    def __init__(self, plan: Plan, text_mask: np.ndarray, range_stops: Sequence[int]) -> None:
        self.plan, self.range_stops = plan, range_stops
        self.positions = np.flatnonzero(text_mask[1:]) + 1  # position 0 has no loss
        self.baseline: np.ndarray | None = None

    def summarize(self, losses: np.ndarray, factors: Mapping[int, float | None]) -> dict[str, Any]:
        """Summarize `losses`. `factors` maps each length to its YaRN factor.

        The first call sets the baseline. Later calls add the paired per-token perplexity ratio to it.
        """
        point_count = min(_CURVE_POINTS, self.plan.max_length // 8)
        result = {
            "overall": self._summarize_ranges(losses, [self.plan.max_length])[0],
            "ranges": [
                range_summary
                | {"factor": factors[min(length for length in factors if length >= range_summary["stop"])]}
                for range_summary in self._summarize_ranges(losses, self.range_stops)
            ],
            "curve": self._summarize_ranges(
                losses, [self.plan.max_length * point // point_count for point in range(1, point_count + 1)]
            ),
        }
        if self.baseline is None:
            self.baseline = losses
        return result

    def _summarize_ranges(self, losses: np.ndarray, stops: Sequence[int]) -> list[dict[str, Any]]:
        ranges = []
        for start, stop in itertools.pairwise([0, *stops]):
            columns = np.s_[:, self.positions[(start <= self.positions) & (self.positions < stop)] - 1]
            if not (token_count := losses[columns].size):
                continue
            range_summary = {
                "start": start,
                "stop": stop,
                "tokens": token_count,
                "perplexity": estimate_perplexity(losses[columns]),
            }
            if self.baseline is not None:
                range_summary["ratio"] = estimate_perplexity(losses[columns] - self.baseline[columns])
            ranges.append(range_summary)
        return ranges


def estimate_perplexity(losses: np.ndarray) -> Estimate:
    """Estimate exp(mean) of `losses`, of shape (windows, positions)."""
    return create_estimate(*np.exp([losses.mean(), *compute_student_interval(losses)]))
