"""Tracking of the settings that a script set explicitly, as opposed to defaults and checkpoint values."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from hf_rope_ext.config.history import ExplicitOverrides, get_history, update_history
from hf_rope_ext.config.layers import get_text_config
from hf_rope_ext.config.overrides import MAX_LENGTH_KEY
from hf_rope_ext.settings.names import TUNED_WITH
from hf_rope_ext.settings.registry import is_plugin_rope

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def get_explicit_overrides(config: PreTrainedConfig) -> ExplicitOverrides:
    return get_history(get_text_config(config)).explicit


def get_explicit_max_length(config: PreTrainedConfig) -> int | None:
    """Return the `max_position_embeddings` that was set by keyword or assignment."""
    return get_history(get_text_config(config)).requested_length or get_explicit_overrides(config).fields.get(
        MAX_LENGTH_KEY
    )


def record_explicit_overrides(
    config: PreTrainedConfig, overrides: list[Any], fields: Mapping[str, Any], resolved: Any = None
) -> None:
    previous = get_explicit_overrides(config)
    explicit = ExplicitOverrides(
        (*previous.overrides, *filter(None, overrides)), {**previous.fields, **fields}, resolved or previous.resolved
    )
    update_history(get_text_config(config), explicit=copy.deepcopy(explicit))


def record_update(config: PreTrainedConfig, before: Any, after: Any, override: Any, length: int | None) -> None:
    """`before` and `after` are the config's `rope_parameters`. Keys edited in place count as explicit."""
    edited = {}
    if is_plugin_rope(before):
        baseline = get_explicit_overrides(config).resolved or (before if "format_version" in before else {})
        edited = {
            key: value for key, value in before.items() if key != TUNED_WITH and (key, value) not in baseline.items()
        }
    length = length or get_explicit_max_length(config)
    record_explicit_overrides(config, [edited, override], {MAX_LENGTH_KEY: length} if length else {}, after)
