"""Rejects unsupported distributed training modes."""

from collections.abc import Iterator
from typing import Any

from accelerate import Accelerator

from hf_rope_ext.methods.jordan.settings import get_jordan_settings
from hf_rope_ext.methods.jordan.sharding import check_distributed_type, restore_precision
from hf_rope_ext.modeling.lookup import get_active_settings
from hf_rope_ext.modeling.sequence_shard import create_sequence_parallel_error
from hf_rope_ext.utils.patching import Call, Hook


def get_hooks() -> Iterator[Hook]:
    yield Hook(Accelerator, Accelerator.prepare, _prepare_models)


def _prepare_models(call: Call, accelerator: Accelerator, /) -> Any:
    for model in call.args[1:]:
        if (settings := get_active_settings(model)) is None:
            continue
        parallelism = getattr(accelerator, "parallelism_config", None)
        if getattr(parallelism, "sp_size", 1) > 1:
            raise ValueError(
                f"{settings.rope_type} does not support DeepSpeed's sequence parallelism (sp_size > 1): each rank "
                "would attend to only its own shard of the sequence. Set cp_size instead, with FSDP2."
            )
        if getattr(parallelism, "cp_size", 1) > 1 and "_prepare_cp" not in vars(
            accelerator
        ):  # see sequence_parallel.py
            raise create_sequence_parallel_error("in a custom training loop. Pass the model to Trainer or SFTTrainer")
        if get_jordan_settings(settings):
            check_distributed_type(accelerator, settings.rope_type)
            restore_precision(model)
    return call()
