"""Selects the active adapter's γ and η in each layer."""

from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import ModulesToSaveWrapper
from torch import nn

from hf_rope_ext.methods.jordan.parameters import JordanParameters
from hf_rope_ext.methods.jordan.settings import JORDAN


class AdapterOffsets(ModulesToSaveWrapper):
    """Holds each adapter's copy. Reads the enabled and merged state from tuner layers, as PEFT may not set it here."""

    tuner_layers: dict[str, BaseTunerLayer]
    """One tuner layer per adapter name."""

    def get_active_module(self) -> JordanParameters:
        tuner_layer = next(iter(self.tuner_layers.values()), None)
        if self.disable_adapters and tuner_layer is not None and not tuner_layer.disable_adapters:
            self.enable_adapters(True)  # Transformers disables this module but re-enables only tuner layers
        if self.disable_adapters:
            return self.original_module
        if len(merged := self.get_merged_adapters()) > 1:
            raise ValueError(f"The merged adapters {merged} each have their own γ and η. Merge one at a time.")
        return self._get_adapter_module(next(iter(merged or self.active_adapters), None))

    def get_merged_adapters(self) -> list[str]:
        return [name for name, layer in self.tuner_layers.items() if name in layer.merged_adapters]

    def forward(self, hidden_states: torch.Tensor, adapter_names: list[str] | None = None) -> tuple[torch.Tensor, ...]:
        """Return (γ, η). With `adapter_names`, one per sequence, they get a leading batch dimension."""
        active = self.get_active_module()
        if adapter_names is None or self.disable_adapters:
            return active(hidden_states)
        per_sequence = [self._get_adapter_module(name)(hidden_states) for name in adapter_names]
        return tuple(map(torch.stack, zip(*per_sequence, strict=True)))

    def _get_adapter_module(self, name: str | None) -> Any:
        return self.modules_to_save[name] if name in self.modules_to_save else self.original_module


def track_adapter(model: nn.Module, name: str, source_name: str | None = None) -> None:
    """Call after PEFT creates the adapter's copies. They are initialized from the adapter `source_name`, if given."""
    layers = (module for module in model.modules() if isinstance(module, BaseTunerLayer))
    tuner_layer = next((layer for layer in layers if any(name in key.split(".") for key in layer.state_dict())), None)
    for module in model.modules():
        if isinstance(module, ModulesToSaveWrapper) and isinstance(module.original_module, JordanParameters):
            module.__class__ = AdapterOffsets
            vars(module).setdefault("tuner_layers", {}).update({} if tuner_layer is None else {name: tuner_layer})
            if source_name is not None:
                module.modules_to_save[name].load_state_dict(module.modules_to_save[source_name].state_dict())


def check_merged_adapters_kept(model: nn.Module, kept_names: list[str]) -> None:
    wrapper = next((module for module in model.modules() if isinstance(module, AdapterOffsets)), None)
    if wrapper is not None and (
        dropped_names := [name for name in wrapper.get_merged_adapters() if name not in kept_names]
    ):
        raise ValueError(
            f"Unloading would keep the weights of the merged adapter {dropped_names[0]!r} and drop its γ and η. Call "
            "unmerge_adapter first, then merge_and_unload to keep both, or unload to keep neither."
        )


def unwrap_offsets(model: nn.Module, kept_names: list[str]) -> None:
    """Remove the wrappers, for tuners that unload only their own layers."""
    for layer in list(model.modules()):
        if isinstance(wrapper := layer._modules.get(JORDAN), AdapterOffsets):
            layer.jordan = wrapper._get_adapter_module(next(iter(kept_names), None))
