"""Accessors for a model's γ and η."""

import torch
from torch import nn

from hf_rope_ext.methods.jordan.parameters import JordanParameters
from hf_rope_ext.methods.jordan.settings import JORDAN
from hf_rope_ext.methods.jordan.state_dict import get_short_key, select_offsets
from hf_rope_ext.modeling.lookup import find_decoder, get_attention_layers
from hf_rope_ext.modeling.provenance import get_provenance
from hf_rope_ext.modeling.types import Decoder


def jordan_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Return the learnable offsets of γ and η, to train them alone or with a separate learning rate.

    Args:
        model: A Transformers or PEFT model. With adapters, the active adapter's offsets are returned.
    """
    return [parameter for module in _get_active_modules(model).values() for parameter in module.parameters()]


@torch.no_grad()
def jordan_values(model: nn.Module) -> dict[int, tuple[torch.Tensor, torch.Tensor]]:
    """Return the active per-token (γ, η) by layer index, each of shape (kv_heads, blocks).

    Args:
        model: A Transformers or PEFT model. If it is sharded, call this function on every rank.
    """
    return {index: module.forward() for index, module in _get_active_modules(model).items()}


def _get_active_modules(model: nn.Module) -> dict[int, JordanParameters]:
    decoder = find_decoder(model)
    layers = get_attention_layers(decoder) if decoder is not None else {}
    return {index: layer.jordan.get_active_module() for index, layer in layers.items() if hasattr(layer, JORDAN)}


def has_unsaved_offsets(decoder: Decoder) -> bool:
    """Return whether the base model's offsets differ from its checkpoint's. A sharded tensor counts as different."""
    loaded_offsets = get_provenance(decoder).offsets
    for key, offset in select_offsets(decoder.state_dict()).items():
        if ".modules_to_save." not in key:
            saved = loaded_offsets.get(get_short_key(key).replace(".original_module.", "."), 0)
            if hasattr(offset, "full_tensor") or (not offset.is_meta and bool((offset.cpu() != saved).any())):
                return True
    return False
