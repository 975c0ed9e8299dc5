"""Plots the records of the training experiments: one curve per arm, averaged over seeds."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from experiments.byte_lm import BASELINE
from experiments.result_store import Record, group_by_arm
from experiments.tables import get_accuracy

_LENGTH_LABEL = "length, in training lengths"


def plot_accuracy_by_length(records: list[Record], path: Path) -> None:
    arms = group_by_arm(record for record in records if "right" in record["result"])
    ratios = [int(ratio) for runs in list(arms.values())[:1] for ratio in runs[0]["result"]["right"]]
    curves = _average_curves(arms, lambda run: [get_accuracy(run, ratio) for ratio in ratios])
    _save_plot(path, ratios, curves, xlabel=_LENGTH_LABEL, ylabel="accuracy", xscale="log", xticks=ratios)


def plot_loss_by_position(records: list[Record], path: Path) -> None:
    curves = _average_curves(group_by_arm(records, part="test"), lambda run: run["result"]["loss"])
    # Subtract the baseline, since loss varies more by passage than among the best arms. Outlier arms need symlog.
    curves = {arm: curve - curves[BASELINE] for arm, curve in curves.items() if BASELINE in curves}
    midpoints = np.arange(len(records[0]["result"]["loss"])) + 0.5
    options = {"xlabel": "position, in training lengths", "ylabel": "test loss minus RoPE + ALiBi's, nats per byte"}
    _save_plot(path, midpoints, curves, linear_threshold=0.1, **options)


def _average_curves(
    arms: Mapping[str, list[Record]], curve: Callable[[Record], Sequence[float]]
) -> dict[str, np.ndarray]:
    return {arm: np.mean([curve(run) for run in runs], 0) for arm, runs in arms.items()}


def _save_plot(
    path: Path, x: Any, curves: Mapping[str, np.ndarray], linear_threshold: float = 0, **options: Any
) -> None:
    if not curves:
        return
    figure = Figure((9, 4.2), layout="constrained")
    axes = figure.subplots()
    for index, (arm, y) in enumerate(curves.items()):
        axes.plot(x, y, marker="os^v"[index % 4], markersize=4, linestyle="-" if index < 10 else "--", label=arm)
    axes.set(title=path.stem, **options)
    if linear_threshold:
        axes.set_yscale("symlog", linthresh=linear_threshold)
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.25)
    figure.legend(loc="outside right center", fontsize=9)
    figure.savefig(path, dpi=110)
