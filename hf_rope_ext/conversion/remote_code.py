"""The file that makes `trust_remote_code=True` import the plugin."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_SHIM_MODULE = "configuration_rope_ext"
SHIM_FILE_NAME = f"{_SHIM_MODULE}.py"
# The Auto classes find a model by its config class's name, and `save_pretrained` copies that class's file.
_SHIM_TEMPLATE = '''"""Imports hf-rope-ext, which this checkpoint's rope type needs, and changes nothing else."""

import hf_rope_ext  # noqa: F401
import transformers


class {name}(transformers.{name}):
    pass
'''


def has_shim(config: dict[str, Any]) -> bool:
    return str((config.get("auto_map") or {}).get("AutoConfig")).startswith(f"{_SHIM_MODULE}.")


def add_shim(config: PreTrainedConfig, directory: Path) -> None:
    if getattr(config, "auto_map", None) and not has_shim(vars(config)):
        raise ValueError(
            f"This checkpoint already has remote code, auto_map={config.auto_map}. Omit --remote-code, and add "
            "`import hf_rope_ext` to that code."
        )
    name = type(config).__name__
    config.auto_map = {"AutoConfig": f"{_SHIM_MODULE}.{name}"}
    (directory / SHIM_FILE_NAME).write_text(_SHIM_TEMPLATE.format(name=name), encoding="utf-8")


def remove_shim(config: dict[str, Any], directory: Path) -> None:
    if has_shim(config):
        del config["auto_map"]
    (directory / SHIM_FILE_NAME).unlink(missing_ok=True)
