"""Merging of an override into a checkpoint's `rope_parameters`."""

from collections.abc import Mapping
from typing import Any

from hf_rope_ext.settings.formats import upgrade_settings
from hf_rope_ext.settings.names import (
    CHECKPOINT_SCALING_KEY,
    LENGTH_1M,
    LENGTH_DEPENDENT_TYPES,
    MODEL_KEYS,
    NATIVE_LENGTH_KEY,
    SCHEDULE_KEYS,
    TUNED_WITH,
    YARN_1M,
)
from hf_rope_ext.settings.records import Architecture
from hf_rope_ext.settings.registry import ROPE_TYPES, canonicalize_type, get_base_type, get_method, is_plugin_rope
from hf_rope_ext.settings.schedules import EXTENSIBLE_TYPES
from hf_rope_ext.settings.tuning import check_tuned_with
from hf_rope_ext.settings.values import create_setting_error


def flatten_settings(value: Any) -> dict[str, Any]:
    """Return a copy of a `rope_scaling` value with its `full_attention` entry moved to the top level."""
    if not isinstance(value, Mapping):
        raise ValueError(f'rope_scaling is {value!r}, but it must be a dict, such as {{"rope_type": "jordan"}}.')
    layers = {key: item for key, item in value.items() if str(key).endswith("_attention")}
    flat = {key: item for key, item in value.items() if key not in layers}
    for layer_type, item in layers.items():
        if layer_type == "full_attention":
            flat |= flatten_settings(item)
        elif item:
            raise create_setting_error(
                layer_type, item, "only full_attention accepts per-layer-type settings. Remove this entry."
            )
    return flat


def normalize_settings(value: Any, model: Architecture) -> dict[str, Any]:
    """Return flat settings in the current format, with the canonical type name under `rope_type`."""
    raw = upgrade_settings(flatten_settings(value))
    for key in "rope_type", "type", "base_rope_type":
        if key in raw:
            raw[key] = canonicalize_type(raw[key])
    legacy_type = raw.pop("type", None)
    rope_type = raw.get("rope_type")
    if legacy_type is None or legacy_type == rope_type:
        return raw
    if rope_type is None:
        return raw | {"rope_type": legacy_type}
    if "format_version" in raw:  # the plugin never saves `type`, so it is a later edit
        return merge_settings(raw, {"rope_type": legacy_type}, model)
    if is_plugin_rope(legacy_type) and is_plugin_rope(rope_type):
        raise create_setting_error("type", legacy_type, f"that contradicts rope_type={rope_type!r}. Keep one of them.")
    # The plugin type was added to a checkpoint's dict, whose upstream type becomes the base.
    plugin_type, upstream_type = (legacy_type, rope_type) if is_plugin_rope(legacy_type) else (rope_type, legacy_type)
    if plugin_type == YARN_1M and upstream_type in EXTENSIBLE_TYPES:
        raise create_overwritten_scaling_error(upstream_type)
    return ({} if plugin_type == YARN_1M else {"base_rope_type": upstream_type}) | raw | {"rope_type": plugin_type}


def merge_settings(current: Any, override: Any, model: Architecture) -> dict[str, Any]:
    """Return `override` plus the applicable keys of `current` that it leaves unset. Does not validate the result."""
    current, override = normalize_settings(current or {}, model), normalize_settings(override, model)
    override.pop(TUNED_WITH, None)  # it describes the weights, which an override does not replace
    tuning_record = {key: current[key] for key in (TUNED_WITH,) if key in current}
    rope_type = override.setdefault("rope_type", current.get("rope_type", "default"))
    if rope_type not in ROPE_TYPES:
        return _merge_upstream_override(current, override) if not is_plugin_rope(rope_type) else override
    if "format_version" in override:  # saved settings are already complete
        return override | tuning_record

    current_base, method = get_base_type(current), get_method(rope_type)
    if NATIVE_LENGTH_KEY not in override:
        _check_not_shortened(current, override.get("factor"))
    if (
        method
        and (key := method.get_native_length_key(current_base))
        and "base_rope_type" not in override
        and NATIVE_LENGTH_KEY in override
    ):
        override[key] = override.pop(NATIVE_LENGTH_KEY)  # it refers to the method, not to the inherited base type
    if rope_type != YARN_1M and "base_rope_type" not in override and current_base in LENGTH_DEPENDENT_TYPES:
        raise create_setting_error(
            "rope_type",
            rope_type,
            f"this checkpoint has {current_base!r} scaling, whose frequencies change mid-sequence and would leave "
            'stale keys in the cache. To drop that scaling, add "base_rope_type": "default".',
        )
    base = YARN_1M if rope_type == YARN_1M else override.setdefault("base_rope_type", current_base)
    inherited_keys = (*MODEL_KEYS, *(method.get_inherited_keys(current, override, base) if method else ()))
    inherited = _get_inherited_schedule(current, override, current_base, base, model)
    return (
        {key: value for key, value in current.items() if key in inherited_keys} | inherited | override | tuning_record
    )


def get_original_max_length(parameters: Mapping[str, Any]) -> int | None:
    """Return `max_position_embeddings` from before a plugin type raised it, if the settings record it."""
    base, method = get_base_type(parameters), get_method(parameters.get("rope_type"))
    if base == YARN_1M:
        return parameters.get(NATIVE_LENGTH_KEY)
    return parameters.get(key) if method and (key := method.get_native_length_key(base)) else None


