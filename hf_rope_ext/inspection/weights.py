"""Estimates the size of a model's weights from its config."""

import copy
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)

from hf_rope_ext.config.families import get_family
from hf_rope_ext.config.layers import get_text_config

_HEAD, _EXPERTS = "lm_head", "experts"


@dataclass(frozen=True)
class _QuantizationScheme:
    """The storage format of a set of matrices. Patterns are regexes matching full components of a module name."""

    bits: float
    scale_bits: float
    group_size: int | None
    """The number of weights per scale. None means one scale per row."""
    skipped: Iterable[str] = (_HEAD,)
    included: Iterable[str] = (".*",)


def get_weight_bytes(config: PreTrainedConfig, dtype: torch.dtype, bits: Literal[16, 8, 4] | None = None) -> int:
    """Return the weights' size under the config's `quantization_config`.

    Args:
        config: The model's config.
        dtype: The dtype of unquantized weights.
        bits: If set, assume this bit width for every matrix except the embeddings and the LM head, with a 16-bit
            scale per 128 weights when `bits` < 16.
    """
    model = build_meta_model(config)
    if bits is None:
        return round(sum(get_parameter_bytes(model, dtype, get_quantization_config(config)).values()))
    return round(sum(_apply_schemes(model, dtype, [_QuantizationScheme(bits, 16 * (bits < 16), 128)]).values()))


def get_parameter_bytes(
    model: nn.Module, dtype: torch.dtype, quantization: Mapping[str, Any], dequantized: bool = False
) -> dict[str, float]:
    """Return each parameter's bytes, with its scales, under `quantization`.

    With `dequantized`, return the size after Transformers has converted the weights to `dtype`.
    """
    try:
        schemes = _parse_schemes(quantization) or []
        if dequantized:  # compressed-tensors keeps its scales, in `dtype`
            keeps_scales, bits = get_quant_method(quantization) == "compressed-tensors", 8 * dtype.itemsize
            schemes = [
                replace(scheme, bits=bits, scale_bits=max(bits, scheme.scale_bits))
                for scheme in schemes
                if keeps_scales
            ]
        return _apply_schemes(model, dtype, schemes)
    except (KeyError, TypeError, AttributeError, re.error) as error:
        raise ValueError(f"This config's quantization_config is invalid: {error!r}. Restore it.") from error


def _apply_schemes(model: nn.Module, dtype: torch.dtype, schemes: Iterable[_QuantizationScheme]) -> dict[str, float]:
    rules = [
        (compile_module_matcher(entry.included), compile_module_matcher(entry.skipped), entry) for entry in schemes
    ]
    parameter_bytes = {}
    for name, weight in model.named_parameters():
        module, weight_bits = name.rpartition(".")[0], 8.0 * dtype.itemsize
        if _is_matrix(model.get_submodule(module), name):
            candidate_bits = (
                entry.bits + entry.scale_bits / (entry.group_size or weight.shape[-1])
                for is_included, is_skipped, entry in rules
                if is_included(module) and not is_skipped(module)
            )
            weight_bits = next(candidate_bits, weight_bits)
        parameter_bytes[name] = weight_bits * weight.numel() / 8
    return parameter_bytes


def get_quant_method(quantization: Mapping[str, Any]) -> str:
    """Return `quant_method`, which older bitsandbytes checkpoints omit, or an empty string."""
    if quantization.get("load_in_4bit") or quantization.get("load_in_8bit"):
        return "bitsandbytes"
    method = quantization.get("quant_method") or ""
    return str(getattr(method, "value", method))


def get_quantization_config(config: PreTrainedConfig) -> Mapping[str, Any]:
    quantization = getattr(config, "quantization_config", None) or getattr(
        get_text_config(config), "quantization_config", None
    )
    return quantization.to_dict() if hasattr(quantization, "to_dict") else quantization or {}  # type: ignore[union-attr]


def is_quantization_supported(config: PreTrainedConfig) -> bool:
    """Return False for an unknown `quant_method`, whose weights are counted as unquantized."""
    return _parse_schemes(get_quantization_config(config)) is not None


