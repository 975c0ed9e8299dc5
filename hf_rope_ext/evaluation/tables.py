"""Report tables, with one column per run."""

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.markup import escape
from rich.table import Column, Table

from hf_rope_ext.evaluation.coverage import CHOSEN, MEAN_KEYS, RANDOM
from hf_rope_ext.evaluation.plan import COPY, PERPLEXITY, QUESTIONS, RECALL
from hf_rope_ext.evaluation.recall_windows import ITEM_KINDS
from hf_rope_ext.evaluation.recommendation import format_recommendation
from hf_rope_ext.sparse_prefill.settings import is_sparse

Row = Mapping[str, Any]


def print_tables(report: Mapping[str, Any]) -> None:
    """Print a table for each task, for sparse prefill coverage and for cost, and then the recommendations.

    Args:
        report: The result of `evaluate`, or its deserialized JSON.
    """
    runs, console = report["runs"], Console()
    for task in report["plan"]["tasks"]:
        results = [run[task] for run in runs]
        if task in (RECALL, QUESTIONS):
            for table in _create_length_tables(task, runs, report["native_length"]):
                console.print(table)
            continue
        if task in (PERPLEXITY, COPY):
            task_title, heading, format_cell = _WINDOW_TASK_FORMATS[task]
            title = f"{task_title} over {len(results[0]['window_offsets'])} × {max(report['plan']['lengths']):,} tokens"
            if task == PERPLEXITY and (scored := report["plan"].get("scored")):
                title += f", on the last {scored:,} of each range"
            columns = [result["ranges"] + [result["overall"]] * (len(result["ranges"]) > 1) for result in results]
            rows = [[_format_range(ranges[0]), *map(format_cell, ranges)] for ranges in zip(*columns, strict=True)]
            if task == COPY and any(result["factor"] for result in results):
                rows.append(["", *map(_format_factor, results)])
        else:
            title, heading = f"{task.capitalize()}: correct answers, and the answer's loss in nats", "tokens"
            rows = [
                row for index in range(len(report["plan"]["lengths"])) for row in _format_retrieval_rows(results, index)
            ]
        console.print(_create_table(title, heading, runs, rows))
    if any(is_sparse(run.get("attention")) for run in runs):
        console.print(
            _create_table("Sparse prefill", "", runs, _format_coverage_rows([run["coverage"] for run in runs]))
        )
        if too_short := dict.fromkeys(text for run in runs if run["coverage"] for text in run["coverage"]["too_short"]):
            console.print(f"Too short for any block to be skipped: {'; '.join(too_short)}.\n", highlight=False)
    seconds = ["time", *(f"{run['seconds']:,.1f} s" for run in runs)]
    memory = ["peak memory", *(f"{run['peak_bytes'] / 2**30:,.2f} GiB" for run in runs)]
    console.print(_create_table("Cost of all tasks", "", runs, [seconds, memory]))
    comparison_note = " Lines with ×, + or - compare with the first column." * (len(runs) > 1)
    console.print(f"Brackets are 95% intervals.{comparison_note}", highlight=False)
    for paragraph in *report.get("notes", ()), *map(format_recommendation, report.get("recommendations", ())):
        console.print(f"\n{paragraph}", highlight=False, markup=False, emoji=False, soft_wrap=True)


def _create_length_tables(task: str, runs: list[Row], native_length: int) -> Iterator[Table]:
    """Yield one table per length, with the runs that have that length."""
    pairs = [(run, row) for run in runs for row in run[task]["lengths"]]
    for length in sorted({row["length"] for _, row in pairs}):
        length_runs, results = map(list, zip(*(pair for pair in pairs if pair[1]["length"] == length), strict=True))
        title = f"{task.capitalize()} at {length:,} tokens, {length / native_length:.3g}× the native length"
        if task == RECALL:
            title += f", {results[0]['windows']} window{'s' * (results[0]['windows'] > 1)}"
        rows = (
            _format_recall_rows(results)
            if task == RECALL
            else [["correct", *(_format_retrieval_accuracy(result["overall"]) for result in results)]]
        )
        rows.append(["answer loss", *map(_format_answer_loss, results)])
        for ranges in zip(*(result.get("perplexity", ()) for result in results), strict=True):
            rows.append([f"perplexity, {_format_range(ranges[0])}", *map(_format_perplexity, ranges)])
        if any(result["factor"] for result in results):
            rows.append(["", *map(_format_factor, results)])
        yield _create_table(title, "", length_runs, rows)


