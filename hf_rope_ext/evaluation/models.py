"""A checkpoint or adapter with one rope setting: validated from its config, and loaded only when it is evaluated."""

import copy
import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any, Self

import torch
from accelerate.utils import get_max_memory
from transformers import AutoTokenizer
from transformers.utils import has_file

import hf_rope_ext
from hf_rope_ext.config.fields import get_rope_parameters
from hf_rope_ext.config.layers import check_rotates
from hf_rope_ext.conversion.loading import check_quantizer_available, create_quantization_config, load_model
from hf_rope_ext.evaluation.model_under_test import ALL_LENGTHS
from hf_rope_ext.evaluation.plan import DENSE
from hf_rope_ext.inspection.description import describe
from hf_rope_ext.inspection.requirements import detect_compute_capability, get_dequantization_note
from hf_rope_ext.inspection.sources import SavedModel
from hf_rope_ext.inspection.weights import build_meta_model, get_parameter_bytes, get_quantization_config
from hf_rope_ext.methods.jordan.parameters import JordanParameters
from hf_rope_ext.methods.jordan.settings import JORDAN_TYPES
from hf_rope_ext.precision import DEFAULT_CACHE_BITS, CacheBits
from hf_rope_ext.prefix_cache.cache import check_supports_chunked_prefill
from hf_rope_ext.settings.names import STOCK, TUNED_WITH, YARN_1M
from hf_rope_ext.settings.registry import METHODS, is_plugin_rope

Rope = str | Mapping[str, Any]

_DTYPES = ("float32", "bfloat16", "float16")


