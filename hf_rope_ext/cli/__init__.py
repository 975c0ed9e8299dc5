"""The `hf-rope-ext` command. Subcommands import torch lazily to keep `--help` fast."""

import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated

import typer
from safetensors import SafetensorError

from hf_rope_ext.cli.convert import convert_command
from hf_rope_ext.cli.eval import eval_command
from hf_rope_ext.cli.export import export_command
from hf_rope_ext.cli.inspect import inspect_command
from hf_rope_ext.cli.run import RUN_CONTEXT_SETTINGS, run_command

# Plain-text help: importing rich's Markdown renderer would take a large part of the startup time.
app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(requested: bool) -> None:
    if requested:
        print("hf-rope-ext", version("hf-rope-ext"))
        raise typer.Exit


@app.callback()
def _handle_global_options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    """Longer contexts and other positional encodings for Hugging Face Transformers."""


app.command("inspect")(inspect_command)
app.command("convert")(convert_command)
app.command("export")(export_command)
app.command("eval")(eval_command)
app.command("run", context_settings=RUN_CONTEXT_SETTINGS)(run_command)


def main(argv: Sequence[str] | None = None) -> None:
    """Run a subcommand and exit. Invalid input prints one line to stderr and exits with status 1."""
    try:
        app(args=argv, prog_name="hf-rope-ext")
    except (ValueError, OSError, MemoryError, ModuleNotFoundError, SafetensorError) as error:
        print("Error:", " ".join(str(error).split()) or type(error).__name__, file=sys.stderr)
        sys.exit(1)
    except RecursionError:
        print("Error: The JSON of --rope, or of one of the model's files, is nested too deeply.", file=sys.stderr)
        sys.exit(1)
