"""A cache layer's state, apart from preallocated keys and values, as tensors with stable names."""

from collections.abc import Mapping
from typing import Any

import torch

from hf_rope_ext.prefix_cache.schema import STATE_KINDS
from hf_rope_ext.utils.patching import create_mismatch_error

# These follow from the config and the length.
_DERIVED_TENSORS = ("cumulative_length", "cumulative_length_linear", "_sliding_window_tensor")


def export_states(layer: Any, length: int) -> dict[str, torch.Tensor]:
    states: dict[str, torch.Tensor] = {}
    for kind, value in vars(layer).items():
        named = {f"{kind}.{name}": item for name, item in value.items()} if isinstance(value, dict) else {kind: value}
        tensors = {name: item for name, item in named.items() if torch.is_tensor(item)}
        if kind in STATE_KINDS:
            states |= tensors
        elif tensors and kind not in _DERIVED_TENSORS:
            raise create_mismatch_error(f"Reader.save has no format for {type(layer).__name__}.{kind}")
    if "keys" in states:  # a static window has empty slots until it is full
        states |= {kind: states[kind][:, :, :length] for kind in ("keys", "values")}
    return states


def import_states(layer: Any, states: Mapping[str, torch.Tensor], length: int) -> None:
    """Fill an empty `layer` through its own methods, which set the attributes of the installed release."""
    for name, tensor in states.items():
        kind, _, key = name.partition(".")
        if not hasattr(layer, kind):
            raise ValueError(
                f"This reader was saved with another release of Transformers, and {type(layer).__name__} has no "
                f"{kind} in this one. Use that release, or read the text again."
            )
        if kind == "keys":
            _import_window(layer, tensor, states["values"], length)
        elif kind == "conv_states":
            layer.update_conv_state(tensor, int(key))
        elif kind == "recurrent_states":
            layer.update_recurrent_state(tensor, int(key))
        elif kind == "indexer_keys":
            layer.update_indexer(tensor)
        elif kind != "values":
            getattr(layer, kind)[key] = tensor
    if hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear.fill_(length)


def _import_window(layer: Any, keys: torch.Tensor, values: torch.Tensor, length: int) -> None:
    layer.update(keys, values)
    setattr(layer, "cumulative_length_int" if layer.is_compileable else "cumulative_length", length)
