"""Report plots: curves for recall, perplexity and copy, and heat maps for retrieval."""

import itertools
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MultipleLocator, PercentFormatter

from hf_rope_ext.evaluation.plan import COPY, PERPLEXITY, QUESTIONS, RECALL
from hf_rope_ext.settings.names import NATIVE_LENGTH_KEY

Report = Mapping[str, Any]

# Labels contain user input, so `$` must not be parsed as mathtext.
_STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 10.5}
# Gray for the baseline, then the colorblind-safe Okabe-Ito palette.
_COLORS, _MARKERS = ("#666666", "#E69F00", "#0072B2", "#009E73", "#CC79A7", "#D55E00", "#56B4E9"), "so^Dv"
_MAX_PERPLEXITY_RATIO = 2.5  # y-axis limit over the best perplexity, so that a diverging run does not flatten the rest


def draw(report: Report, folder: str | Path) -> list[Path]:
    """Write TASK.png for each task of a report, and return the paths.

    Args:
        report: The result of `evaluate`, or its deserialized JSON.
        folder: Output directory. It is created if it does not exist.
    """
    Path(folder).mkdir(parents=True, exist_ok=True)
    paths = []
    with matplotlib.rc_context(_STYLE):
        for task in report["plan"]["tasks"]:
            plot_task = {PERPLEXITY: plot_perplexity_curve, COPY: plot_copy_curve}.get(task)
            paths.append(Path(folder, f"{task}.png"))
            plot_by_length = plot_accuracy_by_length if task in (RECALL, QUESTIONS) else plot_heat_map
            (plot_task(report) if plot_task else plot_by_length(report, task)).savefig(paths[-1], dpi=150)
    return paths


def plot_perplexity_curve(report: Report) -> Figure:
    runs = report["runs"]
    figure, (top_panel, *lower_panels) = _create_panels(
        report, PERPLEXITY, "Perplexity by position", [3, 1.5][: len(runs)]
    )
    values = np.array(
        [[range_summary[PERPLEXITY]["value"] for range_summary in run[PERPLEXITY]["curve"]] for run in runs]
    )
    best_index = int(np.log(values).mean(1).argmin())
    y_limit = _MAX_PERPLEXITY_RATIO * values.min(0).max()
    excess = values / values[best_index] - 1  # the ratio cancels differences in text difficulty
    within_limit = values.max(1) <= y_limit
    for index, (run, midpoints, style) in enumerate(_iter_series(report, PERPLEXITY)):
        label_suffix = "" if within_limit[index] else f" (rises to {values[index].max():,.0f})"
        top_panel.plot(midpoints, values[index], label=run["rope"] + label_suffix, **style)
        for panel in lower_panels:
            panel.plot(midpoints, excess[index], **style)
    top_panel.set(ylabel="perplexity (lower is better)", ylim=(0, min(y_limit, 1.15 * values.max())))
    for panel in lower_panels:
        visible_excess = excess[within_limit] if within_limit.sum() > 1 else excess.clip(max=0.5)
        margin = 0.15 * np.ptp(visible_excess) + 0.002
        panel.set(ylabel=textwrap.fill(f"against {runs[best_index]['rope']}", 20))
        panel.set_ylim(visible_excess.min() - margin, visible_excess.max() + margin)
        panel.yaxis.set_major_formatter(FuncFormatter(lambda y, _: f"{round(100 * y, 2):+g}%" if y else "0"))
    figure.axes[-1].set_xlabel("position in the text, in tokens")
    return _add_legend(figure)


def plot_copy_curve(report: Report) -> Figure:
    figure, (panel,) = _create_panels(report, COPY, "Copying by distance", [3])
    for run, midpoints, style in _iter_series(report, COPY):
        value, low, high = (
            [range_summary["accuracy"][key] for range_summary in run[COPY]["curve"]] for key in ("value", "low", "high")
        )
        label = f"{run['rope']} ({run[COPY]['overall']['accuracy']['value']:.0%} in all)"
        panel.plot(midpoints, value, label=label, clip_on=False, **style)
        panel.fill_between(midpoints, low, high, color=style["color"], alpha=0.1, linewidth=0)
    panel.set(xlabel="distance back to the passage, in tokens", ylabel="tokens copied, with 95% intervals", ylim=(0, 1))
    panel.yaxis.set_major_formatter(PercentFormatter(1))
    return _add_legend(figure)


def plot_accuracy_by_length(report: Report, task: str) -> Figure:
    figure = Figure((8, 4.5), layout="constrained")
    panel, lengths = figure.subplots(), set()
    for run, color, marker in zip(report["runs"], itertools.cycle(_COLORS), itertools.cycle(_MARKERS)):
        if not (rows := run[task]["lengths"]):
            continue
        run_lengths = [row["length"] for row in rows]
        value, low, high = ([row["overall"]["accuracy"][key] for row in rows] for key in ("value", "low", "high"))
        panel.plot(run_lengths, value, label=run["rope"], color=color, marker=marker, clip_on=False)
        panel.vlines(run_lengths, low, high, color=color, alpha=0.4, linewidth=3)
        lengths.update(run_lengths)
    panel.set_xticks(sorted(lengths), [f"{length:,}" for length in sorted(lengths)])
    panel.set(xlabel="tokens", ylabel="correct answers, with 95% intervals", ylim=(0, 1))
    panel.set_title(": ".join([*_get_shared_model_name(report), task]))
    panel.yaxis.set_major_formatter(PercentFormatter(1))
    return _add_legend(figure)


