"""Formats each experiment's records as Markdown tables. Parentheses contain 95% confidence intervals."""

import itertools
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from tabulate import tabulate

from experiments.byte_lm import get_extrapolation_loss, select_best_arms
from experiments.needles import KEY_CATEGORIES
from experiments.probe import TARGET_FREQUENCIES
from experiments.result_store import Record, group_by_arm
from experiments.synthetic import RATIOS
from hf_rope_ext.evaluation.intervals import compute_student_interval

Tables = dict[str, str]
Metric = Callable[[Record], Any]

# Zhang, arXiv 2605.04217.
PAPER_ACCURACY = {"stabilized, τ(i) − τ(j)": "0.906", "RoPE": "0.781", "direct sum": "0.500"}
PAPER_LOSS = {"RoPE + ALiBi": "1.796", "scaled-exact": "1.869", "damped RoPE": "1.884"}


def get_accuracy(record: Record, ratio: int | str) -> float:
    return record["result"]["right"][str(ratio)] / record["setup"]["samples"]


def tabulate_probe(records: list[Record]) -> Tables:
    paper, other = (group_by_arm(records, frequency=index) for index in TARGET_FREQUENCIES)
    rows = [
        [arm, f"{record['result']['fit']:.1e}", f"{record['result']['test']:.2f}"]
        + [f"{run['result']['test']:.2f}" for run in other.get(arm, ())]
        for arm, (record,) in sorted(paper.items(), key=lambda item: item[1][0]["result"]["test"])
    ]
    return {"Mean squared error": _format_table(["Arm", "Fitted lags", "All lags", "All lags, third frequency"], rows)}


def tabulate_synthetic(records: list[Record]) -> Tables:
    arms = group_by_arm(records)

    def get_longest_accuracy(record: Record) -> float:
        return get_accuracy(record, RATIOS[-1])

    rows = [
        [arm, str(len(runs))]
        + [f"{fmean(get_accuracy(run, ratio) for run in runs):.3f}" for ratio in RATIOS[:-1]]
        + [
            _format_estimate([get_longest_accuracy(run) for run in runs], ".3f", (0, 1)),
            _format_paired_difference(runs, arms.get("RoPE", []), get_longest_accuracy),
        ]
        + [PAPER_ACCURACY.get(arm, "")]
        for arm, runs in _rank_arms(arms, lambda run: -get_longest_accuracy(run))
    ]
    header = ["Arm", "Seeds", *(f"{ratio}×" for ratio in RATIOS), "8×, minus RoPE", "Paper, 8×"]
    return {"Accuracy; intervals are over seeds": _format_table(header, rows)}


def tabulate_byte_lm(records: list[Record]) -> Tables:
    best_arms = select_best_arms(records)

    def format_split_table(part: str, extra_header: str, format_cell: Callable[[str, list[Record]], str]) -> str:
        arms = group_by_arm(records, part=part)
        rows = [
            [
                f"**{arm}**" if arm in best_arms else arm,
                str(len(runs)),
                f"{fmean(run['result']['loss'][0] for run in runs):.3f}",
                f"{fmean(map(get_extrapolation_loss, runs)):.3f}",
                _format_paired_difference(runs, arms.get(best_arms[0], []), get_extrapolation_loss),
                format_cell(arm, runs),
            ]
            for arm, runs in _rank_arms(arms, get_extrapolation_loss)
        ]
        return _format_table(
            ["Arm", "Seeds", "Within", "Beyond", "Beyond, minus the chosen baseline", extra_header], rows
        )

    return {
        "Validation loss; the chosen arms are in bold": format_split_table(
            "validation", "γ × length", lambda _, r: _format_mean_gamma(r)
        ),
        "Test loss; intervals are over seeds": format_split_table(
            "test", "Paper", lambda arm, _: PAPER_LOSS.get(arm, "")
        ),
    }


def _format_mean_gamma(runs: list[Record]) -> str:
    if "gamma" not in runs[0]["result"]:
        return ""
    return f"{fmean(run['result']['gamma']['mean'] for run in runs) * runs[0]['setup']['budget']['length']:.2f}"


