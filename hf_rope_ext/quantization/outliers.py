"""Predicts outlier dims in a layer's keys from its weights, so that the prediction is the same for every text."""

import contextlib

import torch
from accelerate.utils import align_module_device
from torch import nn

# An unbiased key dim has a standard deviation of about 1, so it stays within this bound.
_UNBIASED_PEAK = 4.0
# The largest peak, relative to a typical dim's, that 4 bits tolerate. docs/results/quality.md has the measurements.
_MAX_PEAK_RATIO = 3.0


def has_key_outliers(attention: nn.Module, head_dim: int, zero_centered_norm: bool) -> bool:
    """Whether the key bias or the key norm's weight makes a dim too large to share a 4-bit scale with others.

    It is also true if either has no data, as on the meta device or under ZeRO-3.
    """
    norm = getattr(attention, "k_norm", None) or getattr(attention, "k_layernorm", None)
    bias, weight = _read_parameter(getattr(attention, "k_proj", None), "bias"), _read_parameter(norm, "weight")
    if any(x is not None and (x.is_meta or not x.numel()) for x in (bias, weight)):
        return True
    gain = torch.ones(1, 1, device="cpu") if weight is None else (weight + zero_centered_norm).view(-1, head_dim).abs()
    peak = gain if bias is None else gain * (1 + bias.view(-1, head_dim).abs() / _UNBIASED_PEAK)
    return bool((peak > _MAX_PEAK_RATIO * gain.median(1, keepdim=True).values).any())


def _read_parameter(module: nn.Module | None, name: str) -> torch.Tensor | None:
    """Return it in fp32 on the CPU, even if it is offloaded or sharded."""
    if module is None or getattr(module, name, None) is None:
        return None
    with contextlib.ExitStack() as stack:
        for submodule in module.modules():  # an adapter wraps the module that holds the parameter
            stack.enter_context(align_module_device(submodule))
        parameter = getattr(module, name).detach()
        if hasattr(parameter, "full_tensor"):
            parameter = parameter.full_tensor()
        return parameter if parameter.is_meta else parameter.to("cpu", torch.float32)