def _parse_schemes(quantization: Mapping[str, Any]) -> list[_QuantizationScheme] | None:
    if not quantization or quantization.get("dequantize"):
        return []
    skipped = quantization.get("modules_to_not_convert") or quantization.get("ignored_layers") or ()
    match get_quant_method(quantization):
        case "bitsandbytes":
            return [_parse_bitsandbytes(quantization)]
        case "torchao":
            return _parse_torchao(quantization)
        case "fp8" | "fbgemm_fp8":
            rows, columns = quantization.get("weight_block_size") or (0, 0)
            return [_QuantizationScheme(8, 32, rows * columns or None, skipped or [_HEAD])]
        case "gptq" | "awq" as method:  # each group has a 16-bit scale and a zero point
            bits, group_size = quantization.get("bits", 4), max(quantization.get("group_size", 128), 0) or None
            skipped = [*skipped, *(key[2:] for key in quantization.get("dynamic") or () if key.startswith("-:"))]
            skipped += [] if quantization.get(_HEAD) else [_HEAD]
            skipped += ["visual", "vision_tower"] if method == "gptq" else []  # only the decoder is quantized
            return [_QuantizationScheme(bits, 16 + bits, group_size, skipped)]
        case "mxfp4":
            return [_QuantizationScheme(4, 8, 32, skipped, included=[_EXPERTS])]
        case "compressed-tensors":
            groups = [entry for entry in (quantization.get("config_groups") or {}).values() if entry.get("weights")]
            return [
                _parse_compressed_tensors(entry["weights"], entry["targets"], quantization.get("ignore") or ())
                for entry in groups
            ]
    return None


def _parse_bitsandbytes(quantization: Mapping[str, Any]) -> _QuantizationScheme:
    skip_modules = quantization.get("llm_int8_skip_modules")
    skipped = [*([_HEAD] if skip_modules is None else skip_modules), _EXPERTS]  # only nn.Linear is quantized
    if not quantization.get("load_in_4bit"):
        return _QuantizationScheme(8, 32, None, skipped)
    return _QuantizationScheme(4, 8 + 32 / 256 if quantization.get("bnb_4bit_use_double_quant") else 32, 64, skipped)


def _parse_torchao(quantization: Mapping[str, Any]) -> list[_QuantizationScheme] | None:
    quant_type, patterns = quantization.get("quant_type"), quantization.get("modules_to_not_convert")
    type_name = quant_type["default"]["_type"] if isinstance(quant_type, Mapping) else ""
    if not re.search("(Int8|Float8)Weight", type_name):
        return None
    # Its quantizer matches parameter names, so a pattern is a prefix unless it ends in ".weight".
    skipped = [
        pattern.removesuffix(".weight") if pattern.endswith(".weight") else f"^(?:{pattern})"
        for pattern in ([_HEAD] if patterns is None else patterns)
    ]
    return [_QuantizationScheme(8, 32 + 8, None, [*skipped, _EXPERTS])]  # each row has a scale and a zero point


def _parse_compressed_tensors(
    weights: Mapping[str, Any], targets: Iterable[str], ignored: Iterable[str]
) -> _QuantizationScheme:
    def to_patterns(names: Iterable[str]) -> list[str]:
        return [
            f"^{name[3:]}.*" if name.startswith("re:") else ".*" if name == "Linear" else re.escape(name)
            for name in names
        ]

    bits = weights["num_bits"]
    rows, columns = weights.get("block_structure") or (1, weights.get("group_size") or 0)
    scale_bits = 8 if (weights.get("type"), bits) == ("float", 4) else 16 + bits * (not weights.get("symmetric", True))
    return _QuantizationScheme(
        bits, scale_bits, max(rows * columns, 0) or None, to_patterns(ignored), to_patterns(targets)
    )


def compile_module_matcher(patterns: Iterable[str]) -> Callable[[str], object]:
    alternatives = "|".join(f"(?:{entry})" for entry in patterns) or "(?!)"
    return re.compile(rf"(?:^|\.)(?:{alternatives})(?:(?<=\.)|\.|$)").search


def _is_matrix(module: nn.Module, name: str) -> bool:
    """Return whether `name` is a linear layer's weight, or the fused weight of a layer's experts."""
    return not name.endswith("bias") and (isinstance(module, nn.Linear) or name.split(".")[-2] == _EXPERTS)


def build_meta_model(config: PreTrainedConfig) -> PreTrainedModel:
    text_only = get_text_config(config) is config
    build: Callable[[PreTrainedConfig], PreTrainedModel]
    if text_only and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        build = get_family(config).decoder  # these text decoders have no class with an LM head
    else:
        build = (AutoModelForCausalLM if text_only else AutoModelForImageTextToText).from_config
    config = copy.deepcopy(config)
    config._attn_implementation = "eager"
    try:
        with torch.device("meta"):
            return build(config)
    except (KeyError, ZeroDivisionError, RuntimeError) as error:
        raise ValueError(f"Transformers cannot build a model from this config: {error!r}. Restore it.") from error
