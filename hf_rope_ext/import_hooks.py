"""The hooks that detect a plugin rope type and activate all other hooks. docs/internals/hooks.md explains each one.

Each is installed when its library is imported, and imports its implementation only for a model that needs it.
"""

import functools
import importlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from hf_rope_ext.adapters import record
from hf_rope_ext.config import edits
from hf_rope_ext.config import hooks as config_hooks
from hf_rope_ext.config.families import FAMILIES, Family, find_family
from hf_rope_ext.config.fields import get_rope_parameters
from hf_rope_ext.integrations import sentence_transformers, tokenizer_limits
from hf_rope_ext.methods.jordan.settings import JORDAN
from hf_rope_ext.settings.registry import ROPE_TYPES, is_plugin_rope
from hf_rope_ext.sparse_prefill import registration
from hf_rope_ext.utils import patching
from hf_rope_ext.utils.patching import Call, Hook, install_on_activation, install_on_import

if TYPE_CHECKING:
    from peft import PeftConfig, PeftModel
    from transformers import PreTrainedConfig, PreTrainedModel, Trainer


@functools.cache
def register_import_hooks() -> None:
    install_on_activation(_get_lazy_hooks)
    install_on_import("transformers.modeling_rope_utils", _register_rope_types)
    install_on_import("transformers.configuration_utils", config_hooks.get_hooks)
    install_on_import("transformers.modeling_utils", _get_model_hooks)
    install_on_import("transformers.modeling_utils", registration.get_hooks)
    install_on_import("transformers.cli.serving.model_manager", registration.get_server_hooks)
    install_on_import("transformers.pipelines.base", tokenizer_limits.get_pipeline_hooks)
    install_on_import("transformers.trainer", _get_trainer_hooks)
    install_on_import("peft.peft_model", _get_peft_hooks)
    install_on_import("sentence_transformers", sentence_transformers.get_hooks)
    for family in FAMILIES:
        install_on_import(family.get_module_name("configuration"), functools.partial(_get_config_class_hooks, family))
        install_on_import(family.get_module_name("modeling"), functools.partial(_get_rotary_hooks, family))


def _get_lazy_hooks() -> Iterator[Hook]:
    from hf_rope_ext.adapters import injection, operations, removal
    from hf_rope_ext.checkpoints import model_cards
    from hf_rope_ext.generation import hooks as generation_hooks
    from hf_rope_ext.methods.jordan import offload, peft_state, sharding
    from hf_rope_ext.training import parallel

    for module in (
        generation_hooks,
        model_cards,
        record,
        injection,
        removal,
        operations,
        parallel,
        peft_state,
        offload,
        sharding,
        tokenizer_limits,
    ):
        yield from module.get_hooks()


def _register_rope_types() -> list[Hook]:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RotaryEmbeddingConfigMixin

    for name in ROPE_TYPES:
        ROPE_INIT_FUNCTIONS[name] = _init_rope_parameters
        setattr(RotaryEmbeddingConfigMixin, f"_validate_{name}_rope_parameters", edits.validate_config)
    return []


def _init_rope_parameters(*args: Any, **kwargs: Any) -> Any:
    from hf_rope_ext.modeling.frequencies import init_rope_parameters

    return init_rope_parameters(*args, **kwargs)


def _get_config_class_hooks(family: Family) -> Iterator[Hook]:
    for name in family.config_classes:
        config_class = getattr(importlib.import_module(family.get_module_name("configuration")), name)
        yield Hook(config_class, config_class.__setattr__, edits.assign_field)


def _get_rotary_hooks(family: Family) -> Iterator[Hook]:
    from hf_rope_ext.modeling import upstream_rotary

    return upstream_rotary.get_hooks(family)


def _is_plugin_in_use(model: object) -> bool:
    config: Any = getattr(model, "config", None)
    return patching.is_active or (hasattr(config, "model_type") and is_plugin_rope(get_rope_parameters(config)))


