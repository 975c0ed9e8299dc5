"""Selects the best run for each task and length from paired differences in its scores."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hf_rope_ext.evaluation.intervals import compute_student_interval, estimate_bounded_mean
from hf_rope_ext.evaluation.plan import DENSE, QUESTIONS, RECALL
from hf_rope_ext.evaluation.recall_windows import NEEDLE
from hf_rope_ext.precision import DEFAULT_CACHE_BITS, CacheBits

Row = Mapping[str, Any]

NATIVE, SINGLE, CLEAR, TIE = "native", "single", "clear", "tie"
_MAX_PERPLEXITY_RATIO = 1.25
_MIN_NATIVE_FRACTION = 0.75
_MIN_RECALL = 0.1
_WINDOW_MULTIPLIER = 4  # halves the width of an interval
_PREFERRED_TYPE = "self_extend"
_METRIC_NAMES = {RECALL: "recall", QUESTIONS: "accuracy"}


@dataclass(eq=False)
class _Entry:
    """One run's result for one task at one length."""

    run: Row
    task: str
    row: Row
    native_length: int

    @property
    def label(self) -> str:
        return self.run["rope"]

    @property
    def scores(self) -> np.ndarray:
        return np.array([item["score"] for item in self.row["items"]])

    @property
    def answer_losses(self) -> np.ndarray:
        return np.array(
            [item["loss"] for item in self.row["items"] if self.task == QUESTIONS or item["kind"] == NEEDLE]
        )

    @property
    def perplexity(self) -> float | None:
        """Of the last position range, which is beyond the native length if the window's text is."""
        return ranges[-1]["perplexity"]["value"] if (ranges := self.row.get("perplexity")) else None

    def get_range_beyond_native(self, key: str) -> Row | None:
        return next((entry for entry in self.row.get(key, ()) if entry["start"] >= self.native_length), None)


def create_recommendations(runs: Sequence[Row], native_length: int, text_token_count: int) -> list[dict[str, Any]]:
    """Return one recommendation for each length of the recall task, followed by one for the questions task."""
    recommendations = []
    for task in RECALL, QUESTIONS:
        entries_by_length: dict[int, list[_Entry]] = {}
        for run in runs:
            for row in run[task]["lengths"] if task in run else ():
                if not row["reused"]:
                    entries_by_length.setdefault(row["length"], []).append(_Entry(run, task, row, native_length))
        recommendations += [
            _create_recommendation(entries_by_length[length], runs, text_token_count)
            for length in sorted(entries_by_length)
        ]
    return recommendations


def _create_recommendation(entries: list[_Entry], runs: Sequence[Row], text_token_count: int) -> dict[str, Any]:
    leader, *others = sorted(
        entries, key=lambda entry: (-entry.scores.mean(), entry.run["settings"]["rope_type"] != _PREFERRED_TYPE)
    )
    tied = [leader, *(other for other in others if not _has_higher_scores(leader, other))]
    best, length = leader, leader.row["length"]
    needs_plugin = leader.run["cache"] != str(DEFAULT_CACHE_BITS) or leader.run["attention"] != DENSE
    if not others and not needs_plugin and length <= leader.run["stock_length"]:
        verdict, summary = NATIVE, f"Within the native length, no rope_scaling is needed. {_format_score(best)}."
    elif not others:
        verdict, summary = SINGLE, f"Only {best.label} was evaluated. {_format_score(best)}."
    elif len(tied) == 1:
        margin = _format_margin(estimate_bounded_mean(best.scores - others[0].scores, -1, 1))
        scope = " in this one window" * (best.row.get("windows") == 1)
        verdict = CLEAR
        summary = f"Use {best.label}. {_format_score(best)}, {margin} against {others[0].label}{scope}."
    else:
        verdict, (best, reason) = TIE, _break_tie(tied)
        scores = ", ".join(f"{entry.label} {entry.scores.mean():.0%}" for entry in tied)
        summary = f"The difference in {_METRIC_NAMES[best.task]} is within the noise: {scores}. {reason}"
    distant = best.get_range_beyond_native("by_distance")
    if distant:
        summary += (
            f" At {best.native_length:,} or more tokens back, {best.label} recalls "
            f"{distant['accuracy']['value']:.0%} (n = {distant['asked']})."
        )
    elif best.task == RECALL and length > best.native_length:
        summary += f" No item is {best.native_length:,} or more tokens back."
    if verdict == TIE:
        summary += f" For more samples, {_format_sampling_advice(best, text_token_count)}."
    return {
        "length": length,
        "verdict": verdict,
        "model": best.run["model"],
        "rope": best.label,
        "rope_scaling": None if verdict == NATIVE else best.run["rope_scaling"],
        "cache": best.run["cache"],
        "attention": best.run["attention"],
        "recall": estimate_bounded_mean(best.scores, 0, 1),
        "recall_beyond_native": distant["accuracy"] if distant else None,
        "tasks": [best.task],
        "tied": [entry.label for entry in tied] if verdict == TIE else [],
        "differences": {
            entry.label: estimate_bounded_mean(best.scores - entry.scores, -1, 1)
            for entry in entries
            if entry is not best
        },
        "summary": summary,
        "warnings": _get_perplexity_warnings(best, entries) + _get_score_warnings(best, leader, runs),
    }


def _has_higher_scores(entry: _Entry, other: _Entry) -> bool:
    """The items of a window are correlated, so the mean difference must also be positive in every window."""
    differences = entry.scores - other.scores
    window_indices = np.array([item.get("window", 0) for item in entry.row["items"]])
    return (estimate_bounded_mean(differences, -1, 1)["low"] or 0) > 0 and all(
        differences[window_indices == index].mean() > 0 for index in np.unique(window_indices)
    )


