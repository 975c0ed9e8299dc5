"""`hf-rope-ext convert`."""

from typing import Annotated

import typer

from hf_rope_ext.cli.options import AsJson, Merge, Model, Out, Overwrite, Rope, check_model, parse_rope
from hf_rope_ext.cli.reports import print_written
from hf_rope_ext.cli.signals import exit_on_sigterm


def convert_command(
    model: Model,
    out: Out,
    rope: Rope = None,
    remote_code: Annotated[
        bool, typer.Option("--remote-code", help="Add a file through which trust_remote_code imports the plugin.")
    ] = False,
    merge: Merge = False,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Copy a checkpoint or an adapter with a new encoding."""
    if rope is None and not (merge or remote_code):
        raise typer.BadParameter("required unless --merge or --remote-code is set.", param_hint="--rope")
    model, rope_scaling = check_model(model), None if rope is None else parse_rope(rope)
    from hf_rope_ext.conversion import convert

    with exit_on_sigterm():
        written = convert(
            model, out.expanduser(), rope_scaling, remote_code=remote_code, merge=merge, overwrite=overwrite
        )
    print_written(written, as_json)
