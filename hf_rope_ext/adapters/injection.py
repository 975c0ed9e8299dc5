"""Hooks for adding an adapter to a model. Their rope settings must match."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from peft import AdaptionPromptModel, PeftConfig, PeftModel
from peft.tuners.tuners_utils import BaseTuner
from torch import nn

from hf_rope_ext.adapters.adoption import adopt_adapter_settings, get_pre_adapter_state, release_adapter_settings
from hf_rope_ext.adapters.configs import check_tuner, copy_peft_config, record_settings
from hf_rope_ext.adapters.record import COPIES, RECORD, get_record, has_offsets
from hf_rope_ext.adapters.removal import patch_tuner_unload
from hf_rope_ext.methods.jordan.peft_wrapper import track_adapter
from hf_rope_ext.modeling.install import check_config_matches_model
from hf_rope_ext.modeling.lookup import get_active_settings
from hf_rope_ext.utils.patching import Call, Hook


def get_hooks() -> Iterator[Hook]:
    yield Hook(BaseTuner, BaseTuner.inject_adapter, _inject_adapter)
    yield Hook(PeftModel, PeftModel.add_adapter, _add_prompt_adapter)
    yield Hook(AdaptionPromptModel, AdaptionPromptModel.add_adapter, _add_adaption_prompt)


def _inject_adapter(call: Call, tuner: BaseTuner, /, model: nn.Module, adapter_name: str) -> None:
    configs = tuner.peft_config
    other_configs = {
        name: config for name, config in (vars(model).get("peft_config") or {}).items() if name != adapter_name
    }
    user_config = configs[adapter_name]
    # TRL's reference adapters and some PEFT utilities are created from another adapter's config.
    source_names = (
        name
        for name, other in other_configs.items()
        if has_offsets(other) and get_record(other) is get_record(user_config)
    )
    source_name = next(source_names, None)
    with _register_adapter(model, adapter_name, user_config, other_configs, configs) as config:
        if source_name is not None and not hasattr(user_config, RECORD):
            raise ValueError(
                f"The config of adapter {adapter_name!r} was derived from that of {source_name!r}, as by "
                "add_weighted_adapter, which would drop the adapters' γ and η. Use one adapter at a time, or train "
                'them with "learn": [] in rope_scaling.'
            )
        check_tuner(model, tuner, config)
        configs[adapter_name] = config
        call()
    if has_offsets(config):
        track_adapter(model, adapter_name, source_name)
    if get_record(config):
        patch_tuner_unload(tuner)


def _add_prompt_adapter(call: Call, model: PeftModel, /, adapter_name: str, peft_config: PeftConfig) -> None:
    """Handle prompt-learning methods, which add no layers and so never reach `_inject_adapter`."""
    if not peft_config.is_prompt_learning or adapter_name in model.peft_config:
        return call()
    with _register_adapter(model.base_model, adapter_name, peft_config, model.peft_config, model.peft_config) as config:
        return call(peft_config=config)


def _add_adaption_prompt(call: Call, tuner: AdaptionPromptModel, /, adapter_name: str, config: PeftConfig) -> None:
    """Handle the only tuner that is not a `BaseTuner`. Its constructor adds the first adapter."""
    if adapter_name in tuner.peft_config:
        return call()
    with _register_adapter(tuner.model, adapter_name, config, tuner.peft_config, tuner.peft_config) as checked_config:
        return call(config=checked_config)


@contextlib.contextmanager
def _register_adapter(
    model: nn.Module,
    name: str,
    config: PeftConfig,
    other_configs: Mapping[str, PeftConfig],
    configs: dict[str, Any],
) -> Iterator[PeftConfig]:
    """Apply the adapter's settings, if any, to the model and yield the config to use. Roll back on an exception."""
    if get_record(config) is None and get_active_settings(model) is None:
        check_config_matches_model(model)
        yield copy_peft_config(config) if hasattr(config, COPIES) else config
        return
    try:
        if record := get_record(config):
            adopt_adapter_settings(model, record, other_configs)
        check_config_matches_model(model)
        if pre_adapter_state := get_pre_adapter_state(model):
            pre_adapter_state.adapters.add(name)
        config_copy, settings = copy_peft_config(config), get_active_settings(model)
        assert settings is not None
        record_settings(model, config_copy, settings)
        yield config_copy
    except BaseException:
        configs.pop(name, None)
        release_adapter_settings(model, {name})
        raise