def _break_tie(tied: list[_Entry]) -> tuple[_Entry, str]:
    """Return the best entry and the reason. `tied` is sorted by score, with `_PREFERRED_TYPE` first among equals."""
    criteria = {"answer loss": {entry: entry.answer_losses for entry in tied}}
    ranges = {entry: summary for entry in tied if (summary := entry.get_range_beyond_native("perplexity"))}
    if ranges:  # all runs score the same positions
        criteria[f"perplexity beyond {tied[0].native_length:,} tokens"] = {
            entry: np.array(summary["block_losses"]) for entry, summary in ranges.items()
        }
    reasons = []
    for name, losses in criteria.items():
        lowest = min(tied, key=lambda entry: losses[entry].mean())
        if excluded := [entry for entry in tied if _is_significantly_positive(losses[entry] - losses[lowest])]:
            labels = " and ".join(entry.label for entry in excluded)
            reasons.append(f"{lowest.label} has significantly lower {name} than {labels}.")
            tied = [entry for entry in tied if entry not in excluded]
    best, metric = tied[0], _METRIC_NAMES[tied[0].task]
    if len(tied) > 1:
        if best.scores.mean() > tied[1].scores.mean():
            basis = f"has the highest {metric}"
        elif best.run["settings"]["rope_type"] == _PREFERRED_TYPE != tied[1].run["settings"]["rope_type"]:
            basis = f"is the default at equal {metric}"
        else:
            basis = f"is listed first at equal {metric}"
        reasons.append(f"Of {'the rest' if reasons else 'these'}, {best.label} {basis}.")
    return best, " ".join(reasons)


def _is_significantly_positive(differences: np.ndarray) -> bool:
    return len(differences) > 1 and compute_student_interval(differences[:, None])[0] > 0


def _format_sampling_advice(entry: _Entry, text_token_count: int) -> str:
    if entry.task == QUESTIONS:
        return "add questions"
    length, window_count = entry.row["length"], _WINDOW_MULTIPLIER * entry.row["windows"]
    if (max_window_count := text_token_count // length) > entry.row["windows"]:
        return f"pass --lengths {length} --windows {min(window_count, max_window_count)}"
    return f"pass --lengths {length} --windows {window_count} with a text of at least {window_count * length:,} tokens"


def _get_perplexity_warnings(best: _Entry, entries: list[_Entry]) -> list[str]:
    lowest = min(entries, key=lambda entry: entry.perplexity or math.inf)
    if best.perplexity and lowest.perplexity and best.perplexity > _MAX_PERPLEXITY_RATIO * lowest.perplexity:
        return [
            f"Its perplexity is {best.perplexity:,.2f}, against {lowest.perplexity:,.2f} for {lowest.label}. "
            "Check the text that it generates."
        ]
    return []


def _get_score_warnings(best: _Entry, leader: _Entry, runs: Sequence[Row]) -> list[str]:
    warnings = []
    if leader.scores.mean() < _MIN_RECALL:
        metric = _METRIC_NAMES[best.task]
        warnings.append(f"Every setting's {metric} is under {_MIN_RECALL:.0%}, so the comparison is not informative.")
    if best.task == QUESTIONS:
        return warnings
    rows = (row for run in runs if run["model"] == best.run["model"] for row in run[RECALL]["lengths"])
    reference = max(
        (row for row in rows if row["length"] <= best.native_length), key=lambda row: row["length"], default=None
    )
    distant, remedy = best.get_range_beyond_native("by_distance"), "Use a shorter input, or fine-tune at this length."
    distant_scope = f"at {best.native_length:,} or more tokens back"
    for scope, summary in (distant_scope, distant), ("on the recall task", best.row["overall"]):
        if not (summary and reference):
            continue
        native, recall = reference["overall"]["accuracy"], summary["accuracy"]
        if recall["value"] < _MIN_NATIVE_FRACTION * native["value"] and recall["high"] < native["low"]:
            return [
                *warnings,
                f"Its {recall['value']:.0%} {scope} is far below the model's {native['value']:.0%} at "
                f"{reference['length']:,} tokens. {remedy}",
            ]
    if not warnings and distant and distant["accuracy"]["value"] < _MIN_RECALL:
        return [f"Its recall is under {_MIN_RECALL:.0%} {distant_scope}. {remedy}"]
    return warnings


def _format_score(entry: _Entry) -> str:
    return f"{_METRIC_NAMES[entry.task].capitalize()} is {entry.scores.mean():.0%}"


def _format_margin(margin: Row) -> str:
    return "{:+.0f} points ({:+.0f} to {:+.0f})".format(*(100 * margin[key] for key in ("value", "low", "high")))


def format_recommendation(recommendation: Row) -> str:
    scope = ", on your questions" * (QUESTIONS in recommendation["tasks"])
    lines = [f"At {recommendation['length']:,} tokens{scope}: {recommendation['summary']}"]
    if recommendation["rope_scaling"]:
        lines.append(f"  rope_scaling={_format_python(recommendation['rope_scaling'])}")
    if recommendation["attention"] != DENSE:
        lines.append(f"  attn_implementation={json.dumps(recommendation['attention'])}")
    if (bits := CacheBits.parse(recommendation["cache"])).is_compact:
        lines.append(
            f"  cache = hf_rope_ext.CompactCache(model.config, key_bits={bits.keys}, value_bits={bits.values})"
        )
    return "\n".join([*lines, *(f"  Warning: {warning}" for warning in recommendation["warnings"])])


def _format_python(rope_scaling: Row) -> str:
    """Return a Python literal, which is also JSON unless a value is a bool or None."""
    text = json.dumps(rope_scaling)
    return repr(rope_scaling) if any(word in text for word in ("true", "false", "null")) else text
