"""`hf-rope-ext inspect`."""

import json
import re
from pathlib import Path
from typing import Annotated

import typer

from hf_rope_ext.cli.options import (
    AsJson,
    Model,
    Rope,
    check_model,
    check_plot_extra_installed,
    parse_memory,
    parse_rope,
)
from hf_rope_ext.cli.reports import print_description
from hf_rope_ext.settings.units import parse_length

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def inspect_command(
    model: Model,
    rope: Rope = None,
    length: Annotated[
        list[str] | None, typer.Option(help="Sequence length to report memory and settings for. Repeatable.")
    ] = None,
    memory: Annotated[
        str | None, typer.Option(help="Report what fits in this memory, such as 80G or 2x48G, and how to load it.")
    ] = None,
    cpu: Annotated[bool, typer.Option("--cpu", help="--memory is CPU memory (smaller prefill chunks).")] = False,
    compute_capability: Annotated[
        str | None,
        typer.Option(help="Of --memory's GPUs, such as 9.0 for an H100. Default: this machine's GPUs', or else 8.0."),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Plot wavelengths and Jordan's decay and shear to this .png, .svg or .pdf file.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show a model's encoding, and its memory by length. Weights are not loaded."""
    model, rope_scaling = check_model(model), None if rope is None else parse_rope(rope)
    lengths = [parse_length(value) for value in length] if length else None
    devices = None if memory is None else parse_memory(memory)
    if cpu and memory is None:
        raise ValueError("--cpu requires --memory. Add --memory or remove --cpu.")
    if cpu and devices and devices[0] > 1:
        raise ValueError(f"--cpu is one device, but --memory {memory!r} names {devices[0]}. Pass the total size.")
    if compute_capability is not None and (cpu or memory is None):
        raise ValueError("--compute-capability requires --memory without --cpu. Change those options or remove it.")
    capability = None if compute_capability is None else _parse_compute_capability(compute_capability)
    if plot is not None and plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise ValueError(f"--plot {str(plot)!r} has an unsupported suffix. Use one of {', '.join(_PLOT_SUFFIXES)}.")
    if plot is not None:
        check_plot_extra_installed()
    from hf_rope_ext.conversion import Source
    from hf_rope_ext.inspection.advice import get_length_advice
    from hf_rope_ext.inspection.description import describe

    source = Source(model)
    config = source.load_config(rope_scaling)
    description = describe(config)
    if plot is not None:
        from hf_rope_ext.plots.encoding import plot_encoding

        plot_encoding(source, config, description, plot.expanduser())
    if devices is None:
        print_description(description, lengths, get_length_advice(source, max(lengths)) if lengths else [], as_json)
        return
    from hf_rope_ext.cli.memory_plan import print_memory_plan
    from hf_rope_ext.inspection.memory_plan import build_memory_plan

    report = build_memory_plan(source, rope_scaling, *devices, max(lengths) if lengths else None, cpu, capability)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print_memory_plan(report)


def _parse_compute_capability(value: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d{1,2})\.(\d)", value.strip())):
        raise ValueError(f"--compute-capability {value!r} is not MAJOR.MINOR. Use a value such as 8.9 or 9.0.")
    return int(match[1]), int(match[2])
