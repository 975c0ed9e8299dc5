"""`describe`: a model's positional encoding, and its memory by sequence length."""

import dataclasses
import itertools
import json
import math
import textwrap
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedConfig

from hf_rope_ext.cache.compact import plan_key_bits
from hf_rope_ext.config.families import get_family
from hf_rope_ext.config.fields import get_architecture, resolve_config
from hf_rope_ext.config.layers import (
    RECURRENT,
    SLIDING,
    get_layer_types,
    get_plugin_layers,
    get_rotary_layers,
    get_text_config,
)
from hf_rope_ext.inspection.explanation import explain_settings
from hf_rope_ext.inspection.sources import get_config
from hf_rope_ext.inspection.weights import (
    build_meta_model,
    get_quantization_config,
    get_weight_bytes,
    is_quantization_supported,
)
from hf_rope_ext.methods.jordan.parameters import has_learned
from hf_rope_ext.modeling.encoding import get_pair_axes
from hf_rope_ext.modeling.frequencies import (
    compute_dynamic_frequencies,
    compute_frequencies,
    compute_upstream_frequencies,
)
from hf_rope_ext.modeling.lookup import get_decoder
from hf_rope_ext.precision import DEFAULT_CACHE_BITS, CacheBits
from hf_rope_ext.quantization.kv import get_vector_bytes
from hf_rope_ext.settings.names import LENGTH_DEPENDENT_TYPES, SECTIONED, TUNED_WITH
from hf_rope_ext.settings.native import get_native_length
from hf_rope_ext.settings.records import Schedule

_AXES = ("time", "height", "width")


@dataclass(frozen=True)
class Plane:
    """One rotary pair of an attention head."""

    axis: str
    wavelength: float
    """Tokens per cycle."""
    stretch: float
    """The ratio to the unscaled wavelength, θ^(2p/R) · 2π, due to YaRN, another base type or frequency tying."""


@dataclass(frozen=True)
class Memory:
    """Estimated bytes for one sequence, excluding activations, recurrent state and indexer keys."""

    tokens: int
    weights: int
    kv_cache: int

    @property
    def total(self) -> int:
        return self.weights + self.kv_cache


@dataclass(frozen=True)
class Description:
    """The result of `describe`. `str()` formats it as a table."""

    family: str
    settings: dict[str, Any]
    max_positions: int
    native_length: int
    """The maximum sequence length that the checkpoint was trained on."""
    native_source: str
    """The origin of `native_length`."""
    layers: int
    rotating_layers: tuple[int, ...]
    """Indices of the layers that apply `settings`."""
    head_dim: int
    rotary_dim: int
    planes: tuple[Plane, ...]
    """The rotary pairs. With `per_request`, at the largest factor."""
    attention_factor: float
    dtype: str
    kv_bytes_per_token: int
    """Summed over the layers that cache all tokens."""
    weight_bytes: int
    """The stored size, including any quantization."""
    notes: tuple[str, ...]
    own_rope_layers: tuple[int, ...] = ()
    """Indices of the sliding-window layers that use separate RoPE parameters."""
    window: int = 0
    window_bytes_per_token: int = 0
    """Summed over the sliding-window layers, which cache the last `window` tokens."""
    may_have_key_outliers: bool = False
    """Whether keys have a bias or a norm, whose weights can make a 4-bit `CompactCache` store them in 8 bits."""

    def memory(self, tokens: int, cache_bits: tuple[int, int] = DEFAULT_CACHE_BITS) -> Memory:
        """Estimate the memory of the weights and the KV cache for one sequence.

        Args:
            tokens: The sequence length.
            cache_bits: The bit widths of keys and values, as passed to `CompactCache`. With `may_have_key_outliers`,
                keys count as 8 bits, which is an upper bound.
        """
        bits, bytes_per_token = CacheBits.parse("/".join(map(str, cache_bits))), self.kv_bytes_per_token
        if bits.is_compact:
            bits = bits._replace(keys=8) if self.may_have_key_outliers else bits
            head_count = bytes_per_token // (2 * self.head_dim * getattr(torch, self.dtype).itemsize)
            key, value = (
                get_vector_bytes(self.head_dim, bit_width, is_key=not index) for index, bit_width in enumerate(bits)
            )
            bytes_per_token = head_count * (key + value)
        window_bytes = min(tokens, self.window) * self.window_bytes_per_token
        return Memory(tokens, self.weight_bytes, tokens * bytes_per_token + window_bytes)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        wavelengths = [plane.wavelength for plane in self.planes]
        counts = [sum(plane.axis == axis for plane in self.planes) for axis in _AXES]
        sections = f"; time, height, width {counts}" if any(counts[1:]) else ""
        all_layers_rotate = len(self.rotating_layers) == self.layers
        sliding_suffix = (
            f"; {len(self.own_rope_layers)} sliding ones keep their own RoPE" if self.own_rope_layers else ""
        )
        window = f", and {self.window_bytes_per_token:,} for each of the last {self.window:,}" if self.window else ""
        estimate = self.memory(self.max_positions)
        rows = {
            "family": self.family,
            "settings": json.dumps(self.settings),
            "native length": f"{self.native_length:,} tokens, from {self.native_source}",
            "layers": f"{len(self.rotating_layers)} of {self.layers} rotate"
            + ("" if all_layers_rotate else f": {', '.join(map(str, self.rotating_layers))}{sliding_suffix}"),
            "dims": f"{self.rotary_dim} of {self.head_dim} rotate, {self.head_dim - self.rotary_dim} pass through",
            "planes": f"{len(self.planes)}{sections}",
            "wavelengths": f"{min(wavelengths):,.1f} to {max(wavelengths):,.0f} tokens",
            "attention factor": f"{self.attention_factor:.4f}",
            "KV cache": f"{self.kv_bytes_per_token:,} bytes per token in {self.dtype}{window}",
            "memory": f"{estimate.weights / 2**30:,.2f} GiB of weights + {estimate.kv_cache / 2**30:,.2f} GiB of KV "
            f"cache at {self.max_positions:,} tokens, by arithmetic",
        }
        notes = [("note", textwrap.fill(note, 100).replace("\n", "\n" + " " * 18)) for note in self.notes]
        return "\n".join(f"{name:<18}{value}" for name, value in [*rows.items(), *notes])