def _create_panels(report: Report, task: str, title: str, heights: list[float]) -> tuple[Figure, list[Axes]]:
    baseline, max_length = report["runs"][0], max(report["plan"]["lengths"])
    native_length = report.get("native_length") or baseline["settings"].get(
        NATIVE_LENGTH_KEY, baseline["max_positions"]
    )
    figure = Figure((8, 1.5 + sum(heights)), layout="constrained")
    panels = list(figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0])
    for panel in panels:
        panel.set_xlim(0, max_length)
        panel.grid(axis="y", alpha=0.25)
        if native_length < max_length:
            panel.axvspan(0, native_length, color="0.94", linewidth=0, zorder=0)
    if native_length < max_length:
        panels[0].annotate("native length", (0, 0), (4, 8), "axes fraction", "offset points", color="0.4")
    panels[-1].xaxis.set_major_locator(MultipleLocator(1 << max(max_length.bit_length() - 4, 0)))
    panels[-1].xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x / 1024:g}k" if x >= 1024 else f"{x:g}"))
    window_count = len(baseline[task]["window_offsets"])
    panels[0].set_title(title, loc="left", fontweight="bold")
    subtitle = ", ".join([*_get_shared_model_name(report), f"{window_count} × {max_length:,} tokens"])
    panels[0].set_title(subtitle, loc="right", fontsize=9.5, color="0.4")
    return figure, panels


def _get_shared_model_name(report: Report) -> list[str]:
    """Return [model name], or [] if the runs use several models, whose names are then in the labels."""
    is_single_model = all(run.get("model", report["model"]) == report["model"] for run in report["runs"])
    return [Path(report["model"]).name] * is_single_model


def _iter_series(report: Report, task: str) -> Iterator[tuple[Report, list[float], dict[str, Any]]]:
    for run, color, marker in zip(report["runs"], itertools.cycle(_COLORS), itertools.cycle(_MARKERS)):
        midpoints = [(range_summary["start"] + range_summary["stop"]) / 2 for range_summary in run[task]["curve"]]
        # The baseline is wider, so it remains visible under an identical curve.
        width = 4 if run is report["runs"][0] else 2
        yield run, midpoints, {"color": color, "marker": marker, "markersize": 2.5 + width, "linewidth": width}


def _add_legend(figure: Figure) -> Figure:
    lines = list(figure.axes[0].lines)
    labels = [str(line.get_label()) for line in lines]  # explicit, or a leading `_` would hide the label
    column_count = max(1, 100 // (max(map(len, labels)) + 4))
    figure.legend(
        lines, labels, loc="outside lower center", ncols=min(column_count, len(labels)), frameon=False, fontsize=9.5
    )
    return figure


def plot_heat_map(report: Mapping[str, Any], task: str) -> Figure:
    runs, lengths, depths = report["runs"], report["plan"]["lengths"], report["plan"]["depths"]
    size = 2.2 + len(runs) * max(3, 0.9 * len(lengths)), 2.2 + 0.45 * depths
    figure = Figure(size, layout="constrained")
    axes = figure.subplots(1, len(runs), sharey=True, squeeze=False)[0]
    for panel, run in zip(axes, runs, strict=True):
        cells = run[task]["cells"]
        accuracy = np.reshape([cell["accuracy"]["value"] for cell in cells], (len(lengths), depths))
        image = panel.imshow(accuracy.T, vmin=0, vmax=1, aspect="auto")
        for cell_index, cell in zip(np.ndindex(accuracy.shape), cells, strict=True):
            color = "black" if accuracy[cell_index] > 0.55 else "white"
            panel.annotate(f"{cell['correct']}/{cell['asked']}", cell_index, ha="center", va="center", color=color)
        tick_labels = [
            "{length:,}\n{accuracy[low]:.0%}–{accuracy[high]:.0%}".format(**row) for row in run[task]["lengths"]
        ]
        panel.set_xticks(range(len(lengths)), tick_labels, fontsize=8)
        panel.set(title=textwrap.fill(run["rope"], 36), xlabel="tokens, and 95% interval over all depths")
    axes[0].set_yticks(range(depths), ["{:.0%}–{:.0%}".format(*cell["depth"]) for cell in cells[:depths]])
    axes[0].set_ylabel("depth from the start")
    figure.colorbar(image, ax=axes, format=PercentFormatter(1), label="correct answers")
    figure.suptitle(": ".join([*_get_shared_model_name(report), task]))
    return figure
