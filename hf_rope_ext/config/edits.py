"""Edits to an existing config, by assignment or in place in its `rope_parameters`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from hf_rope_ext.config.consistency import record_in_use
from hf_rope_ext.config.explicit import record_explicit_overrides
from hf_rope_ext.config.families import find_family, get_family
from hf_rope_ext.config.fields import (
    get_rope_parameters,
    get_stored_parameters,
    record_original_max_length,
    resolve_config,
    update_config,
)
from hf_rope_ext.config.history import get_history, update_history
from hf_rope_ext.config.layers import get_text_config
from hf_rope_ext.config.overrides import MAX_LENGTH_KEY, ROPE_KEYS
from hf_rope_ext.settings.names import NATIVE_LENGTH_KEY, YARN_1M
from hf_rope_ext.settings.registry import get_base_type, is_plugin_rope
from hf_rope_ext.utils.patching import Call

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def assign_field(call: Call, config: PreTrainedConfig, key: str, value: Any, /) -> None:
    if key in ROPE_KEYS:
        current = get_stored_parameters(config)
        # Transformers sets the field once while constructing, and later reassigns the same dict.
        if current is not None and value is not current and (is_plugin_rope(value) or is_plugin_rope(current)):
            update_config(config, {"rope_type": "default"} if value is None else value)
            return
        if value is current and get_text_config(config) is not config:
            return
        if value is not current and isinstance(value, Mapping) and _is_built(config):
            record_explicit_overrides(config, [value], {})
    elif key in (MAX_LENGTH_KEY, NATIVE_LENGTH_KEY) and _is_built(config):
        return _assign_length(call, config, key, value)
    call()


def _is_built(config: PreTrainedConfig) -> bool:
    """Whether the config is of a supported family and its constructor has set these fields."""
    return "_name_or_path" in vars(config) and find_family(config) is not None


def _assign_length(call: Call, config: PreTrainedConfig, key: str, value: Any) -> None:
    """Assign a length with the same effect whether it precedes, accompanies or follows the plugin's settings."""
    text, stored = get_text_config(config), get_rope_parameters(config)
    if type(value) is not int or value < 1 or value == vars(config).get(key):
        return call()
    # Settings that a model has already read stay fixed.
    updates_settings = is_plugin_rope(stored) and get_history(text).snapshot is None
    if key == NATIVE_LENGTH_KEY:
        if updates_settings and NATIVE_LENGTH_KEY in stored and get_base_type(stored) in ("default", YARN_1M):
            update_config(config, {NATIVE_LENGTH_KEY: value})
    elif updates_settings:
        update_config(config, length=value)
    else:
        record_original_max_length(text, stored)
        update_history(text, requested_length=value)
    call()


def resolve_in_place_edits(config: PreTrainedConfig) -> None:
    """Resolve in-place edits of `rope_parameters`, and reject plugin types on unsupported families."""
    if find_family(config):
        if is_plugin_rope(get_rope_parameters(config)):
            update_config(config)
    elif any(is_plugin_rope(vars(config).get(key)) for key in ROPE_KEYS) or is_plugin_rope(
        getattr(get_text_config(config), ROPE_KEYS[0], None)
    ):
        get_family(config)


def prepare_for_model(config: PreTrainedConfig) -> None:
    """Resolve and snapshot a config from which a model is being built."""
    resolve_in_place_edits(config)
    if is_plugin_rope(get_rope_parameters(config)) or get_history(get_text_config(config)).snapshot:
        record_in_use(config)


def validate_config(config: PreTrainedConfig, *_: Any, **__: Any) -> None:
    resolve_config(config)
