"""Overrides passed as keyword arguments to a config's constructor or to `from_pretrained`."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from hf_rope_ext.config.ambiguous_length import check_native_length, update_config_provisionally
from hf_rope_ext.config.explicit import record_explicit_overrides
from hf_rope_ext.config.families import BY_MODEL_TYPE, find_family, get_family
from hf_rope_ext.config.fields import get_rope_parameters, set_parameters
from hf_rope_ext.config.history import get_history, update_history
from hf_rope_ext.config.layers import SLIDING, WINDOW_KEYS, get_layer_fields, get_text_config
from hf_rope_ext.config.overrides import (
    FILE_OVERRIDES_KEY,
    MAX_LENGTH_KEY,
    PENDING,
    ROPE_KEYS,
    get_default_rope,
    has_plugin_rope,
    mark_file_settings,
    pop_overrides,
    pop_top_level_overrides,
    strip_import_guard,
)
from hf_rope_ext.settings.merge import flatten_settings
from hf_rope_ext.settings.names import MODEL_KEYS
from hf_rope_ext.settings.registry import is_plugin_rope
from hf_rope_ext.utils.patching import Call

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# Carries a `max_position_embeddings` that was passed with the overrides.
_PENDING_LENGTH = "_pending_max_positions"
# Holds the plugin's settings during constructor validation, in a family with `upstream_types_only`.
_STASHED_PARAMETERS = "_stashed_rope_parameters"
# Marks a `text_config` whose parent config has overrides to merge, and checks the native length afterwards.
_HAS_PARENT_OVERRIDES_KEY = "_has_parent_rope_overrides"


def construct_config(call: Call, config: PreTrainedConfig, /) -> None:
    kwargs = call.kwargs
    from_file, top_level_overrides = FILE_OVERRIDES_KEY in kwargs, kwargs.pop(FILE_OVERRIDES_KEY, [])
    has_parent_overrides = kwargs.pop(_HAS_PARENT_OVERRIDES_KEY, False)
    if not config.model_type and PENDING not in kwargs:  # a bare PreTrainedConfig, as in Trainer and AutoTokenizer
        rope_scaling = strip_import_guard(kwargs.get("rope_scaling"))
        if rope_scaling is None or (from_file and is_plugin_rope(rope_scaling)):
            kwargs.pop("rope_scaling", None)
        return call()
    parameters = vars(config).get("rope_parameters")
    if is_plugin_rope(parameters):
        _copy_rope_parameters(config, parameters)
    text = vars(config).get("text_config")
    has_plugin_settings = is_plugin_rope(parameters) or has_plugin_rope(
        text if text is None or isinstance(text, Mapping) else vars(text)
    )
    field_overrides = pop_top_level_overrides(kwargs, text, has_plugin_settings) + top_level_overrides
    overrides = field_overrides + kwargs.pop(PENDING, [])
    max_length, can_stash = kwargs.pop(_PENDING_LENGTH, None), kwargs.pop(_STASHED_PARAMETERS, False)
    if (is_plugin_rope(parameters) or overrides) and config.model_type not in BY_MODEL_TYPE:
        get_family(config)  # raises a clear error before the upstream constructor fails on these settings
    call()
    is_file_edited = from_file and bool(field_overrides)
    if is_plugin_rope(parameters):
        format_version = get_rope_parameters(config).get("format_version")
        is_file_edited |= from_file and format_version is None
        update_config_provisionally(config, None, None, from_file)
        update_history(config, saved_format_version=format_version)
    if is_file_edited:
        update_history(get_text_config(config), is_file_edited=True)
    for override in overrides:
        update_config_provisionally(config, override, max_length, get_history(get_text_config(config)).is_file_edited)
    if (is_plugin_rope(parameters) or overrides) and not has_parent_overrides:
        check_native_length(config)
    if (
        (is_plugin_rope(parameters) or overrides)
        and get_family(config).upstream_types_only
        and is_plugin_rope(plugin_parameters := get_rope_parameters(config))
    ):
        if not can_stash:
            raise ValueError(
                f"The constructor of {type(config).__name__} takes stock rope types only. Build the config without "
                "these settings and then assign config.rope_parameters, or use from_pretrained."
            )
        vars(config).update(
            {_STASHED_PARAMETERS: plugin_parameters, "rope_parameters": get_default_rope(plugin_parameters)}
        )


def _copy_rope_parameters(config: PreTrainedConfig, parameters: Any) -> None:
    """Copy `rope_parameters`, since Transformers writes its defaults into the caller's dicts."""
    if not get_family(config).sliding_rope:
        vars(config)["rope_parameters"] = flatten_settings(parameters)
    elif isinstance(parameters, Mapping) and SLIDING in parameters:
        vars(config)["rope_parameters"] = copy.deepcopy(dict(parameters))
    else:
        set_parameters(config, flatten_settings(parameters))