def _get_model_hooks() -> Iterator[Hook]:
    from transformers.modeling_utils import PreTrainedModel, convert_and_load_state_dict_in_model

    yield Hook(PreTrainedModel, PreTrainedModel.__init__, _construct_model)
    yield Hook(PreTrainedModel, PreTrainedModel.save_pretrained, _save_model)
    yield Hook(None, convert_and_load_state_dict_in_model, _load_state_dict)
    yield Hook(PreTrainedModel, PreTrainedModel.load_adapter, _load_into_transformers)


def _construct_model(call: Call, model: "PreTrainedModel", config: "PreTrainedConfig", /) -> None:
    if hasattr(config, "model_type"):
        edits.prepare_for_model(config)
        if is_plugin_rope(get_rope_parameters(config)):
            patching.activate_hooks()
            from hf_rope_ext.modeling.install import finish_construction

            vars(model)["post_init"] = functools.partial(finish_construction, model)
    call()


def _save_model(call: Call, model: "PreTrainedModel", /, state_dict: Any) -> Any:
    if _is_plugin_in_use(model):
        from hf_rope_ext.adapters.configs import sync_adapter_configs
        from hf_rope_ext.methods.jordan.checkpoints import record_tuning
        from hf_rope_ext.modeling.install import check_config_matches_model

        check_config_matches_model(model)
        record_tuning(model, state_dict)
        sync_adapter_configs(model)
    return call()


def _load_state_dict(
    call: Call, model: "PreTrainedModel", state_dict: Any, load_config: Any, disk_offload_index: Any
) -> Any:
    if not (patching.is_active or any(f".{JORDAN}." in key for key in state_dict)):
        return call()
    from hf_rope_ext.checkpoints.loading import load_checkpoint

    return load_checkpoint(call, model, state_dict, load_config, disk_offload_index)


def _load_into_transformers(
    call: Call, model: "PreTrainedModel", /, peft_model_id: Any, adapter_name: Any, peft_config: "PeftConfig | None"
) -> Any:
    arguments = call.named
    options = (
        arguments
        | dict(getattr(arguments.get("load_config"), "download_kwargs", {}))
        | (arguments.get("adapter_kwargs") or {})
    )
    saved_config = record.read_adapter_config(peft_model_id, options) if find_family(model.config) else None
    if not (patching.is_active or record.get_record(saved_config) or record.get_record(peft_config)):
        return call()
    from hf_rope_ext.adapters.loading import load_into_transformers

    return load_into_transformers(call, model, peft_model_id, adapter_name or "default", saved_config, peft_config)


def _get_peft_hooks() -> Iterator[Hook]:
    from peft.config import PeftConfigMixin
    from peft.peft_model import PeftModel

    yield Hook(PeftConfigMixin, PeftConfigMixin.from_json_file, record.load_config_json)
    yield Hook(PeftModel, PeftModel.load_adapter, _load_into_peft)


def _load_into_peft(call: Call, model: "PeftModel", /, model_id: Any, adapter_name: str) -> Any:
    saved_config = (
        record.read_adapter_config(model_id, call.named)
        if patching.is_active or find_family(getattr(model, "config", None))
        else None
    )
    if not (patching.is_active or record.get_record(saved_config)):
        return call()
    from hf_rope_ext.adapters.loading import load_into_peft

    return load_into_peft(call, model, model_id, adapter_name, saved_config)


def _get_trainer_hooks() -> Iterator[Hook]:
    from transformers.trainer import Trainer

    yield Hook(Trainer, Trainer.__init__, _construct_trainer)
    yield Hook(Trainer, Trainer._load_from_checkpoint, _resume_from_checkpoint)


def _construct_trainer(call: Call, trainer: "Trainer", /) -> None:
    call()
    if _is_plugin_in_use(trainer.model):
        from hf_rope_ext.training.trainer import prepare_trainer

        prepare_trainer(trainer)


def _resume_from_checkpoint(call: Call, trainer: "Trainer", checkpoint_directory: str, /) -> Any:
    if find_family(getattr(trainer.model, "config", None)) or patching.is_active:
        from hf_rope_ext.training.resume import resume_settings

        resume_settings(trainer, checkpoint_directory)
    return call()
