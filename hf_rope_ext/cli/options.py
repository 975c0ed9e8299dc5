"""Shared command-line arguments and their parsers."""

import codecs
import importlib
import json
import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

import typer

from hf_rope_ext.settings.registry import ROPE_TYPES, canonicalize_type, suggest_name
from hf_rope_ext.utils.extras import require_extra

ROPE_HELP = f"A type's name ({', '.join(ROPE_TYPES)}), or rope_scaling as JSON."
_MEMORY_UNITS = {"m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
_CONFIG_NAMES = ("config.json", "adapter_config.json")

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A checkpoint or an adapter: its directory or Hub name.")]
Out = Annotated[Path, typer.Argument(metavar="OUT", help="The output directory.")]
Rope = Annotated[str | None, typer.Option(help=ROPE_HELP)]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the saved model that is in OUT.")]
Merge = Annotated[bool, typer.Option("--merge", help="Merge an adapter into its base model. Loads the weights.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


def check_model(name: str) -> str:
    """Return `name` with `~` expanded. Rejects an invalid path or Hub name before torch is imported."""
    path = Path(name).expanduser()
    if not name or not path.exists():
        if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
            raise FileNotFoundError(f"MODEL {name!r} is not an existing path or a valid Hub name.")
        _check_hub_config(name)
        return name
    files = [path / config_name for config_name in _CONFIG_NAMES] if path.is_dir() else [path]
    file = next(filter(Path.is_file, files), None)
    if file is None or file.suffix != ".json":
        raise FileNotFoundError(f"MODEL {name} is not a directory with a config.json or an adapter_config.json.")
    if not file.read_bytes().removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{"):
        raise ValueError(f"{file} does not contain a JSON object in UTF-8. Save it as UTF-8, or restore it.")
    return str(path)


def _check_hub_config(name: str) -> None:
    from huggingface_hub import hf_hub_download

    errors = []
    for config_name in _CONFIG_NAMES:
        try:
            hf_hub_download(name, config_name)
            return
        except (OSError, ValueError) as error:
            errors.append(str(error))
    raise FileNotFoundError(f"MODEL {name!r} is not an existing path, and has no config on the Hub. {errors[0]}")


def parse_rope(text: str) -> dict[str, Any]:
    """Parse a `--rope` value into a `rope_scaling` dict. Its keys are validated against a model later.

    Args:
        text: A rope type name, or a JSON object.
    """
    text = text.removeprefix("\ufeff").strip()
    if text.replace("-", "_").isidentifier():
        if canonicalize_type(text) not in (*ROPE_TYPES, "default"):
            raise ValueError(
                f"--rope {text!r} is not one of this package's types: {', '.join(ROPE_TYPES)}."
                f"{suggest_name(text, ROPE_TYPES)} Pass a stock type as JSON, with its factor and other keys."
            )
        return {"rope_type": text}
    example = """Pass a type name, or an object such as '{"rope_type": "yarn-1M", "factor": 4}'."""
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"--rope {text!r} is not valid JSON ({error}). {example}") from None
    if not isinstance(value, dict) or not value:
        raise ValueError(f"--rope {text!r} is not a non-empty JSON object. {example}")
    return value


def parse_memory(text: str) -> tuple[int, int]:
    """Return the device count and the bytes per device. G is 2³⁰, as in GPU specifications."""
    match = re.fullmatch(r"(?:([1-9]\d{0,2})[x×])?(\d{1,6}(?:\.\d+)?)([mgt])(?:i?b)?", text.replace(" ", "").lower())
    if not match or not float(match[2]):
        raise ValueError(f"--memory {text!r} is not a valid size. Use a value such as 80G, or 2x48G for two GPUs.")
    return int(match[1] or 1), int(Decimal(match[2]) * _MEMORY_UNITS[match[3]])


def check_plot_extra_installed() -> None:
    with require_extra("plot"):
        importlib.import_module("matplotlib")
