"""Hooks for PEFT operations that would otherwise handle only an adapter's weight matrices."""

from collections.abc import Iterator
from typing import Any

from peft import PeftConfig, PeftModel, convert_to_lora, get_peft_model_state_dict
from peft.utils.hotswap import check_hotswap_configs_compatible
from torch import nn

from hf_rope_ext.adapters.configs import sync_adapter_configs
from hf_rope_ext.adapters.record import (
    create_conflict_error,
    get_adapter_rope_parameters,
    get_record,
    has_offsets,
    set_record,
)
from hf_rope_ext.checkpoints.model_cards import write_model_card_section
from hf_rope_ext.methods.jordan.state_dict import select_jordan_tensors
from hf_rope_ext.methods.jordan.values import has_unsaved_offsets
from hf_rope_ext.modeling.install import check_config_matches_model
from hf_rope_ext.modeling.lookup import get_active_settings, get_decoder
from hf_rope_ext.utils.patching import Call, Hook


def get_hooks() -> Iterator[Hook]:
    yield Hook(PeftModel, PeftModel.save_pretrained, _save_pretrained)
    yield Hook(None, get_peft_model_state_dict, _get_state_dict)
    yield Hook(None, convert_to_lora, _convert_to_lora)
    yield Hook(None, check_hotswap_configs_compatible, _check_hotswap)


def _save_pretrained(call: Call, model: PeftModel, /, save_directory: str, is_main_process: bool) -> None:
    check_config_matches_model(model)
    sync_adapter_configs(model)  # `apply` on a submodule cannot reach the enclosing adapter configs
    tuner = model.base_model
    convert = getattr(tuner, "subtract_mutated_init", None) if get_active_settings(model) else None
    if convert:  # converting a PiSSA-style adapter to plain LoRA would drop γ and η
        vars(tuner)["subtract_mutated_init"] = lambda tensors, *rest: (
            convert(tensors, *rest) | select_jordan_tensors(tensors)
        )
    try:
        call()
    finally:
        vars(tuner).pop("subtract_mutated_init", None)
    if is_main_process:
        write_model_card_section(model, save_directory)


def _get_state_dict(call: Call, model: nn.Module, /, adapter_name: str) -> Any:
    """Reject a stale adapter. It cannot be updated here, because its config may already have been saved."""
    settings, config = get_active_settings(model), getattr(model, "peft_config", {}).get(adapter_name)
    if settings and config is not None:
        has_stale_offsets = (
            settings.learned_parameters and not has_offsets(config) and has_unsaved_offsets(get_decoder(model))
        )
        if has_stale_offsets or get_adapter_rope_parameters(config) != settings.to_dict():
            raise ValueError(
                f"The model's {'γ and η' if has_stale_offsets else 'rope settings'} have changed since the adapter "
                f"{adapter_name!r} was added, so its state dict and config are stale. Use the model's "
                "save_pretrained, which includes the change."
            )
    return call()


def _convert_to_lora(call: Call, model: nn.Module, adapter_name: str) -> tuple[PeftConfig, dict[str, Any]]:
    sync_adapter_configs(model)
    config, state_dict = call()
    if record := get_record(getattr(model, "peft_config", {}).get(adapter_name)):
        set_record(config, record)
    return config, state_dict


def _check_hotswap(call: Call, loaded_config: PeftConfig, new_config: PeftConfig, /) -> None:
    if get_adapter_rope_parameters(loaded_config) != get_adapter_rope_parameters(new_config):
        raise create_conflict_error(
            get_adapter_rope_parameters(new_config),
            "the adapter that it would replace",
            get_adapter_rope_parameters(loaded_config),
        )
    if has_offsets(loaded_config) or has_offsets(new_config):
        raise ValueError("Hotswapping does not replace γ and η. Use load_adapter and set_adapter.")
    call()
