"""Copy task: random-token passages are inserted at evenly spaced depths of a window and repeated at its end."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from hf_rope_ext.evaluation.corpus import Corpus
from hf_rope_ext.evaluation.intervals import estimate_bounded_mean
from hf_rope_ext.evaluation.plan import Plan

# The first tokens of a repeat identify the passage. The remaining tokens can only be predicted by copying.
PASSAGE_LENGTH, SCORED_TOKEN_COUNT = 24, 16
_DEFAULT_MAX_PASSAGES, _TOKENS_PER_PASSAGE, _CURVE_POINTS = 32, 256, 8
_COMMON_TOKEN_RANGE = 1000, 20_000  # token id range that excludes single bytes and rare tokens


class CopyTask:
    """Overwrites parts of `windows`, of shape (windows, positions), with the passages, in place."""

    def __init__(self, windows: torch.Tensor, corpus: Corpus, plan: Plan, range_stops: Sequence[int]) -> None:
        passage_count = plan.passages or min(_DEFAULT_MAX_PASSAGES, max(1, plan.max_length // _TOKENS_PER_PASSAGE))
        if plan.max_length < (min_length := 4 * passage_count * PASSAGE_LENGTH):
            raise ValueError(
                f"The copy task with passages={passage_count} needs at least {min_length:,} tokens, but "
                f"max(lengths)={plan.max_length:,}. Increase lengths or reduce passages."
            )
        rng, text_end = np.random.default_rng([plan.seed, 1]), plan.max_length - passage_count * PASSAGE_LENGTH
        self.plan, self.range_stops = plan, range_stops
        self.baseline: np.ndarray | None = None
        self.source_starts = (2 * torch.arange(passage_count) + 1) * text_end // (
            2 * passage_count
        ) - PASSAGE_LENGTH // 2
        self.repeat_starts = text_end + PASSAGE_LENGTH * torch.tensor(
            np.array([rng.permutation(passage_count) for _ in windows])
        )
        self.distances = (self.repeat_starts - self.source_starts).flatten().numpy()
        passages = sample_passages(corpus.tokenizer, len(windows) * passage_count, rng).view(len(windows), -1)
        for start_positions in self.source_starts.expand_as(self.repeat_starts), self.repeat_starts:
            windows.scatter_(1, _get_passage_positions(start_positions), passages)
        self.text_mask = torch.arange(plan.max_length) < text_end
        """True at the positions that still contain corpus text."""
        self.text_mask[_get_passage_positions(self.source_starts)] = False

    def summarize(self, is_correct: torch.Tensor) -> dict[str, Any]:
        """Summarize `is_correct`: whether each token of a window after the first equals the greedy prediction.

        The first call sets the baseline. Later calls add the paired per-passage difference from it.
        """
        scored = is_correct.gather(1, _get_passage_positions(self.repeat_starts) - 1).view(-1, PASSAGE_LENGTH)[
            :, -SCORED_TOKEN_COUNT:
        ]
        copied, max_length = scored.sum(1).numpy(), self.plan.max_length
        result = {
            "overall": self._summarize_ranges(copied, [max_length])[0],
            "ranges": self._summarize_ranges(copied, self.range_stops),
            "curve": self._summarize_ranges(
                copied, [max_length * (i + 1) // _CURVE_POINTS for i in range(_CURVE_POINTS)]
            ),
            "distances": self.distances.tolist(),
            "copied": copied.tolist(),
        }
        if self.baseline is None:
            self.baseline = copied
        return result

    def _summarize_ranges(self, copied: np.ndarray, stops: Sequence[int]) -> list[dict[str, Any]]:
        ranges = []
        for start, stop in itertools.pairwise([0, *stops]):
            in_range = (start <= self.distances) & (self.distances < stop)
            if not (passages := int(in_range.sum())):
                continue
            accuracy = estimate_bounded_mean(copied[in_range] / SCORED_TOKEN_COUNT, 0, 1)
            range_summary = {"start": start, "stop": stop, "passages": passages, "accuracy": accuracy}
            if self.baseline is not None:
                range_summary["difference"] = estimate_bounded_mean(
                    (copied - self.baseline)[in_range] / SCORED_TOKEN_COUNT, -1, 1
                )
            ranges.append(range_summary)
        return ranges


def sample_passages(tokenizer: Any, passage_count: int, rng: np.random.Generator) -> torch.Tensor:
    """Return random token ids of shape (passage_count, PASSAGE_LENGTH)."""
    return torch.tensor(rng.choice(_get_common_token_ids(tokenizer), (passage_count, PASSAGE_LENGTH)))


def _get_common_token_ids(tokenizer: Any) -> np.ndarray:
    ids = np.arange(min(_COMMON_TOKEN_RANGE[0], len(tokenizer) // 32), min(_COMMON_TOKEN_RANGE[1], len(tokenizer)))
    return np.setdiff1d(ids, list(tokenizer.added_tokens_decoder))


def _get_passage_positions(starts: torch.Tensor) -> torch.Tensor:
    return (starts[..., None] + torch.arange(PASSAGE_LENGTH)).flatten(-2)
