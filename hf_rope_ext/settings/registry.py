"""The plugin's rope types and their accepted spellings. `hf_rope_ext.methods` registers the methods."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

from hf_rope_ext.settings.method import MethodSettings
from hf_rope_ext.settings.names import SCHEDULE_KEYS, SECTIONED, TUNED_WITH, YARN_1M

METHODS: list[type[MethodSettings]] = []
ROPE_TYPES = [SECTIONED, YARN_1M]


def _normalize_name(name: str) -> str:
    return name.strip().lower().replace("_", "-")


_CANONICAL_NAMES = {_normalize_name(name): name for name in (*ROPE_TYPES, *SCHEDULE_KEYS)} | {"mrope": "default"}


def register_method(method: type[MethodSettings]) -> None:
    METHODS.append(method)
    ROPE_TYPES.extend(method.rope_types)
    _CANONICAL_NAMES.update({_normalize_name(name): name for name in method.rope_types})


def get_method(rope_type: Any) -> type[MethodSettings] | None:
    """Return None for a type that only rotates."""
    return next((method for method in METHODS if rope_type in method.rope_types), None)


def get_base_type(parameters: Mapping[str, Any]) -> Any:
    """Return the name of the frequency schedule in plugin or upstream `rope_parameters`."""
    rope_type = parameters.get("rope_type", "default")
    has_base = rope_type in ROPE_TYPES and rope_type != YARN_1M
    return parameters.get("base_rope_type", "default") if has_base else rope_type


def canonicalize_type(name: Any) -> Any:
    return _CANONICAL_NAMES.get(_normalize_name(name), name) if isinstance(name, str) else name


def suggest_name(word: Any, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """Return a "Did you mean" sentence with a leading space, or an empty string."""
    normalized = {_normalize_name(choice): choice for choice in choices}
    matches = difflib.get_close_matches(_normalize_name(str(word)), normalized, n=1, cutoff=cutoff)
    return f" Did you mean {normalized[matches[0]]!r}?" if matches else ""


def is_plugin_rope(parameters: Any) -> bool:
    """Whether the plugin handles this `rope_scaling` value. Any other is left to Transformers."""
    if isinstance(parameters, str):
        return _resembles_plugin_type(parameters) or any(f'"{name}"' in parameters for name in ROPE_TYPES)
    if not isinstance(parameters, Mapping):
        return False
    return TUNED_WITH in parameters or any(
        is_plugin_rope(value) if isinstance(value, Mapping) else _names_plugin_type(key, value)
        for key, value in parameters.items()
    )


def _resembles_plugin_type(name: Any) -> bool:
    """A misspelling matches too, so that it gets a suggestion instead of Transformers' KeyError."""
    if not isinstance(name, str):
        return False
    if canonicalize_type(name) in _CANONICAL_NAMES.values():
        return canonicalize_type(name) in ROPE_TYPES
    return bool(suggest_name(name, ROPE_TYPES, cutoff=0.8))


def _names_plugin_type(key: Any, value: Any) -> bool:
    # A plugin type under a misspelt key would otherwise load the upstream model.
    return _resembles_plugin_type(value) if key in ("rope_type", "type") else canonicalize_type(value) in ROPE_TYPES
