"""The vLLM plugin. docs/internals/hooks.md gives each hook's reason.

vLLM calls `register` in each of its processes. The hooks are installed as their modules are imported, and do not change
upstream models.
"""

from collections.abc import Iterator
from typing import Any

from hf_rope_ext.integrations.vllm import adapters, options
from hf_rope_ext.utils.patching import Call, Hook, install_on_import


def register() -> None:
    install_on_import("vllm.config.model", _get_model_config_hooks)
    install_on_import("vllm.config.vllm", _get_engine_config_hooks)
    install_on_import("vllm.model_executor.model_loader.utils", _get_loader_hooks)
    install_on_import("vllm.lora.worker_manager", _get_lora_hooks)


def _get_model_config_hooks() -> Iterator[Hook]:
    from vllm.config.model import ModelConfig

    yield Hook(ModelConfig, ModelConfig._update_nested, options.apply_nested_override)
    yield Hook(ModelConfig, ModelConfig.get_and_verify_max_len, options.configure_model)


def _get_engine_config_hooks() -> Iterator[Hook]:
    from vllm.config.vllm import VllmConfig

    yield Hook(VllmConfig, VllmConfig.try_verify_and_update_config, options.configure_engine)


def _get_loader_hooks() -> Iterator[Hook]:
    from vllm.model_executor.model_loader.utils import initialize_model

    yield Hook(None, initialize_model, _initialize_model)


def _initialize_model(call: Call, vllm_config: Any, model_config: Any) -> Any:
    settings = options.get_served_settings((model_config or vllm_config.model_config).hf_config)
    if settings is None:
        return call()
    from hf_rope_ext.integrations.vllm.model import construct_model

    return construct_model(call, vllm_config, settings)


def _get_lora_hooks() -> Iterator[Hook]:
    from vllm.lora.worker_manager import WorkerLoRAManager

    yield Hook(WorkerLoRAManager, WorkerLoRAManager._load_adapter, adapters.load_adapter)