class Candidate:
    without_jordan = False
    attention = DENSE
    length_range = ALL_LENGTHS

    def __init__(self, name: str, rope: Rope, device: str, dtype: str, weights: int = 16) -> None:
        if dtype not in ("auto", *_DTYPES):
            raise ValueError(f"dtype must be one of auto, {', '.join(_DTYPES)}; got {dtype!r}.")
        self.name, self.device = name, _resolve_device(device)
        self.override = None if rope == STOCK else {"rope_type": rope} if isinstance(rope, str) else dict(rope)
        self.source = SavedModel(name)
        self.config, self.base, self.adapter = (
            self.source.load_config(self.override),
            self.source.base,
            self.source.adapter,
        )
        check_rotates(self.config, get_rope_parameters(self.config) or {})
        check_supports_chunked_prefill(self.config, [self.adapter] if self.adapter else [])
        if self.source.adapter_settings and self.override and not is_plugin_rope(get_rope_parameters(self.config)):
            raise ValueError(
                f"Adapter {name} was trained with an hf-rope-ext rope type and cannot run with rope={self.label}. "
                "Use the rope type it was trained with."
            )
        if dtype != "auto" or self.device == "cpu":  # most CPUs only emulate 16-bit matmuls
            self.config.dtype = getattr(torch, "float32" if dtype == "auto" else dtype)
        self.quantization = create_quantization_config(weights, self.config, self.config.dtype)
        if self.quantization:
            self.config.quantization_config = self.quantization  # so that `describe` counts the quantized size
        self.description = describe(self.config)

    @functools.cached_property
    def stock_length(self) -> int:
        """The length up to which it computes the same as the saved model without a plugin type, or 0."""
        saved_parameters = get_rope_parameters(self.source.load_config()) or {}
        # yarn-1M replaces a checkpoint's own frequency scaling, and the methods keep it.
        has_scaling = saved_parameters.get("rope_type", "default") != "default"
        equivalents = [{"rope_type": name} for name in list_untuned_types() if name != YARN_1M or not has_scaling]
        is_equivalent = not is_plugin_rope(saved_parameters) and self.override in (None, *equivalents)
        return self.description.native_length if is_equivalent else 0

    @property
    def rope_scaling(self) -> dict[str, Any] | None:
        """The `from_pretrained` argument that gives this candidate, or None if there is none or it needs none."""
        return None if self.without_jordan else self.override

    @property
    def label(self) -> str:
        """The run's label. A checkpoint saved with a plugin rope type is labeled with that type instead of `stock`."""
        rope_parameters = get_rope_parameters(self.config)
        name = rope_parameters["rope_type"] if is_plugin_rope(rope_parameters) or self.override else STOCK
        label_settings = get_type_settings({**rope_parameters, "rope_type": name}) | {
            key: value for key, value in (self.override or {}).items() if key != "type"
        }
        if self.without_jordan:
            return (
                format_label({key: label_settings[key] for key in label_settings if key not in ("gamma", "eta")}, False)
                + " (γ = η = 0)"
            )
        return format_label(label_settings, TUNED_WITH in rope_parameters)

    @property
    def is_jordan(self) -> bool:
        return self.description.settings["rope_type"] in JORDAN_TYPES

    def create_ablation(self) -> Self:
        """Return a copy of this candidate with γ = η = 0."""
        ablation = copy.copy(self)
        ablation.without_jordan, settings = True, self.description.settings | {"gamma": 0.0, "eta": 0.0}
        ablation.description = dataclasses.replace(self.description, settings=settings)
        return ablation

    @functools.cached_property
    def weight_bytes(self) -> int:
        """The size after the first forward, which exceeds the stored size if Transformers dequantizes the weights."""
        quantization, dtype = get_quantization_config(self.config), getattr(torch, self.description.dtype)
        if not get_dequantization_note(quantization, None if self.device == "cpu" else detect_compute_capability()):
            return self.description.weight_bytes
        return round(sum(get_parameter_bytes(build_meta_model(self.config), dtype, quantization, True).values()))

    def check_fits(self, token_count: int, bits: CacheBits = DEFAULT_CACHE_BITS) -> None:
        free_bytes_by_device = get_max_memory()
        if self.device == "auto":
            free_bytes = sum(size for device_key, size in free_bytes_by_device.items() if device_key != "cpu")
        else:
            device = torch.device(self.device)
            free_bytes = free_bytes_by_device.get(device.type, free_bytes_by_device.get(device.index or 0, 0))
        memory = dataclasses.replace(self.description.memory(token_count, bits), weights=self.weight_bytes)
        if memory.total > free_bytes:
            raise MemoryError(
                f"{token_count:,} tokens need {memory.weights / 2**30:,.1f} GiB of weights and "
                f"{memory.kv_cache / 2**30:,.1f} GiB of KV cache in {self.description.dtype}, but "
                f"{free_bytes / 2**30:,.1f} GiB is free on device={self.device}. "
                "Reduce lengths, quantize the KV cache, or use a device with more memory."
            )

    def check_loadable(self) -> None:
        check_quantizer_available(self.name, get_quantization_config(self.config), self.device)

    def load_tokenizer(self) -> Any:
        has_tokenizer = self.adapter is None or has_file(self.name, "tokenizer_config.json")
        try:
            tokenizer_source = self.source if has_tokenizer else self.base
            tokenizer = AutoTokenizer.from_pretrained(tokenizer_source.name, revision=tokenizer_source.revision)
        except ValueError as error:
            raise ValueError(
                f"Cannot load the tokenizer of {self.name}. Use a model directory that contains one. {error}"
            ) from error
        if not tokenizer("a", add_special_tokens=False)["input_ids"]:  # built from the config alone, with no vocabulary
            raise ValueError(f"{self.name} has no tokenizer. Save one in the model directory.")
        return tokenizer

    def load(self) -> Any:
        options = {"quantization_config": self.quantization} if self.quantization else {}
        model = load_model(
            self.source, self.override, dtype=getattr(torch, self.description.dtype), device_map=self.device, **options
        )
        if not self.without_jordan:
            return model
        for module in model.modules():
            if isinstance(module, JordanParameters):
                module.reset_parameters()
        return hf_rope_ext.apply(model, {"gamma": 0, "eta": 0})


def list_untuned_types() -> list[str]:
    """Return the rope types that extend a model's length without fine-tuning."""
    return [YARN_1M, *(method.rope_types[0] for method in METHODS if method.get_native_length_key("default"))]


def get_type_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that every label shows: `rope_type`, and `base_rope_type` if it is yarn-1M."""
    has_yarn_base = settings.get("base_rope_type") == YARN_1M != settings["rope_type"]
    return {"rope_type": settings["rope_type"]} | ({"base_rope_type": YARN_1M} if has_yarn_base else {})


def format_label(settings: Mapping[str, Any], learned: bool) -> str:
    parts = (
        str(value) if key in ("rope_type", "type") else f"{key}={json.dumps(value)}" for key, value in settings.items()
    )
    return " ".join(parts) + " (learned γ, η)" * learned


def _resolve_device(name: str) -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        return "auto" if accelerator else "cpu"
    available_devices = ["cpu"]
    if accelerator:
        available_devices += [
            accelerator.type,
            *(f"{accelerator.type}:{i}" for i in range(torch.accelerator.device_count())),
        ]
    if name not in available_devices:
        raise ValueError(f"device={name!r} is not available. Use one of: auto, {', '.join(available_devices)}.")
    return name
