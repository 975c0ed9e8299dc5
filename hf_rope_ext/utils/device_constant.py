"""Constant tensors with a cached copy on each device."""

import torch


class DeviceConstant:
    """Used instead of a module buffer, which casts, meta initialization, offloading and sharding all modify."""

    def __init__(self, value: torch.Tensor) -> None:
        self.value = value
        self._copies: dict[torch.device, torch.Tensor] = {}

    def get_on_device(self, device: torch.device) -> torch.Tensor:
        if device.type == "cpu":
            return self.value
        if device not in self._copies:
            if torch.compiler.is_compiling():
                return self.value.to(device)
            with torch.inference_mode(False):  # autograd cannot save an inference tensor in a later training step
                self._copies[device] = self.value.to(device)
        return self._copies[device]
