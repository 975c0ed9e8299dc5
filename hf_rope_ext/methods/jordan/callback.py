"""Logs γ and η statistics in Trainer."""

from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_rope_ext.methods.jordan.settings import get_jordan_settings
from hf_rope_ext.methods.jordan.values import jordan_values
from hf_rope_ext.modeling.lookup import get_active_settings


class JordanCallback(TrainerCallback):
    """Adds statistics of γ and η, in units of 1/`length_scale`, to each training log. Trainer gets it automatically."""

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        model: Any = None,
        logs: Any = None,
        **_: Any,
    ) -> None:
        jordan = get_jordan_settings(get_active_settings(model))
        if jordan is None or "loss" not in (logs or {}):
            return
        gamma, eta = (values * jordan.length_scale for values in _stack_layer_values(model))
        summary = {
            "jordan/gamma_mean": float(gamma.mean()),
            "jordan/gamma_max": float(gamma.max()),
            "jordan/eta_abs_mean": float(eta.abs().mean()),
            "jordan/eta_abs_max": float(eta.abs().max()),
        }
        logs.update(summary)
        state.log_history[-1].update(summary)


def _stack_layer_values(model: nn.Module) -> list[torch.Tensor]:
    """Return γ and η, each of shape (layers, kv_heads, blocks)."""
    by_layer = jordan_values(model).values()
    return [torch.stack([value.cpu() for value in values]) for values in zip(*by_layer, strict=True)]
