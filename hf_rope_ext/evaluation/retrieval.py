"""Retrieval by length and depth. A haystack is prefilled once, and the cache is rolled back after each question."""

from typing import Any

import numpy as np
import torch

from hf_rope_ext.evaluation.corpus import Corpus
from hf_rope_ext.evaluation.haystacks import Haystack, Needle, build_haystacks
from hf_rope_ext.evaluation.intervals import (
    compute_student_interval,
    compute_wilson_interval,
    create_estimate,
    estimate_bounded_mean,
)
from hf_rope_ext.evaluation.model_under_test import ModelUnderTest
from hf_rope_ext.evaluation.plan import Plan, split_at_native_length
from hf_rope_ext.evaluation.scorer import Scorer


class RetrievalTask:
    """A retrieval task. Its haystacks are built once and reused for every model."""

    def __init__(self, task: str, corpus: Corpus, plan: Plan, native_length: int | None = None) -> None:
        self.task, self.plan, self.native_length = task, plan, native_length
        self.haystacks = build_haystacks(task, corpus, plan)
        self.baseline: list[dict[str, Any]] | None = None

    def count_tokens(self, model_under_test: ModelUnderTest) -> int:
        return sum(
            len(haystack.ids) + sum(len(needle.question) + len(needle.answer) for needle in haystack.needles)
            for haystack in self.haystacks
        )

    def measure(self, model_under_test: ModelUnderTest) -> dict[str, dict[str, Any]]:
        """Run all trials. The first call sets the baseline; later calls add the paired per-question difference."""
        trials = [trial for haystack in self.haystacks for trial in _run_trials(model_under_test, haystack)]
        depths = self.plan.depths
        result = {
            "lengths": [
                {"length": length, "factor": model_under_test.get_yarn_factor(length)}
                | _aggregate_trials(trials, length=length)
                | self._compare_with_baseline(trials, length)
                | {"by_distance": self._split_by_distance(trials, length)}
                for length in self.plan.lengths
            ],
            "cells": [
                {"length": length, "depth": [band / depths, (band + 1) / depths]}
                | _aggregate_trials(trials, length=length, band=band)
                for length in self.plan.lengths
                for band in range(depths)
            ],
            "trials": trials,
        }
        if self.baseline is None:
            self.baseline = trials
        return {self.task: result}

    def _split_by_distance(self, trials: list[dict[str, Any]], length: int) -> list[dict[str, Any]]:
        return [
            {"start": start, "stop": stop} | _aggregate_trials(in_range, length=length)
            for start, stop in split_at_native_length(length, self.native_length or length)
            if (in_range := [t for t in trials if t["length"] == length and start < length - t["position"] <= stop])
        ]

    def _compare_with_baseline(self, trials: list[dict[str, Any]], length: int) -> dict[str, Any]:
        if self.baseline is None:
            return {}
        pairs = [pair for pair in zip(trials, self.baseline, strict=True) if pair[0]["length"] == length]
        correct_differences, loss_differences = (
            np.array([trial[key] - baseline[key] for trial, baseline in pairs]) for key in ("correct", "loss")
        )
        return {
            "difference": estimate_bounded_mean(correct_differences, -1, 1),
            "loss_difference": create_estimate(
                loss_differences.mean(), *compute_student_interval(loss_differences[:, None])
            ),
        }


def _run_trials(model_under_test: ModelUnderTest, haystack: Haystack) -> list[dict[str, Any]]:
    scorer = model_under_test.create_scorer(haystack.length)
    scorer.prefill(haystack.ids)
    return [{"length": haystack.length, **_score_needle(scorer, needle)} for needle in haystack.needles]


def _score_needle(scorer: Scorer, needle: Needle) -> dict[str, Any]:
    """Score one needle with teacher forcing. Greedy decoding yields the answer iff each of its tokens is the argmax."""
    with scorer.rollback_on_exit():
        losses, predictions = (
            values[-len(needle.answer) :] for values in scorer.score(torch.cat([needle.question, needle.answer]))
        )
    metadata = {name: getattr(needle, name) for name in ("band", "position", "key", "number")}
    return metadata | {"correct": torch.equal(predictions, needle.answer), "loss": float(losses.sum())}


def _aggregate_trials(trials: list[dict[str, Any]], **filters: int) -> dict[str, Any]:
    matching_trials = [trial for trial in trials if filters.items() <= trial.items()]
    correct_count, trial_count = sum(trial["correct"] for trial in matching_trials), len(matching_trials)
    return {
        "correct": correct_count,
        "asked": trial_count,
        "accuracy": create_estimate(correct_count / trial_count, *compute_wilson_interval(correct_count, trial_count)),
        "answer_loss": sum(trial["loss"] for trial in matching_trials) / trial_count,
    }
