"""The `model_max_length` of the tokenizer of an extended model. Transformers truncates inputs at it."""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hf_rope_ext.settings.merge import get_original_max_length
from hf_rope_ext.settings.names import NATIVE_LENGTH_KEY
from hf_rope_ext.settings.registry import get_base_type, is_plugin_rope

_TOKENIZER_CONFIG_NAME = "tokenizer_config.json"
_LIMIT_KEY = "model_max_length"


def extend_tokenizer_limit(limit: Any, source: str | None, parameters: Any, max_length: int | None) -> Any:
    """Return `max_length` in place of a `limit` that the tokenizer inherited from the unextended checkpoint `source`.

    A limit below the native length is deliberate, and so is one above it that differs from that checkpoint's.
    """
    if not (isinstance(parameters, Mapping) and is_plugin_rope(parameters) and max_length and isinstance(limit, int)):
        return limit
    native_length = get_original_max_length(parameters)
    if native_length is None and get_base_type(parameters) == "yarn":
        native_length = parameters.get(NATIVE_LENGTH_KEY)
    if native_length is None or not native_length <= limit < max_length:
        return limit
    if limit > native_length and (source_config := _read_tokenizer_config(source)):
        return max_length if source_config.get(_LIMIT_KEY) == limit else limit
    return max_length


def extend_saved_limit(
    directory: str | os.PathLike[str], source: str | None, parameters: Any, max_length: int | None
) -> None:
    """Update the limit of a tokenizer that was saved to `directory` before the model."""
    saved = _read_saved_config(directory)
    _write_limit(directory, saved, extend_tokenizer_limit(saved.get(_LIMIT_KEY), source, parameters, max_length))


def restore_saved_limit(
    directory: str | os.PathLike[str], source: str | None, extended_length: int, max_length: int
) -> None:
    """Reset a limit that followed the extended model in `directory`, after an upstream model has replaced it."""
    saved = _read_saved_config(directory)
    if saved.get(_LIMIT_KEY) == extended_length > max_length:
        _write_limit(directory, saved, _read_tokenizer_config(source).get(_LIMIT_KEY, max_length))


def _read_saved_config(directory: str | os.PathLike[str]) -> dict[str, Any]:
    return _read_tokenizer_config(str(directory)) if Path(directory, _TOKENIZER_CONFIG_NAME).is_file() else {}


def _write_limit(directory: str | os.PathLike[str], saved: dict[str, Any], limit: Any) -> None:
    if limit != saved.get(_LIMIT_KEY):
        # Replaced, not overwritten: the file may be a link into the Hub cache.
        file = Path(directory, _TOKENIZER_CONFIG_NAME)
        new_file = file.with_name(f".{file.name}.{os.getpid()}")
        new_file.write_text(json.dumps(saved | {_LIMIT_KEY: limit}, indent=2, ensure_ascii=False) + "\n", "utf-8")
        new_file.replace(file)


def _read_tokenizer_config(source: str | None) -> dict[str, Any]:
    """Return {} unless `source` has a readable file on this machine."""
    from transformers.utils import cached_file

    with contextlib.suppress(OSError, ValueError):
        if source and (file := cached_file(source, _TOKENIZER_CONFIG_NAME, local_files_only=True)):
            return dict(json.loads(Path(file).read_bytes()))
    return {}
