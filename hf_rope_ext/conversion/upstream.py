"""Translates plugin settings to upstream settings where the family's upstream code is equivalent."""

from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedConfig

from hf_rope_ext.config.families import Family, get_family
from hf_rope_ext.config.fields import get_architecture
from hf_rope_ext.config.layers import FULL, get_text_config
from hf_rope_ext.modeling.frequencies import compute_frequencies
from hf_rope_ext.settings.names import YARN_1M
from hf_rope_ext.settings.records import Layout, Schedule
from hf_rope_ext.settings.resolved import Settings

_PLUGIN_REMEDY = (
    "Run it with the plugin, in Transformers or, for the families in docs/serving.md, through its vLLM plugin"
)


def create_export_error(cause: str, alternative: str) -> ValueError:
    return ValueError(f"Cannot export {cause}. {_PLUGIN_REMEDY}; or {alternative}.")


def remove_method(settings: Settings, drop_jordan: bool) -> Settings:
    """Return rotation-only settings. Raises ValueError if the method cannot be dropped for export."""
    if settings.method and (blocker := settings.method.get_export_blocker(drop_jordan)):
        raise create_export_error(*blocker)
    return replace(settings, method=None)


def select_static_factor(settings: Settings, length: int | None) -> Settings:
    """Return `settings` with a static factor: with `per_request`, the factor for a request of `length` tokens."""
    schedule = settings.schedule
    if not schedule.per_request:
        if length is not None:
            raise ValueError(
                f"--length {length} selects a per_request factor, but per_request is not set. Omit --length."
            )
        return settings
    factor_by_limit = dict(zip(schedule.request_limits, schedule.request_factors, strict=True))
    if length is None or length > max(factor_by_limit):
        raise ValueError(
            "Cannot export per_request directly: stock YaRN has one factor for all requests. Set --length to the "
            f"maximum sequence length, up to {max(factor_by_limit):,}. A larger factor reduces quality on short inputs."
        )
    selected_limit = min(limit for limit in factor_by_limit if limit >= length)
    schedule = replace(
        schedule, options=schedule.options | {"factor": factor_by_limit[selected_limit]}, per_request=False
    )
    if factor_by_limit[selected_limit] == 1:
        schedule = schedule.checkpoint_scaling or Schedule("default")
    return replace(settings, schedule=schedule, max_positions=selected_limit)


def get_upstream_parameters(config: PreTrainedConfig, settings: Settings) -> dict[str, Any]:
    """Return the upstream `rope_parameters` for rotation-only settings with a static factor."""
    family, schedule = get_family(config), settings.schedule
    if family.upstream_types_only and schedule.name != "default":
        raise ValueError(
            f"Cannot export {schedule.name}: stock {family.name} takes no scaling but longrope. {_PLUGIN_REMEDY}."
        )
    if schedule.checkpoint_scaling:
        raise ValueError(
            f"Cannot export {schedule.name} on top of the checkpoint's {schedule.checkpoint_scaling.name} scaling: "
            f"stock YaRN scales only the default frequencies. {_PLUGIN_REMEDY}."
        )
    parameters = {"rope_type": "yarn" if schedule.name == YARN_1M else schedule.name, "rope_theta": settings.rope_theta}
    parameters |= schedule.options | settings.query_scale | _get_layout_parameters(family, settings)
    if family.partial_rotary:
        parameters["partial_rotary_factor"] = settings.partial_rotary_factor
    elif 2 * settings.rotary_pair_count != get_architecture(config).head_dim:
        raise ValueError(
            f"Cannot export partial_rotary_factor={settings.partial_rotary_factor}: stock {family.name} always rotates "
            "the whole head."
        )
    return parameters


def _get_pair_axes(settings: Settings) -> list[int]:
    return settings.layout.get_axes(settings.rotary_pair_count) if settings.layout else [0] * settings.rotary_pair_count


def _get_layout_parameters(family: Family, settings: Settings) -> dict[str, Any]:
    if settings.layout is None:
        return {}
    sections = list(settings.layout.sections)
    if family.layout is None:
        if any(_get_pair_axes(settings)):
            raise ValueError(
                f"Cannot export mrope_section={sections}: stock {family.name} ignores it and gives every pair the "
                "token index, so image and video positions would be lost."
            )
        return {}
    interleaved = family.layout.interleaved
    if Layout(settings.layout.sections, interleaved).get_axes(settings.rotary_pair_count) != _get_pair_axes(settings):
        raise ValueError(
            f"Cannot export mrope_interleaved={str(not interleaved).lower()}: stock {family.name} ignores that key and "
            f"always lays its sections out {'interleaved' if interleaved else 'contiguously'}."
        )
    return {"mrope_section": sections} | ({"mrope_interleaved": True} if interleaved else {})


def check_upstream_matches(saved: PreTrainedConfig, settings: Settings) -> None:
    """Check that upstream's rotary module, built from `saved`, matches `settings` with a distinct position per axis."""
    family = get_family(saved)
    modeling = family.modeling
    rotary_class = getattr(modeling, f"{family.prefix}TextRotaryEmbedding", None)
    rotary_class = rotary_class or getattr(modeling, f"{family.prefix}RotaryEmbedding")
    positions = torch.tensor([1, 2, 3])
    position_ids = positions.view(3, 1, 1) if family.layout else positions[:1, None]
    layer_type = [FULL] * family.sliding_rope
    actual = torch.complex(*rotary_class(get_text_config(saved))(torch.zeros(1), position_ids, *layer_type)).flatten()
    inv_freq, attention_factor = compute_frequencies(settings)[0]
    expected = torch.polar(torch.tensor(attention_factor), inv_freq * positions[_get_pair_axes(settings)])
    expected = expected if family.half_tables else expected.repeat(2)
    # Also compare the sines, which preserve the relative precision of the lowest frequencies' small angles.
    pairs = (actual, expected), (actual.imag, expected.imag)
    if actual.shape != expected.shape or not all(torch.allclose(*pair, rtol=1e-5, atol=0) for pair in pairs):
        raise ValueError(
            f"Cannot export this setting: from the nearest stock one, {get_text_config(saved).rope_parameters}, "
            f"{family.name} computes other angles or another attention factor. {_PLUGIN_REMEDY}."
        )
