"""Reading and writing the settings of a Transformers config."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from hf_rope_ext.config.explicit import record_update
from hf_rope_ext.config.families import Family, find_family, get_family
from hf_rope_ext.config.history import get_history, update_history
from hf_rope_ext.config.layers import FULL, SLIDING, check_layers, check_rotates, get_text_config
from hf_rope_ext.settings.merge import flatten_settings, get_original_max_length, merge_settings, normalize_settings
from hf_rope_ext.settings.names import DUAL_CHUNK_CONFIG_KEY, NATIVE_LENGTH_KEY, TUNED_WITH, YARN_1M
from hf_rope_ext.settings.parse import parse_settings
from hf_rope_ext.settings.records import Architecture
from hf_rope_ext.settings.registry import ROPE_TYPES, get_method, is_plugin_rope
from hf_rope_ext.settings.resolved import Settings

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def get_stored_parameters(config: PreTrainedConfig) -> Any:
    """Return the raw `rope_parameters` field, including any entry for sliding layers."""
    return vars(get_text_config(config)).get("rope_parameters")


def get_rope_parameters(config: PreTrainedConfig) -> Any:
    """Return the `rope_parameters` of the layers that the plugin changes: the config's dict, not a copy."""
    return select_full_attention_parameters(find_family(config), get_stored_parameters(config))


def select_full_attention_parameters(family: Family | None, stored: Any) -> Any:
    if not (family and family.sliding_rope and isinstance(stored, Mapping) and SLIDING in stored):
        return stored
    # A plugin type under any other key is kept, so that `resolve_config` rejects it.
    return stored if is_plugin_rope({**stored, FULL: None}) else stored.get(FULL)


def set_parameters(config: PreTrainedConfig, parameters: dict[str, Any]) -> None:
    if get_family(config).sliding_rope:
        parameters = {FULL: parameters, SLIDING: (get_stored_parameters(config) or {}).get(SLIDING)}
    vars(get_text_config(config))["rope_parameters"] = parameters


def drop_tuned_with(parameters: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in parameters.items() if key != TUNED_WITH}


def get_architecture(config: PreTrainedConfig) -> Architecture:
    text = get_text_config(config)
    family, history, stored = get_family(config), get_history(text), get_rope_parameters(config)
    overstated, theta = family.overstated_length, stored.get("rope_theta") if isinstance(stored, Mapping) else None
    return Architecture(
        head_dim=get_head_dim(text),
        max_positions=history.original_max_length or text.max_position_embeddings,
        builtin_layout=family.layout,
        config_native_length=getattr(text, NATIVE_LENGTH_KEY, None),
        requested_length=history.requested_length,
        chunk_config=getattr(text, DUAL_CHUNK_CONFIG_KEY, None),
        scales_queries=family.scales_queries,
        model_card_lengths={overstated.max_positions: overstated.trained_length}
        if overstated and theta == overstated.rope_theta
        else {},
    )


def resolve_config(
    config: PreTrainedConfig, override: Any = None, length: int | None = None, from_file: bool = False
) -> tuple[dict[str, Any], Settings | None, int]:
    """Return `rope_parameters`, the settings (None for an upstream type) and the maximum length after `override`.

    Does not modify `config`. `length` is a `max_position_embeddings` that was passed with the override.
    `from_file` means that the settings are in config.json, where the maximum may have been edited with them.
    """
    family, model = get_family(config), get_architecture(config)
    current_max_length = get_text_config(config).max_position_embeddings
    model = replace(model, requested_length=length or model.requested_length)
    stored = get_rope_parameters(config) or {}
    if family.sliding_rope:
        override = _drop_sliding_entry(config, stored, override)
    if is_plugin_rope(stored) or is_plugin_rope(override):
        check_rotates(config, stored)
    current = normalize_settings(stored, model)
    if not is_plugin_rope(stored) and not family.partial_rotary:
        current.pop("partial_rotary_factor", None)  # these families ignore it, so training never used it
    if family.scales_queries:
        current.pop("max_position_embeddings", None)  # a copy in Ministral 3's default settings, which nothing reads
    if (from_file or model.chunk_config) and not get_original_max_length(current):
        model = replace(model, is_max_ambiguous=True)
    if length is not None and override is None:
        override = {}
    if override is not None:
        method = get_method(current.get("rope_type"))
        for key in method.max_length_keys if method and TUNED_WITH not in current else ():
            if current.get(key) in (current_max_length, model.max_positions):
                del current[key]
        if length and current.get("factor") == get_history(get_text_config(config)).derived_factor:
            current.pop("factor", None)
        model = replace(model, max_positions=get_original_max_length(current) or model.max_positions)

    if override is None and current.get("rope_type") in ROPE_TYPES:
        raw = current
    else:
        raw = merge_settings(current, current if override is None else override, model)
    if not is_plugin_rope(raw):
        return (
            raw,
            None,
            model.requested_length or (model.max_positions if is_plugin_rope(stored) else current_max_length),
        )

    settings = parse_settings(raw, model)
    check_layers(config, settings)
    resolved = settings.to_dict() | {key: raw[key] for key in (TUNED_WITH,) if key in raw}
    unchanged = override is None and resolved == current
    return resolved, settings, current_max_length if unchanged else settings.max_positions