def tabulate_pretrained(records: list[Record]) -> Tables:
    stops = records[0]["setup"]["stops"]
    arms = group_by_arm(records)
    baseline = {run["run"]["seed"]: np.array(run["result"]["loss"]) for run in arms.get("RoPE", ())}

    def format_row(runs: list[Record]) -> list[str]:
        losses = np.array([run["result"]["loss"] for run in runs])  # (seeds, windows, segments)
        cells = [f"{perplexity:.2f}" for perplexity in np.exp(losses.mean((0, 1)))]
        if runs is arms.get("RoPE") or any(run["run"]["seed"] not in baseline for run in runs):
            return [*cells, ""]
        loss_increase = (losses - [baseline[run["run"]["seed"]] for run in runs]).mean(0)[:, -1:]
        return [
            *cells,
            "{:+.1%} ({:+.1%} to {:+.1%})".format(
                *np.expm1([loss_increase.mean(), *compute_student_interval(loss_increase)])
            ),
        ]

    header = ["Arm", *(f"{a:,} to {b:,}" for a, b in itertools.pairwise([0, *stops])), "Last span, against RoPE"]
    rows = [[arm, *format_row(runs)] for arm, runs in arms.items()]
    return {"Perplexity by position; intervals are over windows, not seeds": _format_table(header, rows)}


def tabulate_passkey(records: list[Record]) -> Tables:
    setup = records[0]["setup"]

    def format_accuracy(counts: list[int]) -> str:
        low, high = (count / setup["samples"] for count in (min(counts), max(counts)))
        return f"{fmean(counts) / setup['samples']:.0%}" + (f" [{low:.0%}, {high:.0%}]" if low < high else "")

    arms = group_by_arm(record for record in records if "right" in record["result"])
    rows = [
        [arm, str(len(runs))]
        + [format_accuracy([run["result"]["right"][str(ratio)] for run in runs]) for ratio in setup["ratios"]]
        + [format_accuracy([run["result"]["right_without_attention"] for run in runs])]
        for arm, runs in sorted(arms.items(), key=lambda item: (item[1][0]["run"]["tuned"], item[0]))
    ]
    header = ["Type", "Seeds", *(f"{ratio}×" for ratio in setup["ratios"]), "1×, attention off"]
    return {"Keys found: the mean [worst seed, best seed]": _format_table(header, rows)}


def tabulate_needles(records: list[Record]) -> Tables:
    result = records[0]["result"]
    answers = [
        [f"{row['length']:,}", row["hidden"], f"{row['right']}/{row['asked']}", f"{first:.2f}", f"{sum(rest):.2f}"]
        for row in result["answers"]
        for first, *rest in [row["digit_losses"]]
    ]
    heads = [
        [f"{row['layer']}.{row['head']}", f"{row['length']:,}", *(f"{mass:.0%}" for mass in row["shares"])]
        for row in result["heads"]
    ]
    return {
        "Answers": _format_table(["Tokens", "Hidden", "Right", "Loss, first digit", "Other digits"], answers),
        "Attention for the first digit": _format_table(
            ["Layer.head", "Tokens", *map(str.capitalize, KEY_CATEGORIES)], heads
        ),
    }


def _rank_arms(arms: dict[str, list[Record]], metric: Metric) -> list[tuple[str, list[Record]]]:
    return sorted(arms.items(), key=lambda item: fmean(map(metric, item[1])))


def _format_paired_difference(runs: list[Record], baseline: list[Record], metric: Metric) -> str:
    """Formats the difference from the baseline run with the same seed, which had the same initial weights and data."""
    baseline_by_seed = {run["run"]["seed"]: metric(run) for run in baseline}
    differences = [
        metric(run) - baseline_by_seed[seed] for run in runs if (seed := run["run"]["seed"]) in baseline_by_seed
    ]
    return _format_estimate(differences, "+.3f") if differences and runs is not baseline else ""


def _format_estimate(
    by_seed: Sequence[float], format_spec: str, bounds: tuple[float, float] = (-np.inf, np.inf)
) -> str:
    low, high = np.clip(compute_student_interval(np.array(by_seed)[:, None]), *bounds)
    return f"{fmean(by_seed):{format_spec}}" + (
        f" ({low:{format_spec}} to {high:{format_spec}})" if len(by_seed) > 1 else ""
    )


def _format_table(header: list[str], rows: list[list[str]]) -> str:
    return tabulate(rows, header, "github", disable_numparse=True) if rows and header[1:] else "No runs yet."
