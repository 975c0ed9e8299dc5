"""Keeps γ and η in fp32 under libraries that shard or cast a model's weights."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import load_fsdp_model
from torch import nn

from hf_rope_ext.methods.jordan.metadata import METADATA_NAME
from hf_rope_ext.methods.jordan.parameters import allow_missing_metadata, iter_jordan_modules
from hf_rope_ext.utils.patching import Call, Hook


def get_hooks() -> Iterator[Hook]:
    if torch.distributed.is_available():
        from torch.distributed.fsdp import fully_shard

        yield Hook(None, fully_shard, _fully_shard)
        yield Hook(None, load_fsdp_model, _load_shards)


def _fully_shard(call: Call, module: nn.Module | list[nn.Module], /) -> Any:
    """Give γ and η a separate FSDP group: a shared one would round them to `param_dtype` or fail its dtype check."""
    from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy

    options = call.kwargs
    ignored = options.get("ignored_params") or ()
    group_options = {key: options[key] for key in ("mesh", "offload_policy") if key in options}
    for root in module if isinstance(module, list) else [module]:
        for jordan in list(iter_jordan_modules(root)):
            managed_parameters = [parameter for parameter in jordan.parameters() if parameter not in ignored]
            if managed_parameters and jordan is not root and not isinstance(jordan, FSDPModule):
                call.original(jordan, **group_options, mp_policy=MixedPrecisionPolicy(cast_forward_inputs=False))
    return call()


def _load_shards(call: Call, model: nn.Module, input_dir: str) -> Any:
    """Skip the metadata key if the checkpoint predates format 3, since the loader requires every key of the model."""
    from torch.distributed.checkpoint import FileSystemReader

    modules = list(iter_jordan_modules(model))
    directories = (path for path in (Path(input_dir), *Path(input_dir).glob("pytorch_model_fsdp*")) if modules)
    readers = [FileSystemReader(path) for path in directories if (path / ".metadata").is_file()]
    if not readers or any(
        key.endswith(METADATA_NAME) for reader in readers for key in reader.read_metadata().state_dict_metadata
    ):
        return call()
    allow_missing_metadata(model)
    for module in modules:
        module._non_persistent_buffers_set.add(METADATA_NAME)
    try:
        return call()
    finally:
        for module in modules:
            module._non_persistent_buffers_set.discard(METADATA_NAME)


def check_distributed_type(accelerator: Accelerator, rope_type: str) -> None:
    mode = accelerator.distributed_type.value
    if mode in ("DEEPSPEED", "MEGATRON_LM") or (mode == "FSDP" and not accelerator.is_fsdp2):
        raise ValueError(
            f"{rope_type} keeps γ and η in fp32, and {'FSDP1' if mode == 'FSDP' else mode} would flatten "
            "and round them with the other weights. Use FSDP2 (fsdp_version: 2), DDP or tensor parallelism."
        )


def restore_precision(model: nn.Module) -> None:
    """Cast the offsets back to fp32. QLoRA recipes assign to every trainable tensor's `.data`, bypassing `_apply`."""
    for module in iter_jordan_modules(model):
        for parameter in module.parameters():
            if parameter.dtype != torch.float32:
                parameter.data = parameter.data.float()
