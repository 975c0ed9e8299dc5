"""The packages and the hardware that Transformers needs to run a checkpoint."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_rope_ext.config.layers import get_text_config
from hf_rope_ext.inspection.weights import compile_module_matcher, get_quant_method

ComputeCapability = tuple[int, int]

# An A100's, which has no FP8 kernels, so that a plan for an unknown GPU does not depend on them.
DEFAULT_COMPUTE_CAPABILITY = (8, 0)
# The first release whose skip lists match whole components of a module name.
SKIP_LIST_REQUIREMENT = "transformers>=5.21"

_MIN_COMPUTE_CAPABILITIES = {"fp8": (8, 9), "mxfp4": (7, 5)}
_QUANTIZER_PACKAGES = {
    "awq": ["gptqmodel"],
    "bitsandbytes": ["bitsandbytes"],
    "compressed-tensors": ["compressed-tensors"],
    "fbgemm_fp8": ["fbgemm-gpu-genai"],
    "gptq": ["gptqmodel", "optimum"],
    "torchao": ["torchao"],
}


def detect_compute_capability() -> ComputeCapability:
    """Return the lowest compute capability of this machine's GPUs, or the default if it has none."""
    capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    return min(capabilities, default=DEFAULT_COMPUTE_CAPABILITY)


def get_dequantization_note(quantization: Mapping[str, Any], capability: ComputeCapability | None) -> str | None:
    """Return why Transformers dequantizes these weights, or None if it does not. `capability` is None for a CPU."""
    method = get_quant_method(quantization)
    if method == "compressed-tensors":
        return (
            "Transformers decompresses compressed-tensors weights at the first forward, so they are counted "
            "decompressed. To use less memory, run inspect on the unquantized checkpoint, which is quantized on load."
        )
    if (minimum := _MIN_COMPUTE_CAPABILITIES.get(method)) is None or (capability and capability >= minimum):
        return None
    if capability is None:
        return f"Transformers dequantizes {method} weights on a CPU, so they are counted dequantized."
    return (
        f"Transformers dequantizes {method} weights below compute capability {minimum[0]}.{minimum[1]}, and this plan "
        f"is for {capability[0]}.{capability[1]}, so they are counted dequantized. For a newer GPU, pass "
        "--compute-capability, such as 9.0 for an H100."
    )


def list_required_packages(model: PreTrainedModel, quantization: Mapping[str, Any], cpu: bool) -> list[str]:
    """Return the pip requirements, beyond this package's, to run `model` with `quantization`."""
    method = get_quant_method(quantization)
    packages = list(_QUANTIZER_PACKAGES.get(method, ()))
    if not cpu and method in _MIN_COMPUTE_CAPABILITIES:
        packages.append("transformers[kernels]")  # the extra pins the versions that Transformers accepts
    if not cpu and getattr(get_text_config(model.config), "linear_num_value_heads", None):
        packages.append("flash-linear-attention")  # without it, DeltaNet runs Transformers' slow PyTorch fallback
    return packages + [SKIP_LIST_REQUIREMENT] * bool(find_prefix_skipped_modules(model, quantization))


def find_prefix_skipped_modules(model: nn.Module, quantization: Mapping[str, Any]) -> list[str]:
    """Return the quantized layers that older Transformers skip by prefix, as `mlp.gate` does `mlp.gate_proj`."""
    patterns = quantization.get("modules_to_not_convert")
    if not patterns or get_quant_method(quantization) not in ("fp8", "fbgemm_fp8", "awq"):
        return []
    has_prefix = re.compile("|".join(f"(?:{pattern})" for pattern in patterns)).match
    is_skipped = compile_module_matcher(patterns)
    linear_names = (name for name, module in model.named_modules() if isinstance(module, nn.Linear))
    return [name for name in linear_names if has_prefix(name) and not is_skipped(name)]
