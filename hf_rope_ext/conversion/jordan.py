"""Builds the γ and η tensors that `convert` writes, so that loaders which only assign by name find all of them."""

import re

import torch
from transformers import PreTrainedConfig

from hf_rope_ext.config.fields import get_rope_parameters, get_settings
from hf_rope_ext.config.layers import FULL, get_layer_types, get_rotary_layers, get_text_config
from hf_rope_ext.conversion.source import Source
from hf_rope_ext.methods.jordan.settings import get_jordan_settings
from hf_rope_ext.methods.jordan.state_dict import add_metadata, create_zero_offsets, match_offsets, select_offsets
from hf_rope_ext.settings.names import TUNED_WITH

# Matches the text decoder's attention modules, but not those of a vision tower or a draft head.
_ATTENTION_PATTERN = re.compile(r"(?:(?:language_)?model\.)*layers\.(\d+)\.self_attn(?=\.)")


def build_jordan_tensors(source: Source, config: PreTrainedConfig) -> dict[str, torch.Tensor]:
    """Return the Jordan tensors for a copy of `source` with `config`, using `source`'s key prefixes."""
    settings, stored = get_settings(config), source.offsets
    if settings is None or (jordan := get_jordan_settings(settings)) is None:
        return {}
    offsets = select_offsets(stored)
    if source.adapter is None:
        layer_indices = {index for index in get_rotary_layers(config) if get_layer_types(config)[index] == FULL}
        matches = filter(None, map(_ATTENTION_PATTERN.match, source.get_weight_map()))
        module_names = sorted({match[0] for match in matches if int(match[1]) in layer_indices})
        offsets = create_zero_offsets(
            module_names, get_text_config(config).num_key_value_heads, settings.rotary_pair_count // 2
        )
    if TUNED_WITH in get_rope_parameters(config):
        offsets = match_offsets(source.name, stored, offsets, jordan)
    return add_metadata(offsets, jordan)