def load_from_dict(call: Call, config_class: type[PreTrainedConfig], /, config_dict: dict[str, Any]) -> Any:
    keywords = dict(call.kwargs)
    result = _load_with_overrides(call, config_class, config_dict)
    if config_class.model_type and find_family(config := _unpack_config(result)):  # a bare config has no sub-configs
        if is_plugin_rope(plugin_parameters := get_rope_parameters(config)):
            for level in keywords, keywords.get("text_config"):
                _check_misplaced_keys(level if isinstance(level, Mapping) else {}, plugin_parameters)
        upstream_overrides = [
            call.kwargs[key] for key in ROPE_KEYS if call.kwargs.get(key)
        ]  # plugin overrides are already popped
        fields = {key: keywords[key] for key in (MAX_LENGTH_KEY, *get_layer_fields(config)) if key in keywords}
        if upstream_overrides or fields:
            record_explicit_overrides(config, upstream_overrides, fields)
    return result


def _check_misplaced_keys(keywords: Mapping[str, Any], plugin_parameters: Mapping[str, Any]) -> None:
    for key in MODEL_KEYS:
        if keywords.get(key) not in (None, plugin_parameters.get(key)):
            raise ValueError(f"{key}={keywords[key]!r} would be ignored. Move it into rope_scaling, next to rope_type.")


def _load_with_overrides(call: Call, config_class: type[PreTrainedConfig], config_dict: dict[str, Any]) -> Any:
    # Apply overrides before other keywords, so that `max_position_embeddings=` does not become the native length.
    has_plugin_settings, kwargs = has_plugin_rope(config_dict), call.kwargs
    overrides, text_max_length = [], None
    if isinstance(kwargs.get("text_config"), dict):
        kwargs["text_config"] = dict(kwargs["text_config"])
        overrides = pop_overrides(kwargs["text_config"], has_plugin_settings)
        if config_class.model_type in BY_MODEL_TYPE and "text_config" in config_class.sub_configs:
            text_max_length = kwargs["text_config"].pop(MAX_LENGTH_KEY, None)
    overrides += pop_overrides(kwargs, has_plugin_settings or bool(overrides))
    if not (has_plugin_settings or overrides):
        result = call()
        if text_max_length is not None:  # assigned, since the constructor would treat it as the checkpoint's value
            setattr(get_text_config(_unpack_config(result)), MAX_LENGTH_KEY, text_max_length)
        return result
    if has_plugin_settings and "transformers_version" in config_dict:  # a config.json that the caller parsed
        config_dict = mark_file_settings(config_dict)
    if (max_length := kwargs.pop(MAX_LENGTH_KEY, text_max_length)) is not None:
        config_dict, overrides = {**config_dict, _PENDING_LENGTH: max_length}, overrides or [{}]
    if overrides:
        config_dict = {**config_dict, PENDING: [*config_dict.get(PENDING, []), *overrides]}
        if isinstance(text := config_dict.get("text_config"), Mapping) and FILE_OVERRIDES_KEY in text:
            config_dict["text_config"] = {**text, _HAS_PARENT_OVERRIDES_KEY: True}
    if "text_config" not in config_dict:  # type validation depends on these, so they are applied first
        config_dict = config_dict | {key: kwargs.pop(key) for key in WINDOW_KEYS if key in kwargs}
    if not ((family := find_family(config_class)) and family.upstream_types_only):
        return call(config_dict=config_dict)
    result = call(config_dict={**config_dict, _STASHED_PARAMETERS: True})
    fields = vars(_unpack_config(result))
    fields["rope_parameters"] = fields.pop(_STASHED_PARAMETERS, fields["rope_parameters"])
    return result


def _unpack_config(result: Any) -> PreTrainedConfig:
    """`from_dict` returns a tuple with `return_unused_kwargs=True`."""
    return result[0] if isinstance(result, tuple) else result
