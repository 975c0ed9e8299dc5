"""Enumerates the weights that a forward pass uses, which excludes those of inactive adapters."""

from collections.abc import Collection, Iterator

import torch
from peft.tuners._buffer_dict import BufferDict
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import nn

_BITSANDBYTES_SCALES = ("state.SCB", "weight.quant_state.absmax", "weight.quant_state.state2.absmax")


def get_tuner_layers(model: nn.Module) -> list[BaseTunerLayer]:
    return [module for module in model.modules() if isinstance(module, BaseTunerLayer)]


def get_active_adapters(tuner_layers: list[BaseTunerLayer]) -> list[str]:
    return sorted({name for layer in tuner_layers if not layer.disable_adapters for name in layer.active_adapters})


def get_adapter_scales(layer: BaseTunerLayer, adapters: Collection[str]) -> list[float]:
    scales = vars(layer).get("scaling")
    return [scales[name] for name in adapters if name in scales] if isinstance(scales, dict) else []


def iter_weights(root: nn.Module, adapters: Collection[str]) -> Iterator[tuple[nn.Module, str, torch.Tensor]]:
    """Yield each persistent tensor with its module and name. Saved checksums depend on the order.

    Not from `state_dict`, which makes bitsandbytes round a CPU's weights again.
    """
    stack, visited = [(root, False)], set()
    while stack:
        module, is_keyed_by_adapter = stack.pop()
        if module in visited:
            continue
        visited.add(module)
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            is_used = name in adapters or not is_keyed_by_adapter
            if tensor is not None and is_used and name not in module._non_persistent_buffers_set:
                yield module, name, tensor
        if "state" in vars(module) or hasattr(module._parameters.get("weight"), "quant_state"):
            for path in _BITSANDBYTES_SCALES:
                value: object = module
                for attribute in path.split("."):
                    value = getattr(value, attribute, None)
                if isinstance(value, torch.Tensor):
                    yield module, path, value
        has_adapters = isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)
        for name, child in reversed(module._modules.items()):
            if child is not None and (name in adapters or not is_keyed_by_adapter):
                stack.append((child, has_adapters and isinstance(child, nn.ModuleDict | nn.ParameterDict | BufferDict)))


def iter_inner_tensors(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Some libraries' quantized weights are wrappers around plain tensors."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), torch.Tensor):
                yield from iter_inner_tensors(inner)
    else:
        yield tensor
