"""The layer types of a decoder, and the settings that they are incompatible with."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hf_rope_ext.config.families import get_family
from hf_rope_ext.settings.resolved import Settings

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

FULL, SLIDING = "full_attention", "sliding_attention"
RECURRENT = frozenset({"linear_attention", "conv"})
WINDOW_KEYS = ("sliding_window", "use_sliding_window", "layer_types")


def get_text_config(config: PreTrainedConfig) -> PreTrainedConfig:
    return vars(config).get("text_config") or config


def get_layer_types(config: PreTrainedConfig) -> list[str]:
    text = get_text_config(config)
    if get_family(config).uniform_window:
        return [FULL if text.sliding_window is None else SLIDING] * text.num_hidden_layers
    return list(getattr(text, "layer_types", None) or [FULL] * text.num_hidden_layers)


def get_layer_fields(config: PreTrainedConfig) -> tuple[str, ...]:
    """Return the fields outside `rope_parameters` that determine which layers rotate and how they attend."""
    family = get_family(config)
    return *WINDOW_KEYS, "no_rope_layers", *filter(None, [family.rope_switch]), *family.unsupported_keys


def get_plugin_layers(config: PreTrainedConfig) -> list[int]:
    """Return the indices of the attention layers that have no separate RoPE settings."""
    excluded_types = RECURRENT | {SLIDING} if get_family(config).sliding_rope else RECURRENT
    return [index for index, layer_type in enumerate(get_layer_types(config)) if layer_type not in excluded_types]


def get_rotary_layers(config: PreTrainedConfig) -> list[int]:
    """Return the indices of the layers that the settings rotate. The others use no positions, as upstream."""
    rotates = get_family(config).rotates
    return [index for index in get_plugin_layers(config) if rotates is None or rotates(get_text_config(config), index)]


def check_layers(config: PreTrainedConfig, settings: Settings) -> None:
    family, text, rope_type = get_family(config), get_text_config(config), settings.rope_type
    for key in family.unsupported_keys:
        if value := getattr(text, key, None):
            raise ValueError(f"{rope_type} does not support this config's {key}={value}. Use a stock rope type.")
    if settings.method is None:
        return
    if family.indexer:
        raise ValueError(
            f"{rope_type} does not support the sparse-attention indexer of {family.name}, which selects each query's "
            "keys with its own RoPE. Use yarn-1M or mrope-sectioned, which also apply to the indexer."
        )
    layer_types = {get_layer_types(config)[index] for index in get_rotary_layers(config)}
    if FULL not in layer_types:
        remedy = " Or load it with sliding_window=None, which changes the model beyond its window."
        raise ValueError(
            f"{rope_type} acts on full-attention layers that rotate, and in this model every layer that rotates has a "
            f"sliding window. Use yarn-1M or mrope-sectioned, which keep the window.{remedy * family.uniform_window}"
        )
    if SLIDING in layer_types:
        settings.method.check_sliding_window(text.sliding_window)


def check_rotates(config: PreTrainedConfig, parameters: Any) -> None:
    """Raise ValueError if the model has no RoPE. `parameters` are the config's, before any override."""
    key, text = get_family(config).rope_switch, get_text_config(config)
    if key and getattr(text, key) != "rope":
        cause = f"its {key} is {getattr(text, key)!r}"
    elif not parameters or parameters.get("rope_theta", 1) is None:
        cause = "its rope_theta is None"
    elif not get_rotary_layers(config):
        cause = "it has no full-attention layer that rotates"
    else:
        return
    raise ValueError(
        f"This {get_family(config).name} model has no RoPE to extend: {cause}. Load it without rope_scaling."
    )
