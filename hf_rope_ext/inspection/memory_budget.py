"""Estimates the maximum sequence length of a `Reader` in a memory budget, per weight and KV cache precision."""

import bisect
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig

from hf_rope_ext.attention.backends.kv_splits import get_max_split_elements
from hf_rope_ext.cache.compact import get_full_attention_indices
from hf_rope_ext.config.families import get_family
from hf_rope_ext.config.layers import RECURRENT, SLIDING, get_layer_types, get_text_config
from hf_rope_ext.inspection.activations import get_activation_bytes, get_recurrent_bytes
from hf_rope_ext.inspection.description import describe
from hf_rope_ext.inspection.device_map import ModelLayout, can_partition, partition_layers
from hf_rope_ext.inspection.on_load_quantization import build_quantization_call, serialize_quantization_call
from hf_rope_ext.inspection.python_code import ConstructorCall
from hf_rope_ext.inspection.requirements import (
    DEFAULT_COMPUTE_CAPABILITY,
    ComputeCapability,
    get_dequantization_note,
)
from hf_rope_ext.inspection.weights import build_meta_model, get_parameter_bytes, get_quantization_config
from hf_rope_ext.modeling.chunking import get_default_chunk_size
from hf_rope_ext.precision import DEFAULT_CACHE_BITS, CacheBits
from hf_rope_ext.prefix_cache.cache import check_supports_chunked_prefill
from hf_rope_ext.prefix_cache.reader import get_default_reserve

AS_SAVED = "as saved"
# Reserved per device for the driver, fragmentation, and capacity below the nominal size.
RESERVED_FRACTION = 0.1

# Precision loss ranks. The option with the lowest sum is preferred.
_WEIGHT_RANKS = {AS_SAVED: 0, "8 bits": 2, "4 bits": 8}
_CACHE_RANKS = {DEFAULT_CACHE_BITS: 0, CacheBits(8, 8): 1, CacheBits(8, 4): 3, CacheBits(4, 4): 7}
# Token ids, positions and masks: a few int64 values per token.
_INDEX_BYTES = 64
_LENGTH_STEP = 1024


@dataclass(frozen=True)
class MemoryEstimate:
    """Estimated memory in bytes. The field names are JSON keys."""

    weights: int
    kv_cache: int
    """Includes the capacity reserved for a prompt and its completion."""
    working: int
    """Recurrent state and its snapshot, and per device: a prefill chunk's activations, a dequantized matrix and ids."""

    @property
    def total(self) -> int:
        return self.weights + self.kv_cache + self.working


@dataclass(frozen=True)
class PrecisionOption:
    weights: str
    cache: CacheBits
    longest: int
    """The maximum sequence length, rounded down to a multiple of 1,024."""


@dataclass(frozen=True)
class WeightOption:
    quantization: Mapping[str, Any]
    """In the format of config.json."""
    call: ConstructorCall | None
    """The `quantization_config` argument, if the weights are quantized on load."""
    layer_bytes: Sequence[float]
    """The size after the first forward."""
    temporary_bytes: int
    """The largest quantized linear layer, which is dequantized for each matmul."""

    @property
    def total_bytes(self) -> int:
        return round(sum(self.layer_bytes))


