"""Reading and preparing any of Transformers' caches."""

import inspect
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.cache_utils import Cache, DynamicLayer
from transformers.generation.utils import GenerationMixin

from hf_rope_ext.cache.layer import PreallocatedLayer, preallocate
from hf_rope_ext.cache.metadata import (
    UPSTREAM_SETTINGS,
    CacheMetadata,
    check_cache_settings,
    get_metadata,
    has_plugin_settings,
    set_metadata,
)
from hf_rope_ext.config.layers import FULL, RECURRENT, get_layer_types
from hf_rope_ext.utils.mixins import mix_in

# Transformers renamed this argument between the supported releases.
CACHE_KEYWORD = (
    "cache"
    if "cache" in inspect.getfullargspec(inspect.unwrap(GenerationMixin.prepare_inputs_for_generation)).args
    else "past_key_values"
)


class _SynchronousOffloading:
    """Transformers copies on its own stream, which can overtake the compute stream, and reads before the copy ends."""

    def update(self: Any, key_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        self.prefetch_stream = torch.accelerator.current_stream(key_states.device)
        states = super().update(key_states, *args, **kwargs)  # type: ignore[misc]
        self.prefetch_stream.synchronize()
        return states


def prepare_for_update(cache: Any, layer_index: int, metadata: CacheMetadata) -> None:
    """Call it just before a layer updates `cache`, which the decoder may have only just created."""
    set_metadata(cache, metadata)
    if getattr(cache, "offloading", False):
        mix_in(cache, _SynchronousOffloading)
    elif not torch.compiler.is_compiling() and layer_index < len(getattr(cache, "layers", ())):
        layer = cache.layers[layer_index]
        if type(layer) is DynamicLayer or isinstance(layer, PreallocatedLayer):
            preallocate(layer).min_capacity = metadata.get("reserve", 0)


def get_past_length(cache: Cache | None, config: PreTrainedConfig) -> Any:
    """Return an int, or a tensor for a static cache under torch.compile."""
    if cache is None:
        return 0
    layer_types = get_layer_types(config)
    attention_layers = (index for index, layer_type in enumerate(layer_types) if layer_type not in RECURRENT)
    length = cache.get_seq_length(layer_types.index(FULL) if FULL in layer_types else next(attention_layers, 0))
    return length if torch.compiler.is_compiling() else int(length)


def check_upstream_cache(cache: Cache | None, config: PreTrainedConfig) -> None:
    """For a model with an upstream rope type: raise ValueError if `cache` holds a plugin type's keys."""
    if not torch.compiler.is_compiling() and has_plugin_settings(cache):
        check_cache_settings(get_metadata(cache, get_past_length(cache, config)), UPSTREAM_SETTINGS)


def get_static_capacity(cache: Any) -> int:
    return max(getattr(layer, "max_cache_len", None) or 0 for layer in cache.layers)


def release_dynamic_layers(cache: Cache) -> None:
    """Call it on an empty cache. Transformers 5.17's `reset` only zeroes keys, which would then be attended to."""
    for layer in getattr(cache, "layers", ()):
        if isinstance(layer, DynamicLayer) and not layer.is_compileable and layer.is_initialized:
            layer.keys, layer.values, layer.is_initialized = None, None, False


def clear_cache(cache: Cache) -> None:
    release_dynamic_layers(cache)
    cache.reset()
