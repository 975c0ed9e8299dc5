"""Prints the reports of `inspect`, `convert` and `export`."""

import dataclasses
import json
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hf_rope_ext.conversion import Written
    from hf_rope_ext.inspection.description import Description

_DEFAULT_LENGTHS = (1 << 12, 1 << 15, 1 << 17, 1 << 18, 1 << 20)


def print_written(written: "Written", as_json: bool) -> None:
    if as_json:
        print(json.dumps(dataclasses.asdict(written), indent=2))
        return
    print(f"Wrote {written.folder}, for up to {written.max_position_embeddings:,} tokens.")
    print(f"rope_parameters: {json.dumps(written.rope_parameters)}")
    if written.adapter not in (None, written.folder):
        print(f"That is the base model. The adapter is in {written.adapter}.")
    if written.left_out:
        print(f"Not copied: {', '.join(written.left_out)}")
    for note in written.notes:
        print("Note:", note)


def print_description(
    description: "Description", lengths: Sequence[int] | None, notes: list[str], as_json: bool
) -> None:
    max_length = description.max_positions
    default_lengths = {
        max_length,
        description.native_length,
        *(length for length in _DEFAULT_LENGTHS if length < max_length),
    }
    memory = [description.memory(tokens) for tokens in lengths or sorted(default_lengths)]
    effects = [_classify_scaling(plane.stretch, description.settings) for plane in description.planes]
    if as_json:
        report = description.to_dict()
        report["planes"] = [plane | {"effect": entry} for plane, entry in zip(report["planes"], effects, strict=True)]
        report["memory"] = [dataclasses.asdict(entry) | {"total": entry.total} for entry in memory]
        print(json.dumps(report | {"notes": [*description.notes, *notes]}, indent=2))
        return
    print(description)
    print_table(
        ("plane", "axis", "wavelength", "stretch", "effect"),
        (
            (str(index), plane.axis, f"{plane.wavelength:,.1f}", f"{plane.stretch:.3f}", effect)
            for index, (plane, effect) in enumerate(zip(description.planes, effects, strict=True))
        ),
    )
    print_table(
        ("tokens", "KV cache, GiB", "with weights, GiB"),
        ((f"{entry.tokens:,}", f"{entry.kv_cache / 2**30:,.3f}", f"{entry.total / 2**30:,.3f}") for entry in memory),
    )
    for note in notes:
        print(note)


def _classify_scaling(stretch: float, settings: dict[str, Any]) -> str:
    """Classify how the schedule scaled a rotary pair. The tolerance allows for fp32 frequencies."""
    if math.isclose(stretch, 1, rel_tol=1e-5):
        return "kept"
    if math.isclose(stretch, settings.get("factor", 1), rel_tol=1e-5):
        return "interpolated"
    return "tied or blended" if settings.get("tie_frequencies") else "blended"


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(heading, justify="right") for heading in headings), box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*row)
    Console().print(table)