def _drop_sliding_entry(config: PreTrainedConfig, stored: Mapping[str, Any], override: Any) -> Any:
    """Drop an override's unchanged copy of the sliding layers' settings. Raise ValueError if it changes them."""
    sliding_parameters = (get_stored_parameters(config) or {}).get(SLIDING)
    is_nested = isinstance(override, Mapping) and SLIDING in override
    if SLIDING in stored or (is_nested and override[SLIDING] not in (None, sliding_parameters)):
        raise ValueError(
            f"The sliding layers of {get_family(config).name} keep their own RoPE. Leave {SLIDING!r} as it is, and put "
            f"the new settings under {FULL!r}, or pass them alone as rope_scaling."
        )
    return {**override, SLIDING: None} if is_nested else override


def update_config(
    config: PreTrainedConfig, override: Any = None, length: int | None = None, from_file: bool = False
) -> Settings | None:
    """Merge `override` into `config`, or complete its current settings. An error leaves `config` unchanged."""
    resolved, settings, max_length = resolve_config(config, override, length, from_file)
    record_update(config, get_rope_parameters(config), resolved, override, length)
    text, length = get_text_config(config), max_length
    record_original_max_length(text, resolved)
    if settings:
        update_history(text, requested_length=None, derived_factor=_get_derived_factor(text, override, settings))
    set_parameters(config, resolved)
    vars(text)["max_position_embeddings"] = length
    if text is not config:  # Transformers 4 kept copies at the top level, which would now be stale
        vars(config).pop("rope_parameters", None)
        vars(config).update({key: length for key in vars(config).keys() & {"max_position_embeddings"}})
    if settings is None:
        text.standardize_rope_params()
    return settings


def _get_derived_factor(text: PreTrainedConfig, override: Any, settings: Settings) -> float | None:
    """Return the YaRN factor of `settings`, or None if this or an earlier override set it explicitly."""
    stored = flatten_settings(get_rope_parameters(text) or {})
    previous_factor = stored.get("factor") if is_plugin_rope(stored) else None
    flat_override = flatten_settings(
        _drop_sliding_entry(text, stored, override or {}) if get_family(text).sliding_rope else override or {}
    )
    is_explicit = flat_override.get("factor") or previous_factor not in (None, get_history(text).derived_factor)
    return settings.schedule.options["factor"] if settings.schedule.name == YARN_1M and not is_explicit else None


def record_original_max_length(text: PreTrainedConfig, new_parameters: Any) -> None:
    """Record the maximum before it changes, unless both the current settings and `new_parameters` store it."""
    stored_length, new_stored_length = (
        get_original_max_length(parameters)
        if isinstance(parameters, Mapping) and "format_version" in parameters
        else None
        for parameters in (
            get_rope_parameters(text),
            select_full_attention_parameters(find_family(text), new_parameters),
        )
    )
    if not (stored_length and new_stored_length):
        update_history(
            text,
            original_max_length=stored_length or get_history(text).original_max_length or text.max_position_embeddings,
        )


def get_settings(config: PreTrainedConfig) -> Settings | None:
    """Return the config's settings, or None for an upstream type."""
    return resolve_config(config)[1] if is_plugin_rope(get_rope_parameters(config)) else None


def get_head_dim(text: PreTrainedConfig) -> int:
    return int(getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads)