def _format_recall_rows(results: list[Row]) -> list[list[str]]:
    def format_row(heading: str, cells: Sequence[Row]) -> list[str]:
        return [f"{heading} ({cells[0]['asked']})", *map(_format_accuracy, cells)]

    rows = [format_row(kind, [result[kind] for result in results]) for kind in ITEM_KINDS]
    rows.insert(1, ["  by depth", *(" ".join(map(_format_count, result["needles_by_depth"])) for result in results)])
    rows.append(format_row("all items", [result["overall"] for result in results]))
    if len(results[0]["by_distance"]) > 1:
        for ranges in zip(*(result["by_distance"] for result in results), strict=True):
            cells = (_format_estimate(entry["accuracy"], ".0%") for entry in ranges)
            rows.append([f"  {_format_range(ranges[0])} back", *cells])
    return rows


def _format_answer_loss(row: Row) -> str:
    return _join_lines(
        _format_estimate(row["answer_loss"], ".2f"), _format_estimate(row.get("loss_difference"), "+.2f")
    )


def _create_table(title: str, heading: str, runs: list[Row], rows: list[list[str]]) -> Table:
    # Fold instead of truncating, so that numbers stay complete in a narrow terminal.
    headings = (Column(escape(text), overflow="fold") for text in (heading, *(run["rope"] for run in runs)))
    table = Table(*headings, title=title, title_justify="left", box=box.SIMPLE_HEAD, min_width=len(title))
    for row in rows:
        table.add_row(*row)
    return table


def _format_coverage_rows(results: list[Row | None]) -> list[list[str]]:
    def format_row(heading: str, *keys: str) -> list[str]:
        fractions = (result and functools.reduce(operator.getitem, keys, result) for result in results)
        return [heading, *("" if fraction is None else f"{fraction:.1%}" for fraction in fractions)]

    if not any(results):
        return [["No text was long enough for any block to be skipped."]]
    return [
        format_row("scored blocks selected", "blocks_read"),
        format_row("attention mass covered", "of_all_weight", CHOSEN),
        format_row("attention mass in scored blocks", "scored_weight"),
        format_row("  of that, in the selected blocks", "of_scored_weight", CHOSEN),
        format_row("  baseline: selected by mean keys", "of_scored_weight", MEAN_KEYS),
        format_row("  baseline: selected at random", "of_scored_weight", RANDOM),
    ]


def _format_range(row: Row) -> str:
    return f"{row['start']:,} to {row['stop']:,}"


def _format_perplexity(row: Row) -> str:
    ratio = _format_estimate(row.get("ratio"), ",.3f")
    return _join_lines(_format_estimate(row["perplexity"], ",.2f"), ratio and f"× {ratio}", _format_factor(row))


def _format_accuracy(row: Row) -> str:
    return _join_lines(_format_estimate(row["accuracy"], ".0%"), _format_estimate(row.get("difference"), "+.0%"))


def _format_retrieval_rows(results: list[Row], index: int) -> list[list[str]]:
    rows = [result["lengths"][index] for result in results]
    length = rows[0]["length"]
    depths = (
        " ".join(_format_count(cell) for cell in result["cells"] if cell["length"] == length) for result in results
    )
    return [
        [f"{length:,}", *map(_format_retrieval_accuracy, rows)],
        ["  by depth", *depths],
        *(
            [f"  {_format_range(ranges[0])} back", *map(_format_retrieval_accuracy, ranges)]
            for ranges in zip(*(row.get("by_distance", ()) for row in rows), strict=True)
            if len(rows[0]["by_distance"]) > 1
        ),
        ["  loss", *map(_format_loss, rows)],
    ]


def _format_retrieval_accuracy(row: Row) -> str:
    accuracy = _format_count(row) + _format_interval(row["accuracy"], ".0%")
    return _join_lines(accuracy, _format_estimate(row.get("difference"), "+.0%"), _format_factor(row))


def _format_loss(row: Row) -> str:
    return _join_lines(f"{row['answer_loss']:.2f}", _format_estimate(row.get("loss_difference"), "+.2f"))


def _format_count(row: Row) -> str:
    return f"{row['correct']:g}/{row['asked']}"


def _format_factor(row: Row) -> str:
    return f"YaRN factor {row['factor']:g}" if row.get("factor") else ""


def _format_estimate(estimate: Row | None, format_spec: str) -> str:
    return f"{estimate['value']:{format_spec}}{_format_interval(estimate, format_spec)}" if estimate else ""


def _format_interval(estimate: Row, format_spec: str) -> str:
    low, high = (None if estimate[end] is None else f"{estimate[end]:{format_spec}}" for end in ("low", "high"))
    return "" if low == high else f" ({low} to {high})"


def _join_lines(*lines: str) -> str:
    return "\n".join(filter(None, lines))


_WINDOW_TASK_FORMATS = {
    PERPLEXITY: ("Perplexity", "positions", _format_perplexity),
    COPY: ("Tokens copied", "distance", _format_accuracy),
}
