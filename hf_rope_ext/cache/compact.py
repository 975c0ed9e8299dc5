"""`CompactCache`."""

import warnings
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.cache_utils import Cache, DynamicCache, StaticCache

from hf_rope_ext.cache.layer import NO_GRADIENT_MESSAGE, PreallocatedLayer, preallocate
from hf_rope_ext.config.families import get_family
from hf_rope_ext.config.fields import get_architecture
from hf_rope_ext.config.layers import RECURRENT, SLIDING, get_layer_types, get_text_config
from hf_rope_ext.quantization.kv import SUPPORTED_BITS
from hf_rope_ext.quantization.outliers import has_key_outliers
from hf_rope_ext.settings.resolved import Settings


class CompactCache(DynamicCache):
    """Holds the full-attention layers' keys and values in 8 or 4 bits. Other layers' states are not quantized.

    Args:
        config: the model's config.
        key_bits: 8 or 4. With 4, a layer whose weights give its keys outlier dims uses 8.
        value_bits: 8 or 4.
        max_cache_len: a fixed capacity in tokens, as for a `StaticCache`. By default the cache grows.
    """

    def __init__(
        self, config: PreTrainedConfig, key_bits: int = 8, value_bits: int = 8, max_cache_len: int | None = None
    ) -> None:
        for name, bits in ("key_bits", key_bits), ("value_bits", value_bits):
            if not isinstance(bits, int) or bits not in SUPPORTED_BITS:
                raise ValueError(f"{name}={bits!r} is not supported. Use 8 or 4, or the default cache for 16 bits.")
        if max_cache_len is not None and not (type(max_cache_len) is int and max_cache_len > 0):
            raise ValueError(f"max_cache_len={max_cache_len!r} must be a positive integer, or None.")
        if not get_full_attention_indices(config):
            raise ValueError(
                "A CompactCache quantizes full-attention layers, and this model has none: its sliding layers hold one "
                "window each. Use the default cache."
            )
        super().__init__(config=get_text_config(config))
        self.key_bits, self.value_bits, self.has_indexer = key_bits, value_bits, get_family(config).indexer
        if max_cache_len is not None:
            self.layers = StaticCache(get_text_config(config), max_cache_len).layers
        for layer in preallocate_layers(self, config):
            layer.key_bits, layer.value_bits = key_bits, value_bits

    def prepare_forward(self, config: PreTrainedConfig, settings: Settings, unsupported_reason: str | None) -> None:
        """Call it before any layer runs. `unsupported_reason` is what would make another backend attend."""
        if torch.is_grad_enabled():
            raise ValueError(NO_GRADIENT_MESSAGE)
        if unsupported_reason is not None and not self.has_indexer:
            raise ValueError(
                f"Only hf-rope-ext's own attention reads a CompactCache, and it does not support {unsupported_reason}."
            )
        if get_family(config).adjacent_pairs:
            for layer in self.layers:
                if isinstance(layer, PreallocatedLayer):
                    layer.deinterleaved_pair_count = settings.rotary_pair_count if settings.replaces_attention else 0

    def select_key_bits(self, decoder: Any) -> None:
        """Set each layer's key bit width from `decoder`'s weights, unless the cache holds tokens."""
        if self.key_bits == 8:
            return
        layers: list[Any] = self.layers
        length = layers[get_full_attention_indices(decoder.config)[0]].get_seq_length()
        # A compiled step cannot read a fixed cache's length, which is a tensor once its buffers are allocated.
        if (torch.is_tensor(length) and torch.compiler.is_compiling()) or length > 0:
            return
        for index, key_bits in _plan_and_report_key_bits(decoder):
            layers[index].set_key_bits(key_bits, get_architecture(decoder.config).head_dim)

    def get_mask_sizes(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        """An upstream attention backend calls this first."""
        if not self.has_indexer:
            raise ValueError(
                "Only hf-rope-ext's own attention reads a CompactCache, and this call would use another backend. Load "
                'the model with one of its types: rope_scaling={"rope_type": "yarn-1M"} is the unchanged model within '
                "the native length. Pass a 2D attention_mask, and no images to Gemma 3."
            )
        return super().get_mask_sizes(*args, **kwargs)


def get_full_attention_indices(config: PreTrainedConfig) -> list[int]:
    """Return the indices of the layers that cache every token."""
    return [index for index, kind in enumerate(get_layer_types(config)) if kind not in RECURRENT | {SLIDING}]


def plan_key_bits(decoder: Any, key_bits: int) -> dict[int, int]:
    """Return the bit width of each full-attention layer's keys, by layer index, in a cache with these `key_bits`.

    Only the key biases and key norms are read. Where those are on the meta device, the result is an upper bound.
    """
    config = decoder.config
    head_dim, zero_centered_norm = get_architecture(config).head_dim, get_family(config).zero_centered_norm
    return {
        index: 8
        if key_bits == 4 and has_key_outliers(decoder.layers[index].self_attn, head_dim, zero_centered_norm)
        else key_bits
        for index in get_full_attention_indices(config)
    }


@torch.compiler.assume_constant_result
def _plan_and_report_key_bits(decoder: Any) -> tuple[tuple[int, int], ...]:
    key_bits = 4  # not a parameter: Dynamo cannot pass every int to a constant function
    plan = plan_key_bits(decoder, key_bits)
    if indices := [index for index, bits in plan.items() if bits != key_bits]:
        warnings.warn(
            f"CompactCache stores the keys of layers {indices} in 8 bits: key_bits={key_bits} is too coarse for the "
            "outlier dims that their key bias or key norm can produce. Those layers use as much memory as with "
            "key_bits=8.",
            stacklevel=1,
        )
    return tuple(plan.items())


def preallocate_layers(cache: Cache, config: PreTrainedConfig) -> list[PreallocatedLayer]:
    """Make those layers of an empty dynamic or static `cache` preallocated, and return them."""
    layers: list[Any] = cache.layers
    for index in (indices := get_full_attention_indices(config)):
        if layers[index].is_compileable and not isinstance(layers[index], PreallocatedLayer):
            if get_family(config).indexer:
                raise ValueError(
                    f"The indexer of {get_family(config).name} needs a cache that grows. Omit max_cache_len, or pass "
                    "a DynamicCache."
                )
            max_cache_len, layers[index] = layers[index].max_cache_len, PreallocatedLayer()
            layers[index].max_cache_len = max_cache_len
    return [preallocate(layers[index]) for index in indices]
