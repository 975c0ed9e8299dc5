"""The base model's config fields that an adapter depends on. Imports neither torch nor PEFT."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from hf_rope_ext.adapters.record import BASE
from hf_rope_ext.config.explicit import get_explicit_overrides
from hf_rope_ext.config.families import find_family, get_family
from hf_rope_ext.config.history import copy_config_shallow
from hf_rope_ext.config.layers import SLIDING, get_layer_fields, get_layer_types, get_rotary_layers, get_text_config
from hf_rope_ext.config.overrides import MAX_LENGTH_KEY
from hf_rope_ext.settings.resolved import Settings

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def create_record(settings: Settings, base_parameters: Mapping[str, Any], config: PreTrainedConfig) -> dict[str, Any]:
    """Build an adapter's record. `base_parameters` is the base checkpoint's `rope_parameters`."""
    fields = vars(get_text_config(config))
    required_fields = {
        key: copy.deepcopy(fields[key]) for key in (MAX_LENGTH_KEY, *get_layer_fields(config)) if key in fields
    }
    return {
        "rope_parameters": settings.to_dict(),
        "base_rope_parameters": base_parameters or None,
        BASE: required_fields,
    }


def get_trained_max_length(record: Mapping[str, Any]) -> int | None:
    """Return the `max_position_embeddings` that the adapter was trained with."""
    return record.get(BASE, {}).get(MAX_LENGTH_KEY)  # type: ignore[no-any-return]


def get_missing_edits(config: PreTrainedConfig, record: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields that `config` must change for its layers to attend as in training.

    The result is empty if the user set one of those fields explicitly.
    """
    if not (trained_fields := record.get(BASE)) or find_family(config) is None:
        return {}
    current_fields = vars(get_text_config(config))
    edits = {
        key: trained_fields[key]
        for key in get_layer_fields(config)
        if trained_fields.get(key, current_fields.get(key)) != current_fields.get(key)
    }
    edited_config = copy_config_shallow(get_text_config(config))
    vars(edited_config).update(edits)
    if get_explicit_overrides(config).fields.keys() & edits.keys() or _get_attention_layout(
        edited_config
    ) == _get_attention_layout(get_text_config(config)):
        return {}
    return edits


def _get_attention_layout(config: PreTrainedConfig) -> tuple[Any, ...]:
    """Return the effect of the layer fields, whose representation differs between Transformers releases."""
    family = get_family(config)
    windows = [config.sliding_window if layer_type == SLIDING else None for layer_type in get_layer_types(config)]
    switches = [getattr(config, key, None) for key in filter(None, (family.rope_switch, *family.unsupported_keys))]
    return windows, get_rotary_layers(config), switches


def check_base_config(config: PreTrainedConfig, record: Mapping[str, Any]) -> None:
    if edits := get_missing_edits(config, record):
        keywords = ", ".join(f"{key}={value!r}" for key, value in edits.items())
        raise ValueError(
            f"The saved weights were trained with {keywords}, but this model's config differs. Pass {keywords} to "
            "from_pretrained."
        )
