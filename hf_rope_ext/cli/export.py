"""`hf-rope-ext export`."""

from typing import Annotated, Any

import typer

from hf_rope_ext.cli.options import AsJson, Merge, Model, Out, Overwrite, Rope, check_model, parse_rope
from hf_rope_ext.cli.reports import print_written
from hf_rope_ext.cli.signals import exit_on_sigterm
from hf_rope_ext.settings.names import STOCK
from hf_rope_ext.settings.units import parse_length


def export_command(
    model: Model,
    out: Out,
    rope: Rope = None,
    length: Annotated[str | None, typer.Option(help="Maximum tokens. Selects the per_request factor.")] = None,
    drop_jordan: Annotated[bool, typer.Option("--drop-jordan", help="Set γ = η = 0. Changes the outputs.")] = False,
    merge: Merge = False,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Copy a model with stock settings that need no plugin."""
    model, rope_scaling = check_model(model), _parse_export_rope(rope)
    max_length = None if length is None else parse_length(length)
    from hf_rope_ext.conversion import export

    with exit_on_sigterm():
        written = export(
            model,
            out.expanduser(),
            rope_scaling,
            length=max_length,
            drop_jordan=drop_jordan,
            merge=merge,
            overwrite=overwrite,
        )
    print_written(written, as_json)


def _parse_export_rope(rope: str | None) -> dict[str, Any] | str | None:
    if rope is None:
        return None
    return STOCK if rope.strip().lower() == STOCK else parse_rope(rope)
