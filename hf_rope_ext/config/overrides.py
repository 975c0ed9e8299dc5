"""Extraction of overrides from a config's keyword arguments or file."""

from collections.abc import Mapping
from typing import Any

from hf_rope_ext.settings.merge import flatten_settings
from hf_rope_ext.settings.registry import canonicalize_type, is_plugin_rope

ROPE_KEYS = ("rope_parameters", "rope_scaling")
MAX_LENGTH_KEY = "max_position_embeddings"
# Carries overrides, oldest first, through a config's constructor.
PENDING = "_pending_rope_overrides"
# Marks the fields as read from config.json, and carries a vision-language config's top-level overrides.
FILE_OVERRIDES_KEY = "_file_rope_overrides"


def pop_overrides(source: dict[str, Any], has_plugin_settings: bool) -> list[Any]:
    """Pop the overrides from `source` if one is a plugin type, or `has_plugin_settings` is set."""
    if not has_plugin_settings and not any(is_plugin_rope(source.get(key)) for key in ROPE_KEYS):
        return []
    values = [value for key in ROPE_KEYS if (value := source.pop(key, None)) is not None]
    return [override for value in values if (override := strip_import_guard(value)) is not None]


def build_import_guard(rope_type: Any) -> dict[str, Any]:
    """Saved as `rope_scaling`. Without it, Transformers 4 would ignore `rope_parameters` and run with θ = 10,000."""
    return {"rope_type": rope_type, "needs": f"hf-rope-ext, for {rope_type}"}


def strip_import_guard(value: Any) -> Any:
    """Return None for an unmodified import guard. An edited one is an override."""
    if not isinstance(value, Mapping) or not str(value.get("needs")).startswith("hf-rope-ext"):
        return value
    return (
        None
        if value == build_import_guard(value.get("rope_type"))
        else {k: v for k, v in value.items() if k != "needs"}
    )


def pop_top_level_overrides(source: dict[str, Any], text: Any, has_plugin_settings: bool) -> list[Any]:
    """Like `pop_overrides`, but drops the top-level copy of a VLM's upstream settings that Transformers 4 saved."""
    text_parameters = (text if isinstance(text, Mapping) else getattr(text, "__dict__", {})).get(
        "rope_parameters"
    ) or {}
    upstream_types = (
        () if text is None else ("default", text_parameters.get("base_rope_type"), text_parameters.get("rope_type"))
    )
    return [
        override
        for override in pop_overrides(source, has_plugin_settings)
        if is_plugin_rope(override)
        or canonicalize_type(flatten_settings(override).get("rope_type", flatten_settings(override).get("type", "")))
        not in upstream_types
    ]


def mark_file_settings(config_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `config_dict` with FILE_OVERRIDES_KEY in the section that a text-only model reads."""
    marked = dict(config_dict)
    if not (text := marked.get("text_config")):
        return {FILE_OVERRIDES_KEY: []} | marked
    if isinstance(text, Mapping) and FILE_OVERRIDES_KEY not in text:
        marked["text_config"] = {**text, FILE_OVERRIDES_KEY: pop_top_level_overrides(marked, text, True)}
    return marked


def has_plugin_rope(config_dict: Any) -> bool:
    return isinstance(config_dict, Mapping) and (
        PENDING in config_dict
        or bool(config_dict.get(FILE_OVERRIDES_KEY))
        or any(is_plugin_rope(config_dict.get(key)) for key in ROPE_KEYS)
        or has_plugin_rope(config_dict.get("text_config"))
    )


def get_default_rope(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return placeholder settings for a validator that accepts only upstream types."""
    return {"rope_type": "default"} | {key: parameters[key] for key in ("rope_theta", "partial_rotary_factor")}