class MemoryBudget:
    """`device_count` devices of `device_bytes` each. A device holds whole layers, with their KV cache."""

    def __init__(
        self,
        config: PreTrainedConfig,
        device_bytes: int,
        device_count: int = 1,
        cpu: bool = False,
        compute_capability: ComputeCapability = DEFAULT_COMPUTE_CAPABILITY,
    ) -> None:
        check_supports_chunked_prefill(config)
        if get_family(config).indexer:
            raise ValueError(
                f"Cannot estimate the working memory of {get_family(config).name}'s indexer, which grows with the "
                "sequence length. Omit --memory to report only the weights and the KV cache."
            )
        self.config, self.device_count = config, device_count
        self.usable_device_bytes = int(device_bytes * (1 - RESERVED_FRACTION))
        self.device = torch.device("cpu" if cpu else "cuda")
        self.prefill_chunk_size = get_default_chunk_size(self.device)
        self.description = describe(config)
        self.dtype: torch.dtype = getattr(torch, self.description.dtype)
        saved_quantization, text_config = get_quantization_config(config), get_text_config(config)
        # AutoModelForCausalLM drops a vision tower by renaming modules, which a checkpoint's skip list does not follow.
        causal_lm = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
        self.is_causal_lm = getattr(causal_lm, "config_class", None) is type(text_config) and (
            text_config is config or not saved_quantization
        )
        self.meta_model = build_meta_model(text_config if self.is_causal_lm else config)
        self.layout = ModelLayout(self.meta_model)
        self.dequantization_note = get_dequantization_note(saved_quantization, None if cpu else compute_capability)
        self.weight_options = {AS_SAVED: self._build_weight_option(saved_quantization, None)}
        for bit_width in () if saved_quantization else (8, 4):
            call = build_quantization_call(self.meta_model, bit_width, self.description.dtype)
            self.weight_options[f"{bit_width} bits"] = self._build_weight_option(
                serialize_quantization_call(call), call
            )
        # A plan cannot rely on 4-bit keys if the weights may force them to 8 bits.
        cache_bits = [bits for bits in _CACHE_RANKS if bits.keys > 4 or not self.description.may_have_key_outliers]
        self.cache_bit_options = cache_bits if get_full_attention_indices(config) else [DEFAULT_CACHE_BITS]
        self.options = [
            PrecisionOption(name, bits, self._find_max_length(name, bits))
            for name in self.weight_options
            for bits in self.cache_bit_options
        ]

    def estimate_memory(self, weights: str, cache: CacheBits, length: int) -> MemoryEstimate:
        """Return the sum over all devices."""
        estimates = [estimate for _, estimate in self.plan_devices(weights, cache, length)]
        return MemoryEstimate(*map(sum, zip(*map(astuple, estimates), strict=True)))

    def plan_devices(self, weights: str, cache: CacheBits, length: int) -> list[tuple[range, MemoryEstimate]]:
        """Return each device's layer indices and memory. Devices beyond the number of layers are not used."""
        layers = self._estimate_layers(weights, cache, length)
        overhead = self._estimate_device_overhead(weights, cache, length)
        devices = []
        for indices in partition_layers(list(map(sum, layers)), self.device_count):
            weight_bytes, kv_cache, state = map(sum, zip(*(layers[index] for index in indices), strict=True))
            devices.append((indices, MemoryEstimate(round(weight_bytes), round(kv_cache), round(state) + overhead)))
        return devices

    def select_option(self, length: int) -> PrecisionOption:
        """Return the most precise option that fits `length`, or else the one that fits the longest sequence."""
        return min(
            self.options,
            key=lambda entry: (-min(entry.longest, length), _WEIGHT_RANKS[entry.weights] + _CACHE_RANKS[entry.cache]),
        )

    def _find_max_length(self, weights: str, cache: CacheBits) -> int:
        def exceeds_budget(length: int) -> bool:
            capacity = self.usable_device_bytes - self._estimate_device_overhead(weights, cache, length)
            layer_bytes = list(map(sum, self._estimate_layers(weights, cache, length)))
            return not can_partition(layer_bytes, self.device_count, capacity)

        lengths = range(_LENGTH_STEP, self.usable_device_bytes // _INDEX_BYTES + _LENGTH_STEP, _LENGTH_STEP)
        return _LENGTH_STEP * bisect.bisect_left(lengths, True, key=exceeds_budget)

    def _estimate_layers(self, weights: str, cache: CacheBits, length: int) -> list[tuple[float, float, float]]:
        """Return each layer's bytes of weights, of KV cache, and of other state."""
        description, capacity = self.description, length + get_default_reserve(length)
        window_bytes = min(capacity, description.window) * description.window_bytes_per_token
        totals = {
            "full": (description.memory(capacity, cache).kv_cache - window_bytes, 0),
            # A sliding layer's window is a view of its last prefill chunk.
            SLIDING: (window_bytes, self.prefill_chunk_size * description.window_bytes_per_token),
            "recurrent": (0, 2 * get_recurrent_bytes(self.config)),
        }
        kinds = [
            "recurrent" if layer_type in RECURRENT else SLIDING if layer_type == SLIDING else "full"
            for layer_type in get_layer_types(self.config)
        ]
        counts = Counter(kinds)
        return [
            (weight_bytes, totals[kind][0] / counts[kind], totals[kind][1] / counts[kind])
            for weight_bytes, kind in zip(self.weight_options[weights].layer_bytes, kinds, strict=True)
        ]

    def _estimate_device_overhead(self, weights: str, cache: CacheBits, length: int) -> int:
        activation_bytes = get_activation_bytes(self.config, self.dtype, min(self.prefill_chunk_size, length))
        if cache.is_compact:  # one KV split is dequantized, via fp32
            key_elements = length * get_text_config(self.config).num_key_value_heads * self.description.head_dim
            activation_bytes += min(key_elements, get_max_split_elements(self.device)) * (2 * self.dtype.itemsize + 4)
        return activation_bytes + self.weight_options[weights].temporary_bytes + _INDEX_BYTES * length

    def _build_weight_option(self, quantization: Mapping[str, Any], call: ConstructorCall | None) -> WeightOption:
        sizes = get_parameter_bytes(self.meta_model, self.dtype, quantization, bool(self.dequantization_note))
        dense_sizes = {
            f"{name}.weight": module.weight.numel() * self.dtype.itemsize
            for name, module in self.meta_model.named_modules()
            if isinstance(module, nn.Linear)
        }
        quantized_sizes = (size for name, size in dense_sizes.items() if sizes.get(name, size) < size)
        return WeightOption(quantization, call, self.layout.sum_by_layer(sizes), max(quantized_sizes, default=0))
