"""Defers the error for an ambiguous native length in config.json until all overrides are merged."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from hf_rope_ext.config.explicit import get_explicit_overrides
from hf_rope_ext.config.fields import get_rope_parameters, update_config
from hf_rope_ext.config.history import get_history, update_history
from hf_rope_ext.config.layers import FULL, get_text_config
from hf_rope_ext.settings.merge import get_original_max_length
from hf_rope_ext.settings.names import ALTERNATE_NATIVE_LENGTH_KEY, NATIVE_LENGTH_KEY
from hf_rope_ext.settings.native import AmbiguousNativeLengthError
from hf_rope_ext.settings.registry import get_base_type, is_plugin_rope

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_is_ambiguity_allowed: ContextVar[bool] = ContextVar("is_ambiguity_allowed", default=False)


@contextlib.contextmanager
def allow_ambiguous_native_length() -> Iterator[None]:
    """Disable `check_native_length`, to read a config.json whose overrides are merged or validated separately."""
    token = _is_ambiguity_allowed.set(True)
    try:
        yield
    finally:
        _is_ambiguity_allowed.reset(token)


def update_config_provisionally(config: PreTrainedConfig, override: Any, length: int | None, from_file: bool) -> None:
    """Like `update_config`, but use an ambiguous maximum and record the error for `check_native_length`."""
    try:
        update_config(config, override, length, from_file)
        return
    except AmbiguousNativeLengthError as error:
        message = str(error)
    update_config(config, override, length)
    update_history(get_text_config(config), ambiguity_error=message)


def check_native_length(config: PreTrainedConfig) -> None:
    """Raise the recorded error, unless an override has set the native length or the settings no longer use one."""
    text = get_text_config(config)
    if (message := get_history(text).ambiguity_error) is None or _is_ambiguity_allowed.get():
        return
    if is_plugin_rope(parameters := get_rope_parameters(config)):
        is_yarn = get_base_type(parameters) == "yarn"
        native_length = parameters[NATIVE_LENGTH_KEY] if is_yarn else get_original_max_length(parameters)
        explicit_lengths = [
            (override.get(FULL) or override).get(key)
            for override in get_explicit_overrides(config).overrides
            for key in (NATIVE_LENGTH_KEY, ALTERNATE_NATIVE_LENGTH_KEY)
        ]
        if native_length is not None and native_length not in explicit_lengths:
            raise AmbiguousNativeLengthError(message)
    update_history(text, ambiguity_error=None)
