"""Counts adapter switches and optimizer steps.

A reverted switch leaves no trace in the model, and a fused optimizer step increments no version counter.
"""

import collections
import functools
from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from hf_rope_ext.modeling.weights import get_tuner_layers
from hf_rope_ext.utils import patching
from hf_rope_ext.utils.patching import Call, Hook

_COUNT_ATTRIBUTE = "_rope_ext_switch_count"
# Keyed by id, since `torch.utils.swap_tensors` rejects a tensor that has a weak reference. A reused id is harmless,
# because counts are only compared for equality.
_STEP_COUNTS: collections.Counter[int] = collections.Counter()
_change_count = 0


@functools.cache
def install_change_counters() -> None:
    patching.install_hooks(_get_hooks)
    register_optimizer_step_post_hook(_count_optimizer_step)


def get_change_count() -> int:
    """Return the number of adapter switches and optimizer steps of all models in this process."""
    return _change_count


def get_step_count(parameter: torch.Tensor) -> int:
    return _STEP_COUNTS[id(parameter)]


class AdapterSwitchMonitor:
    """Counts the switches in `model` from its construction on."""

    def __init__(self, model: nn.Module) -> None:
        self._layers = get_tuner_layers(model)
        install_change_counters()
        self._initial_count = self._get_count()

    def has_switched(self) -> bool:
        return self._get_count() != self._initial_count

    def _get_count(self) -> int:
        return sum(vars(layer).get(_COUNT_ATTRIBUTE, 0) for layer in self._layers)


def _get_hooks() -> Iterator[Hook]:
    yield Hook(BaseTunerLayer, BaseTunerLayer.enable_adapters, _count_switch)
    yield Hook(BaseTunerLayer, BaseTunerLayer.set_adapter, _count_switch)


def _count_switch(call: Call, layer: BaseTunerLayer, /) -> Any:
    global _change_count
    if not torch.compiler.is_compiling():  # a graph would guard on the counts, and recompile at each call
        _change_count += 1
        vars(layer)[_COUNT_ATTRIBUTE] = vars(layer).get(_COUNT_ATTRIBUTE, 0) + 1
    return call()


def _count_optimizer_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    global _change_count
    if torch.compiler.is_compiling():  # a compiled step increments the version counters
        return
    _change_count += 1
    for group in optimizer.param_groups:
        _STEP_COUNTS.update(id(parameter) for parameter in group["params"] if parameter.grad is not None)