def _check_not_shortened(current: Mapping[str, Any], factor: Any) -> None:
    """Reject a factor below a YaRN checkpoint's: it multiplies the pre-YaRN length, so it shortens the context."""
    current_factor = current.get("factor" if get_base_type(current) == "yarn" else "min_factor")
    if (
        isinstance(factor, int | float)
        and isinstance(current_factor, int | float)
        and 1 <= factor < current_factor
        and NATIVE_LENGTH_KEY in current
    ):
        raise create_setting_error(
            "factor",
            factor,
            f"this checkpoint has YaRN × {current_factor:g} already, from {current[NATIVE_LENGTH_KEY]:,} tokens, "
            f"so that would shorten its context. For {factor:g} times its length, use "
            f"factor={factor * current_factor:g}. To shorten it, set "
            f"{NATIVE_LENGTH_KEY}={current[NATIVE_LENGTH_KEY]} too.",
        )


def _get_inherited_schedule(
    current: Mapping[str, Any], override: Mapping[str, Any], current_base: Any, base: Any, model: Architecture
) -> dict[str, Any]:
    """Return the keys that the schedule `base` inherits from the schedule `current_base`."""
    inherited = {key: current[key] for key in SCHEDULE_KEYS.get(str(current_base), ()) if key in current}
    if (base, current_base) == (YARN_1M, YARN_1M):
        has_default_factor = (
            inherited.get("per_request")
            and inherited.get("factor", 0) * inherited.get(NATIVE_LENGTH_KEY, 0) == LENGTH_1M
        )
        if "factor" in override:
            inherited["per_request"] = override["factor"] is None
            if override["factor"] != inherited.get("min_factor") and "min_factor" in inherited:
                inherited.pop("attention_factor", None)  # it applies only to the checkpoint's factor
        elif has_default_factor and (NATIVE_LENGTH_KEY in override or model.requested_length):
            del inherited["factor"]  # it was derived from the lengths, not set explicitly
        return inherited
    if base == current_base:
        return inherited
    if (base, current_base) in (("yarn", YARN_1M), (YARN_1M, "yarn")):
        shared = {
            key: inherited[key]
            for key in inherited.keys() & set(SCHEDULE_KEYS["yarn"]) - {"factor", "attention_factor"}
        }
        if base == YARN_1M and (override.get("factor") is None or override.get("per_request")):
            shared["min_factor"] = inherited.get("factor", 1)  # the weights may not support a smaller factor
        if override.get("factor") in (None, inherited.get("factor")) and "attention_factor" in inherited:
            shared["attention_factor"] = inherited["attention_factor"]
        return shared
    if base == YARN_1M and current_base in EXTENSIBLE_TYPES:
        if not covers_plain_length(override.get(NATIVE_LENGTH_KEY), inherited, model):
            return {CHECKPOINT_SCALING_KEY: {"rope_type": current_base} | inherited}
        if model.is_max_ambiguous and NATIVE_LENGTH_KEY not in inherited:
            raise create_setting_error(
                NATIVE_LENGTH_KEY,
                override[NATIVE_LENGTH_KEY],
                f"with max_position_embeddings={model.max_positions}, that would drop the checkpoint's "
                f"{current_base!r} scaling. To keep it, restore the original max_position_embeddings in config.json. "
                "To drop it, remove it from that file.",
            )
    if (
        base == YARN_1M
        and current_base not in (*EXTENSIBLE_TYPES, "default", "dynamic")
        and NATIVE_LENGTH_KEY not in override
    ):
        raise create_setting_error(
            "rope_type",
            YARN_1M,
            f"YaRN would discard the {current_base!r} scaling that this checkpoint was trained with. To do that "
            f"anyway, set {NATIVE_LENGTH_KEY} to the length that the unscaled frequencies cover.",
        )
    return {}


def covers_plain_length(native_length: Any, scaling: Mapping[str, Any], model: Architecture) -> bool:
    """Whether `native_length` is at most the length before `scaling`, which selects the unscaled frequencies."""
    return isinstance(native_length, int) and native_length <= scaling.get(
        NATIVE_LENGTH_KEY, model.max_positions / scaling.get("factor", 1)
    )


def create_overwritten_scaling_error(current_base: str) -> ValueError:
    return create_setting_error(
        "rope_type",
        YARN_1M,
        f"it overwrote the checkpoint's {current_base!r} settings, whose scaling would be lost. Restore them, "
        "and pass rope_scaling= to from_pretrained or assign config.rope_scaling.",
    )


def _merge_upstream_override(current: Mapping[str, Any], override: dict[str, Any]) -> dict[str, Any]:
    for key, value in override.items():
        if canonicalize_type(value) in ROPE_TYPES:
            raise create_setting_error(
                key, value, f'name the type under "rope_type", as in {{"rope_type": "{canonicalize_type(value)}"}}.'
            )
    if TUNED_WITH in current:
        check_tuned_with(current[TUNED_WITH], override)
    return {key: current[key] for key in MODEL_KEYS if key in current} | override