def describe(source: Any, rope_scaling: Any = None) -> Description:
    """Describe a model's positional encoding and memory without loading weights.

    Args:
        source: A model, a config, or a checkpoint's or adapter's directory or Hub name. It is not modified.
        rope_scaling: An override to apply before describing it.
    """
    config = get_config(source, rope_scaling)
    text_config = get_text_config(config)
    parameters, settings, length = resolve_config(config)
    # An upstream type has the same frequencies and layout as mrope-sectioned with that base type.
    is_length_dependent = parameters.get("rope_type") in LENGTH_DEPENDENT_TYPES
    base_override = {"base_rope_type": "default"} if is_length_dependent else {}
    effective_settings = settings or resolve_config(config, {"rope_type": SECTIONED} | base_override)[1]
    assert effective_settings is not None
    axes = get_pair_axes(effective_settings) if settings or get_family(config).layout else None
    architecture = get_architecture(config)
    native = (
        get_native_length(architecture, Schedule(parameters["rope_type"]))
        if is_length_dependent
        else effective_settings.resolve_native_length(architecture)
    )
    inv_freq, attention_factor = (
        compute_dynamic_frequencies(parameters, effective_settings.rotary_pair_count, length)
        if is_length_dependent
        else compute_frequencies(effective_settings)[-1]
    )
    unscaled_inv_freq = compute_upstream_frequencies(
        effective_settings.rope_theta, effective_settings.rotary_pair_count, Schedule("default")
    ).inv_freq
    planes = zip(axes or itertools.repeat(0), inv_freq.tolist(), unscaled_inv_freq.tolist(), strict=False)

    layer_types = get_layer_types(config)
    sliding_layers = [index for index, layer_type in enumerate(layer_types) if layer_type == SLIDING]
    sliding_rotary_layers = sorted(set(sliding_layers) & set(get_rotary_layers(config)))
    head_dim = architecture.head_dim
    dtype = getattr(source, "dtype", None) or config.dtype or text_config.dtype or torch.float32
    dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    has_learned_values = has_learned(source) if isinstance(source, torch.nn.Module) else TUNED_WITH in parameters
    layer_bytes = 2 * text_config.num_key_value_heads * head_dim * dtype.itemsize
    return Description(
        family=get_family(config).name,
        settings=settings.to_dict() if settings else parameters,
        max_positions=length,
        native_length=native.length,
        native_source=native.source,
        layers=text_config.num_hidden_layers,
        rotating_layers=tuple(get_rotary_layers(config)),
        head_dim=head_dim,
        rotary_dim=2 * effective_settings.rotary_pair_count,
        planes=tuple(
            Plane(_AXES[axis], math.tau / omega, unscaled_omega / omega) for axis, omega, unscaled_omega in planes
        ),
        attention_factor=attention_factor,
        dtype=str(dtype).removeprefix("torch."),
        kv_bytes_per_token=layer_bytes
        * sum(layer_type != SLIDING and layer_type not in RECURRENT for layer_type in layer_types),
        weight_bytes=get_weight_bytes(config, dtype),
        notes=(
            *(explain_settings(settings, has_learned_values, sliding_rotary_layers) if settings else ()),
            *_get_caveats(config, is_length_dependent),
        ),
        own_rope_layers=tuple(sorted(set(sliding_layers) - set(get_plugin_layers(config)))),
        window=text_config.sliding_window if sliding_layers else 0,
        window_bytes_per_token=layer_bytes * len(sliding_layers),
        may_have_key_outliers=8 in plan_key_bits(get_decoder(build_meta_model(text_config)), 4).values(),
    )


def _get_caveats(config: PreTrainedConfig, is_length_dependent: bool) -> list[str]:
    notes = [
        "The frequencies depend on the sequence length. They are shown at the maximum length."
    ] * is_length_dependent
    return notes + get_weight_caveats(config)


def get_weight_caveats(config: PreTrainedConfig) -> list[str]:
    if is_quantization_supported(config):
        return []
    method = get_quantization_config(config).get("quant_method")
    return [f"The size of {method!r} weights is unknown, so they are counted as unquantized."]
