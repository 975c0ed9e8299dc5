"""Detects a plugin type that was put into the config of a loaded upstream model, which would ignore it."""

from collections.abc import Iterator

import torch
from torch import nn

from hf_rope_ext.config.consistency import check_before_forward
from hf_rope_ext.config.families import Family
from hf_rope_ext.config.fields import get_rope_parameters
from hf_rope_ext.settings.registry import is_plugin_rope
from hf_rope_ext.utils.patching import Call, Hook


def get_hooks(family: Family) -> Iterator[Hook]:
    # An in-place edit of `rope_parameters` runs no other code, and this module is the one that would be stale.
    for name, rotary_class in list(vars(family.modeling).items()):
        if name.startswith(family.prefix) and name.endswith("RotaryEmbedding") and "Vision" not in name:
            yield Hook(rotary_class, rotary_class.forward, _check_rotary_config)


def _check_rotary_config(call: Call, rotary: nn.Module, /) -> object:
    if not torch.compiler.is_compiling():
        config, built_type = vars(rotary).get("config"), vars(rotary).get("rope_type")
        if config is not None and is_plugin_rope(get_rope_parameters(config)) and not is_plugin_rope(built_type):
            check_before_forward(config, None)
    return call()
