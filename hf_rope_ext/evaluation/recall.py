"""Recall task: needles, reassigned keys, copying and perplexity, from one teacher-forced pass over each window."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hf_rope_ext.evaluation.corpus import Corpus
from hf_rope_ext.evaluation.intervals import (
    compute_unit_means,
    estimate_bounded_mean,
    estimate_mean,
    estimate_proportion,
)
from hf_rope_ext.evaluation.model_under_test import ModelUnderTest
from hf_rope_ext.evaluation.perplexity import estimate_perplexity
from hf_rope_ext.evaluation.plan import RECALL, Plan, split_at_native_length
from hf_rope_ext.evaluation.recall_windows import ITEM_KINDS, NEEDLE, PASSAGE, RecallWindow, build_recall_windows

Outcomes = Sequence[dict[str, Any]]

_DEPTH_RANGE_COUNT = 4


class RecallTask:
    """Its windows are built once and reused for every model. The first run at a length is that length's baseline."""

    def __init__(self, corpus: Corpus, plan: Plan, native_length: int) -> None:
        self.plan, self.native_length = plan, native_length
        self.windows = {
            length: build_recall_windows(corpus, length, plan.windows, plan.seed) for length in plan.lengths
        }
        self.baselines: dict[int, tuple[Outcomes, np.ndarray]] = {}

    def count_tokens(self, model_under_test: ModelUnderTest) -> int:
        return sum(
            length * len(windows)
            for length, windows in self.windows.items()
            if model_under_test.includes_length(length)
        )

    def measure(self, model_under_test: ModelUnderTest) -> dict[str, dict[str, Any]]:
        lengths = filter(model_under_test.includes_length, self.windows)
        return {RECALL: {"lengths": [self._measure_length(model_under_test, length) for length in lengths]}}

    def _measure_length(self, model_under_test: ModelUnderTest, length: int) -> dict[str, Any]:
        scores, is_reused = model_under_test.compute_once(
            RECALL, length, lambda: [self._score_window(model_under_test, window) for window in self.windows[length]]
        )
        outcomes = [{"window": index} | outcome for index, (items, _) in enumerate(scores) for outcome in items]
        text_losses = np.stack([losses for _, losses in scores])
        baseline_outcomes, baseline_losses = self.baselines.get(length, (None, None))
        self.baselines.setdefault(length, (outcomes, text_losses))
        return {
            "length": length,
            "windows": len(scores),
            "factor": model_under_test.get_yarn_factor(length),
            "reused": is_reused,
            **summarize_outcomes(outcomes, baseline_outcomes, split_at_native_length(length, self.native_length)),
            "perplexity": self._summarize_text(text_losses, baseline_losses),
            "items": outcomes,
        }

    def _score_window(self, model_under_test: ModelUnderTest, window: RecallWindow) -> tuple[Outcomes, np.ndarray]:
        """Return the item outcomes, and the loss at each position, which is NaN unless it is scored corpus text."""
        start = max(0, window.question_start - self.plan.scored - 1) if self.plan.scored else 0
        scorer = model_under_test.create_scorer(len(window.ids))
        scorer.prefill(window.ids[:start])
        losses, predictions = scorer.score(window.ids[start:])
        text_losses = np.concatenate([np.full(start + 1, np.nan), losses.numpy()])
        text_losses[~window.text_mask.numpy()] = np.nan
        question_offset = window.question_start - start
        return window.score_questions(losses[question_offset:], predictions[question_offset:]), text_losses

    def _summarize_text(self, losses: np.ndarray, baseline: np.ndarray | None) -> list[dict[str, Any]]:
        ranges, length = [], losses.shape[1]
        for start, stop in split_at_native_length(length, self.native_length):
            is_scored = ~np.isnan(losses[:, start:stop])
            if not is_scored.any():
                continue
            # Windows have different text masks, so their tokens are concatenated and sampled in blocks.
            values = losses[:, start:stop][is_scored][None]
            summary = {"start": start, "stop": stop, "tokens": values.size, "perplexity": estimate_perplexity(values)}
            summary["block_losses"] = compute_unit_means(values).tolist()  # for a paired test between any two runs
            if baseline is not None:
                summary["ratio"] = estimate_perplexity(values - baseline[:, start:stop][is_scored])
            ranges.append(summary)
        return ranges


def summarize_outcomes(
    outcomes: Outcomes, baseline: Outcomes | None = None, distance_ranges: Sequence[tuple[int, int]] = ()
) -> dict[str, Any]:
    """Summarize results of `RecallWindow.score_questions`. `baseline` adds paired differences."""
    kinds, depths, scores, losses = (_get_column(outcomes, key) for key in ("kind", "depth", "score", "loss"))

    def summarize_scores(mask: np.ndarray, is_binary: bool) -> dict[str, Any]:
        accuracy = estimate_proportion(scores[mask]) if is_binary else estimate_bounded_mean(scores[mask], 0, 1)
        summary = {"correct": float(scores[mask].sum()), "asked": int(mask.sum()), "accuracy": accuracy}
        if baseline is not None:
            summary["difference"] = estimate_bounded_mean((scores - _get_column(baseline, "score"))[mask], -1, 1)
        return summary

    is_needle, depth_indices = kinds == NEEDLE, (depths * _DEPTH_RANGE_COUNT).astype(int)
    result: dict[str, Any] = {kind: summarize_scores(kinds == kind, kind != PASSAGE) for kind in ITEM_KINDS}
    result["overall"] = summarize_scores(np.ones(len(scores), bool), is_binary=False)
    result["needles_by_depth"] = [
        {"depth": [index / _DEPTH_RANGE_COUNT, (index + 1) / _DEPTH_RANGE_COUNT]} | summarize_scores(mask, True)
        for index in range(_DEPTH_RANGE_COUNT)
        if (mask := is_needle & (depth_indices == index)).any()
    ]
    distances = _get_column(outcomes, "distance")
    result["by_distance"] = [
        {"start": start, "stop": stop} | summarize_scores(mask, is_binary=False)
        for start, stop in distance_ranges
        if (mask := (start <= distances) & (distances < stop)).any()
    ]
    result["answer_loss"] = estimate_mean(losses[is_needle])
    if baseline is not None:
        result["loss_difference"] = estimate_mean((losses - _get_column(baseline, "loss"))[is_needle])
    return result


def _get_column(outcomes: Outcomes, key: str) -> np.ndarray:
    return np.array([outcome[key] for outcome in outcomes])
