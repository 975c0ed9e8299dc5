"""Parsing and validation of a merged `rope_parameters` dict."""

from collections.abc import Mapping
from typing import Any

from hf_rope_ext.settings.formats import check_version
from hf_rope_ext.settings.names import (
    LAYOUT_KEYS,
    NATIVE_LENGTH_KEY,
    QUERY_SCALE,
    SCHEDULE_KEYS,
    SECTIONED,
    TUNED_WITH,
    YARN_1M,
)
from hf_rope_ext.settings.records import Architecture, Layout, Schedule
from hf_rope_ext.settings.registry import METHODS, ROPE_TYPES, canonicalize_type, get_method, suggest_name
from hf_rope_ext.settings.resolved import Settings
from hf_rope_ext.settings.schedules import parse_schedule
from hf_rope_ext.settings.tuning import check_tuned_with
from hf_rope_ext.settings.values import create_setting_error, is_list, parse_bool, parse_int, parse_number


def parse_settings(raw: Mapping[str, Any], model: Architecture) -> Settings:
    check_version(raw)
    rope_type = canonicalize_type(raw.get("rope_type"))
    if rope_type not in ROPE_TYPES:
        raise create_setting_error(
            "rope_type",
            rope_type,
            f"there is no such type.{suggest_name(rope_type, ROPE_TYPES)} Use one of {tuple(ROPE_TYPES)}.",
        )
    base = YARN_1M if rope_type == YARN_1M else canonicalize_type(raw.get("base_rope_type", "default"))
    if not isinstance(base, str) or base not in SCHEDULE_KEYS:
        raise create_setting_error(
            "base_rope_type",
            base,
            f"set base_rope_type to one of {tuple(SCHEDULE_KEYS)}.{suggest_name(base, SCHEDULE_KEYS)} Types whose "
            "frequencies change mid-sequence, such as 'dynamic' and 'longrope', would leave stale keys in the cache.",
        )
    _check_keys(raw, rope_type, base, model)

    partial_factor = parse_number("partial_rotary_factor", raw.get("partial_rotary_factor", 1.0), above=0)
    method_class = get_method(rope_type)
    rotary_dim, dim_multiple = (
        int(model.head_dim * partial_factor),
        method_class.rotary_dim_multiple if method_class else 2,
    )
    if partial_factor > 1 or not rotary_dim or rotary_dim % dim_multiple:
        raise create_setting_error(
            "partial_rotary_factor",
            partial_factor,
            f"that rotates {rotary_dim} of {model.head_dim} dims, and {rope_type} needs a positive multiple of "
            f"{dim_multiple} that is at most head_dim. Choose a factor that satisfies both.",
        )
    schedule = parse_schedule(raw, base, model)
    max_length = model.max_positions
    if extended_length := schedule.extended_length:
        max_length = extended_length if base == YARN_1M else max(max_length, extended_length)
    method = (
        method_class.parse({**raw, "rope_type": rope_type}, schedule, rotary_dim // 2, max_length, model)
        if method_class
        else None
    )
    settings = Settings(
        rope_type=rope_type,
        rope_theta=parse_number("rope_theta", raw.get("rope_theta"), above=1),
        partial_rotary_factor=partial_factor,
        rotary_pair_count=rotary_dim // 2,
        layout=_parse_layout(raw, rope_type, rotary_dim // 2, model),
        schedule=schedule,
        method=method,
        query_scale=_parse_query_scale(raw, schedule) if model.scales_queries else {},
        max_positions=model.requested_length or (method.extend_max_length(max_length) if method else max_length),
    )
    if TUNED_WITH in raw:
        check_tuned_with(raw[TUNED_WITH], settings.get_tuning_metadata())
    return settings


def check_same_blocks(tuned: Settings, requested: Settings) -> None:
    if tuned.rotary_pair_count != requested.rotary_pair_count:
        raise ValueError(
            f"partial_rotary_factor={requested.partial_rotary_factor} would change the number of blocks and drop the "
            f"learned {tuned.learned_parameters}. Keep {tuned.partial_rotary_factor}."
        )


def _check_keys(raw: Mapping[str, Any], rope_type: str, base: str, model: Architecture) -> None:
    valid_keys = ["rope_type", *LAYOUT_KEYS, *SCHEDULE_KEYS[base]]
    valid_keys += [] if rope_type == YARN_1M else ["base_rope_type"]
    valid_keys += [QUERY_SCALE] if model.scales_queries else []
    if method_class := get_method(rope_type):
        valid_keys += filter(None, [*method_class.keys, method_class.get_native_length_key(base)])
    for key, value in raw.items():
        if key in (*valid_keys, "format_version", TUNED_WITH):
            continue
        accepting_types = [name for name, keys in SCHEDULE_KEYS.items() if key in keys]
        if other_method := next((method for method in METHODS if key in method.keys), None):
            remedy = f"Remove it, or use {' or '.join(other_method.rope_types)}"
            remedy += (
                f", which does not combine with {rope_type}." if method_class else f" with base_rope_type={base!r}."
            )
        elif key == "base_rope_type":
            remedy = f"Remove it: {YARN_1M} is a base type itself."
        elif key == "factor" and method_class and method_class.get_native_length_key(base):
            remedy = f"Remove it: {rope_type} needs no scaling factor."
        elif accepting_types and rope_type != YARN_1M:
            remedy = f"Remove it, or set base_rope_type, now {base!r}, to one of {accepting_types}."
        else:
            remedy = f"{suggest_name(key, valid_keys)} Its keys are {', '.join(valid_keys)}.".lstrip()
        raise create_setting_error(key, value, f"{rope_type} has no such key. {remedy}")


def _parse_query_scale(raw: Mapping[str, Any], schedule: Schedule) -> dict[str, Any]:
    if schedule.native_length is None:
        remedy = f"this model scales its queries by {NATIVE_LENGTH_KEY}, which that type lacks. Use yarn or {YARN_1M}."
        raise create_setting_error("base_rope_type", schedule.name, remedy)
    return {
        QUERY_SCALE: parse_number(QUERY_SCALE, raw.get(QUERY_SCALE), at_least=0),
        NATIVE_LENGTH_KEY: schedule.native_length,
    }


def _parse_layout(raw: Mapping[str, Any], rope_type: str, pair_count: int, model: Architecture) -> Layout | None:
    builtin, sections = model.builtin_layout, raw.get("mrope_section")
    if sections is None and builtin is None and rope_type != SECTIONED and "mrope_interleaved" not in raw:
        return None
    default = builtin.interleaved if builtin else sections is None
    interleaved = parse_bool("mrope_interleaved", raw.get("mrope_interleaved", default))
    if sections is None:
        # Upstream interleaving truncates its built-in sections to the available rotary pairs.
        sections = list((builtin or Layout((pair_count,) * 3, interleaved=True)).count_axis_pairs(pair_count))
    if not is_list(sections) or len(sections) != 3:
        raise create_setting_error(
            "mrope_section", sections, "give three counts of rotary pairs, for time, height and width."
        )
    layout = Layout(tuple(parse_int("mrope_section", item, at_least=0) for item in sections), interleaved)
    if sum(layout.sections) != pair_count:
        raise create_setting_error(
            "mrope_section", sections, f"the counts sum to {sum(layout.sections)}. Make them sum to {pair_count}."
        )
    if layout.count_axis_pairs(pair_count) != layout.sections:
        raise create_setting_error(
            "mrope_section",
            sections,
            f"interleaving {pair_count} rotary pairs would give {list(layout.count_axis_pairs(pair_count))}, "
            "since height and width each get at most every third. Use that, or set mrope_interleaved to false.",
        )
    return layout
