"""Excludes γ and η from offloading: they are a few hundred bytes, and no upstream or PEFT offload index lists them."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from accelerate.hooks import attach_align_device_hook
from accelerate.utils import set_module_tensor_to_device
from torch import nn
from transformers import PreTrainedModel

from hf_rope_ext.methods.jordan.parameters import JordanParameters
from hf_rope_ext.utils.patching import Call, Hook


def get_hooks() -> Iterator[Hook]:
    yield Hook(None, attach_align_device_hook, _skip_offload_hook)


def _skip_offload_hook(call: Call, module: nn.Module, execution_device: Any) -> None:
    if not isinstance(module, JordanParameters):
        call()
    elif module.gamma_offset.is_meta or module.eta_offset.is_meta:
        raise ValueError(
            "accelerate's loader left γ and η on the meta device or on disk. Load the model with from_pretrained, "
            "which also accepts device_map and offload_folder."
        )
    elif isinstance(execution_device, int | str | torch.device):
        module.to(execution_device)


@contextlib.contextmanager
def exclude_from_disk_offload(
    model: PreTrainedModel, offsets: Mapping[str, torch.Tensor], index: dict[str, Any] | None
) -> Iterator[None]:
    """Wrap Transformers' loader, which leaves a tensor on the meta device if the disk `index` lists it."""
    if index is None:
        yield
        return
    index.update({key: {} for key in offsets})
    yield
    for key, value in offsets.items():
        del index[key]
        if model.get_parameter_or_buffer(key).is_meta:
            set_module_tensor_to_device(model, key, "cpu", value.clone())
            model.get_parameter_or_buffer(key)._is_hf_initialized = True
