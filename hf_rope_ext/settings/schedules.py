"""Parsing the keys that set the base frequencies."""

from collections.abc import Mapping
from typing import Any

from hf_rope_ext.settings.names import CHECKPOINT_SCALING_KEY, LENGTH_1M, NATIVE_LENGTH_KEY, SCHEDULE_KEYS, YARN_1M
from hf_rope_ext.settings.native import require_native_length
from hf_rope_ext.settings.records import Architecture, Schedule
from hf_rope_ext.settings.values import MAX_POSITION, create_setting_error, parse_bool, parse_int, parse_number

# The upstream types whose frequencies yarn-1M can scale further.
EXTENSIBLE_TYPES = ("linear", "llama3")
# These scale q and k. Values far above this limit overflow fp16 logits.
_ATTENTION_FACTOR_LIMITS = dict.fromkeys(("attention_factor", "mscale", "mscale_all_dim"), 16)


def parse_schedule(raw: Mapping[str, Any], name: str, model: Architecture) -> Schedule:
    values = {key: raw[key] for key in SCHEDULE_KEYS[name] if raw.get(key) is not None}
    per_request = parse_bool("per_request", values.pop("per_request", name == YARN_1M and "factor" not in values))
    min_factor = parse_number("min_factor", values.pop("min_factor", 1), at_least=1)
    checkpoint_scaling = (
        _parse_checkpoint_scaling(values.pop(CHECKPOINT_SCALING_KEY), values, model)
        if CHECKPOINT_SCALING_KEY in values
        else None
    )
    if NATIVE_LENGTH_KEY in SCHEDULE_KEYS[name]:
        if NATIVE_LENGTH_KEY not in values:
            values[NATIVE_LENGTH_KEY] = require_native_length(model, checkpoint_scaling, NATIVE_LENGTH_KEY)
        values[NATIVE_LENGTH_KEY] = parse_int(NATIVE_LENGTH_KEY, values[NATIVE_LENGTH_KEY], at_least=1)
    if name == YARN_1M and "factor" not in values:
        if values[NATIVE_LENGTH_KEY] >= LENGTH_1M and not model.requested_length:
            raise create_setting_error(
                NATIVE_LENGTH_KEY,
                values[NATIVE_LENGTH_KEY],
                f"that is already {LENGTH_1M:,} or more. If the maximum length was edited, set {NATIVE_LENGTH_KEY} "
                "to the length that the model was trained at; otherwise give a factor.",
            )
        values["factor"] = max(min_factor, (model.requested_length or LENGTH_1M) / values[NATIVE_LENGTH_KEY])
    required = SCHEDULE_KEYS[name] if name == "llama3" else SCHEDULE_KEYS[name][:1]
    if missing := [key for key in required if key not in values]:
        raise create_setting_error("base_rope_type", name, f"that type also needs {', '.join(missing)}.")

    options: dict[str, Any] = {}
    for key in (key for key in SCHEDULE_KEYS[name] if key in values):
        if key == NATIVE_LENGTH_KEY:
            options[key] = values[key]
        elif key == "truncate":
            options[key] = parse_bool(key, values[key])
        elif key == "factor":
            options[key] = parse_number(
                key, values[key], at_least=1, at_most=MAX_POSITION // values.get(NATIVE_LENGTH_KEY, 1)
            )
        else:
            options[key] = parse_number(key, values[key], above=0, at_most=_ATTENTION_FACTOR_LIMITS.get(key))
    _check_option_combinations(options, per_request and min_factor == 1)
    return Schedule(
        name, options, per_request, min(min_factor, options["factor"]) if per_request else 1.0, checkpoint_scaling
    )


def _parse_checkpoint_scaling(value: Any, values: Mapping[str, Any], model: Architecture) -> Schedule:
    name = value.get("rope_type") if isinstance(value, Mapping) else None
    if name not in EXTENSIBLE_TYPES or not set(value) <= {"rope_type", *SCHEDULE_KEYS[name]}:
        raise create_setting_error(
            CHECKPOINT_SCALING_KEY,
            value,
            f"give the settings of one of {EXTENSIBLE_TYPES}, or remove the key to inherit the checkpoint's.",
        )
    if values.get("truncate"):
        raise create_setting_error(
            "truncate", True, f"the YaRN ramp on {name} frequencies has no integer bounds to round to. Remove it."
        )
    return parse_schedule(value, name, model)


def _check_option_combinations(options: Mapping[str, Any], per_request: bool) -> None:
    if (beta_fast := options.get("beta_fast", 32)) < (beta_slow := options.get("beta_slow", 1)):
        raise create_setting_error("beta_fast", beta_fast, f"make it at least beta_slow, which is {beta_slow}.")
    if (high_factor := options.get("high_freq_factor", 1)) <= (low_factor := options.get("low_freq_factor", 0)):
        raise create_setting_error(
            "high_freq_factor", high_factor, f"make it larger than low_freq_factor, which is {low_factor}."
        )
    mscale_keys = [key for key in ("mscale", "mscale_all_dim") if key in options]
    if len(mscale_keys) == 1 or (mscale_keys and "attention_factor" in options):
        remedy = "YaRN ignores it unless mscale and mscale_all_dim are both set, and attention_factor is not."
        raise create_setting_error(mscale_keys[0], options[mscale_keys[0]], remedy)
    if per_request and "attention_factor" in options:
        raise create_setting_error(
            "attention_factor", options["attention_factor"], "per_request derives one per factor. Remove it."
        )
