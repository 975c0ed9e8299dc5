"""Snapshots of a cache, which are restored in place.

Keys and values in preallocated layers are never copied: restoring resets their length. What cannot be cropped, such as
recurrent states, sliding windows and an indexer's keys, is copied back into the tensors that held it.
"""

import copy
from typing import Any, NamedTuple

import torch
from transformers.cache_utils import Cache, DynamicSlidingWindowLayer

from hf_rope_ext.cache.layer import BUFFER_ATTRIBUTES, PreallocatedLayer


class _SavedTensor(NamedTuple):
    tensor: torch.Tensor
    data: torch.Tensor


class CacheSnapshot:
    """The state of a `cache` that holds `length` tokens. It stays valid while those tokens are not overwritten."""

    def __init__(self, cache: Cache, length: int) -> None:
        self.cache, self.length = cache, length
        self._attributes = _capture({name: value for name, value in vars(cache).items() if name != "layers"})
        self._layer_states = [_capture_layer(layer) for layer in cache.layers]

    def restore(self) -> None:
        """It is idempotent, so a call that was interrupted can be repeated."""
        self.cache.__dict__ = _restore(self._attributes) | {"layers": self.cache.layers}
        for layer, state in zip(self.cache.layers, self._layer_states, strict=True):
            layer.__dict__ = _restore(state) | _get_buffers(layer)
            if isinstance(layer, PreallocatedLayer):
                layer.set_length(self.length)


def _get_buffers(layer: Any) -> dict[str, Any]:
    if not isinstance(layer, PreallocatedLayer):
        return {}
    return {name: value for name, value in vars(layer).items() if name in BUFFER_ATTRIBUTES}


def _capture_layer(layer: Any) -> dict[str, Any]:
    buffers = _get_buffers(layer)
    state = {name: value for name, value in vars(layer).items() if name not in buffers}
    # This class replaces its tensors, and never writes to them.
    return state if type(layer) is DynamicSlidingWindowLayer else _capture(state)


def _capture(value: Any) -> Any:
    return _SavedTensor(value, value.clone()) if torch.is_tensor(value) else _map_container(_capture, value)


def _restore(value: Any) -> Any:
    return value.tensor.copy_(value.data) if isinstance(value, _SavedTensor) else _map_container(_restore, value)


def _map_container(function: Any, value: Any) -> Any:
    if isinstance(value, dict):
        result = copy.copy(value)  # it may be a defaultdict
        result.update({key: function(item) for key, item in value.items()})
        return result
    return [function(item) for item in value] if isinstance(value, list) else value
