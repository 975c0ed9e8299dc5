"""Atomic adapter loading: all tensors and the rope settings are loaded, or the model is left unchanged."""

from typing import Any

from peft import PeftConfig, PeftModel
from transformers import PreTrainedModel

from hf_rope_ext.adapters.adoption import get_pre_adapter_state
from hf_rope_ext.adapters.base_config import check_base_config
from hf_rope_ext.adapters.configs import sync_adapter_configs
from hf_rope_ext.adapters.record import (
    AdapterConfig,
    create_conflict_error,
    get_adapter_rope_parameters,
    get_record,
    has_offsets,
)
from hf_rope_ext.adapters.unset_keys import adopt_saved_settings
from hf_rope_ext.checkpoints.loading import adapter_reader
from hf_rope_ext.config.fields import get_architecture
from hf_rope_ext.methods.jordan.peft_state import get_adapter_offsets, saved_with_offsets
from hf_rope_ext.modeling.install import get_config_fields, restore_encoding
from hf_rope_ext.modeling.lookup import find_decoder, get_active_settings, get_decoder
from hf_rope_ext.settings.parse import parse_settings
from hf_rope_ext.utils.patching import Call


def load_into_peft(call: Call, model: PeftModel, path: str, name: str, saved_config: AdapterConfig) -> Any:
    decoder, existing_config = find_decoder(model), model.peft_config.get(name)
    if decoder is None:
        return call()
    # `from_pretrained` has already added the adapter. One that has run since is kept if loading fails.
    pre_adapter_state = get_pre_adapter_state(model)
    is_new = existing_config is None or (
        pre_adapter_state is not None and name in pre_adapter_state.adapters and not decoder.rotary_emb.has_run
    )
    return _load_adapter(
        call, model, path, name, saved_config or existing_config, injects=existing_config is None, is_new=is_new
    )


def load_into_transformers(
    call: Call,
    model: PreTrainedModel,
    path: str,
    name: str,
    saved_config: AdapterConfig,
    user_config: PeftConfig | None,
) -> Any:
    if find_decoder(model) is None:
        return call()
    is_new = name not in getattr(model, "peft_config", {})
    injects = is_new and (
        user_config is None
        or saved_config is None
        or get_adapter_rope_parameters(user_config) == get_adapter_rope_parameters(saved_config)
    )
    # Use the final keys, since Transformers 5.17 does not map the keys of `modules_to_save`.
    token = adapter_reader.set(lambda tensors: dict(get_adapter_offsets(model, name, tensors).values()))
    had_adapters = model._hf_peft_config_loaded
    try:
        return _load_adapter(call, model, path, name, saved_config or user_config, injects, is_new)
    finally:
        adapter_reader.reset(token)
        model._hf_peft_config_loaded = had_adapters or bool(getattr(model, "peft_config", None))


def _load_adapter(
    call: Call,
    model: PeftModel | PreTrainedModel,
    path: str,
    name: str,
    saved_config: AdapterConfig,
    injects: bool,
    is_new: bool,
) -> Any:
    """Validate and load. If `injects`, the injection hook receives the saved config and detects most conflicts."""
    saved_parameters, active_settings = get_adapter_rope_parameters(saved_config), get_active_settings(model)
    active_parameters = active_settings.to_dict() if active_settings else None
    config = get_decoder(model).config
    fields, adopted_settings = get_config_fields(config), False
    token = saved_with_offsets.set(
        has_offsets(saved_config) or bool(saved_parameters and saved_parameters.get("learn"))
    )
    try:
        if saved_parameters is None and has_offsets(saved_config):
            raise ValueError(
                f"The adapter {path} has Jordan γ and η, but no rope settings. Restore its adapter_config.json."
            )
        if saved_parameters is None and get_pre_adapter_state(model):
            raise create_conflict_error(None, "a previously loaded adapter", active_parameters)
        if saved_parameters is not None and not injects:
            check_base_config(config, get_record(saved_config) or {})
            if saved_parameters != active_parameters:
                is_only_adapter = set(getattr(model, "peft_config", ())) <= {name}
                if not (
                    is_only_adapter
                    and adopt_saved_settings(model, parse_settings(saved_parameters, get_architecture(config)))
                ):
                    raise create_conflict_error(saved_parameters, "the target model", active_parameters)
                adopted_settings = True
                sync_adapter_configs(model)
        result = call()
        # Both libraries match the name as a substring, and so report other adapters' keys too.
        missing_keys = sorted(key for key in result.missing_keys if name in key.split(".")[-2:])
        if missing_keys and saved_parameters is not None:
            raise ValueError(
                f"The adapter {path} has no tensors for {len(missing_keys)} of the model's keys, such as "
                f"{missing_keys[0]}. Load it on the class that it was trained on (the vision-language class or the "
                "text class). If the class matches, its files are corrupt."
            )
    except Exception:
        if is_new and get_record(getattr(model, "peft_config", {}).get(name)):
            model.delete_adapter(name)
        if adopted_settings:
            restore_encoding(model, active_settings, fields)
            sync_adapter_configs(model)
        raise
    finally:
        saved_with_offsets.reset(token)
    if get_active_settings(model):
        get_decoder(model).rotary_emb.has_run = True
    return result
