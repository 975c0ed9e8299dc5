"""Edits the raw config.json, preserving its format version and unknown keys."""

import copy
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig

from hf_rope_ext.config.families import get_family
from hf_rope_ext.config.fields import get_architecture, get_stored_parameters
from hf_rope_ext.config.layers import FULL, SLIDING
from hf_rope_ext.settings.names import DUAL_CHUNK_CONFIG_KEY, MODEL_KEYS, NATIVE_LENGTH_KEY, SCHEDULE_KEYS
from hf_rope_ext.settings.registry import is_plugin_rope

Json = dict[str, Any]

# Transformers 5 stores all rope keys in `rope_parameters`. Version 4 uses `rope_scaling` plus sibling keys.
_V5_KEY, _V4_KEY = "rope_parameters", "rope_scaling"
_V4_SIBLING_KEYS = ("rope_theta", "partial_rotary_factor")
_KNOWN_KEYS = {"rope_type", "type", FULL, SLIDING, "max_position_embeddings", *MODEL_KEYS}.union(
    *SCHEDULE_KEYS.values()
)


def get_text_section(saved: Json) -> Json:
    return saved.get("text_config") or saved


def get_unknown_keys(saved: Json) -> Json:
    """Return the keys of a checkpoint's upstream rope settings that neither Transformers nor the plugin reads."""
    text_section = get_text_section(saved)
    rope_sections = [
        section for key in (_V5_KEY, _V4_KEY) if (section := text_section.get(key)) and not is_plugin_rope(section)
    ]
    return {key: value for section in rope_sections for key, value in section.items() if key not in _KNOWN_KEYS}


def apply_upstream_settings(saved: Json, parameters: Mapping[str, Any], length: int, config: PreTrainedConfig) -> Json:
    """Return a copy of `saved` with `parameters` in the Transformers 4 format, which all engines read.

    The Transformers 5 format is also written if `saved` used it. `config` is the config loaded from `saved`.
    """
    saved = copy.deepcopy(saved)
    text_section = get_text_section(saved)
    if text_section is not saved:  # Transformers 4.52 saved them at both levels, and 5 can fail on the outer ones
        for key in _V5_KEY, _V4_KEY, *_V4_SIBLING_KEYS, "max_position_embeddings":
            saved.pop(key, None)
    scaling = {key: value for key, value in parameters.items() if key not in _V4_SIBLING_KEYS}
    if "type" in (text_section.get(_V4_KEY) or ()):
        scaling["type"] = scaling["rope_type"]
    # vLLM ignores YaRN if DUAL_CHUNK_CONFIG_KEY is present.
    for key in {*_V4_SIBLING_KEYS, NATIVE_LENGTH_KEY, DUAL_CHUNK_CONFIG_KEY} - parameters.keys():
        text_section.pop(key, None)
    text_section |= {
        key: parameters[key]
        for key in (*_V4_SIBLING_KEYS, *text_section.keys() & {NATIVE_LENGTH_KEY})
        if key in parameters
    }
    text_section |= {
        _V4_KEY: None if scaling == {"rope_type": "default"} else scaling,
        "max_position_embeddings": length,
    }
    if text_section.get("model_type") == "qwen3_next":  # SGLang's config class fails on `rope_parameters`
        text_section.pop(_V5_KEY, None)
    elif _V5_KEY in text_section and get_family(config).sliding_rope:
        text_section[_V5_KEY] = {FULL: dict(parameters), SLIDING: (sliding := get_stored_parameters(config)[SLIDING])}
        if get_family(config).name == "gemma3":
            text_section["rope_local_base_freq"] = sliding["rope_theta"]
    elif _V5_KEY in text_section:
        text_section[_V5_KEY] = dict(parameters)
    if text_section.get("model_type") == "qwen3_moe" and "num_local_experts" in text_section:  # the Transformers 5 name
        text_section["num_experts"] = text_section.pop("num_local_experts")
    if get_family(config).name == "mixtral":  # upstream scaling fails on the default head_dim=None
        text_section["head_dim"] = get_architecture(config).head_dim
    return saved
