"""Synchronizes each adapter's config with its model, and rejects unsupported PEFT methods."""

import copy

from peft import PeftConfig
from peft.tuners.tuners_utils import BaseTuner
from torch import nn

from hf_rope_ext.adapters.adoption import get_pre_adapter_state
from hf_rope_ext.adapters.base_config import create_record
from hf_rope_ext.adapters.record import COPIES, get_record, has_offsets, set_record
from hf_rope_ext.config.fields import drop_tuned_with
from hf_rope_ext.methods.jordan.peft_state import (
    add_adapter_copies,
    requires_adapter_offsets,
    set_adapter_offsets_saved,
)
from hf_rope_ext.methods.jordan.settings import get_jordan_settings
from hf_rope_ext.modeling.lookup import find_decoder, get_active_settings, get_decoder
from hf_rope_ext.modeling.provenance import get_provenance
from hf_rope_ext.settings.resolved import Settings

# These run several adapters at once, or custom layers, so they cannot hold γ and η or a `PreAdapterState`.
_COMPOSITE_TUNERS = ("MixedModel", "XLoraModel", "Arrow")


def copy_peft_config(config: PeftConfig) -> PeftConfig:
    """Copy `config`, which the user may reuse for another model. Saving the original writes its copies' record."""
    config_copy = copy.copy(config)
    vars(config_copy).pop(COPIES, None)
    if get_record(config) is None:
        vars(config).setdefault(COPIES, []).append(config_copy)
    return config_copy


def record_settings(model: nn.Module, config: PeftConfig, settings: Settings) -> None:
    """Record the model's settings in `config`, and whether the adapter must store γ and η."""
    if config.is_adaption_prompt:
        raise ValueError(
            f"Adaption prompts apply their own query rotation and do not support {settings.rope_type}. Use LoRA."
        )
    jordan = get_jordan_settings(settings)
    stores_offsets = jordan is not None and requires_adapter_offsets(model, config, jordan)
    base_parameters = drop_tuned_with(get_provenance(get_decoder(model)).parameters)
    set_record(config, create_record(settings, base_parameters, get_decoder(model).config))
    set_adapter_offsets_saved(config, stores_offsets)


def sync_adapter_configs(model: nn.Module) -> None:
    """Update the configs of the model's adapters to its active settings. Call after `apply` and before saving."""
    settings = get_active_settings(model)
    for module in list(model.modules()):
        configs = vars(module).get("peft_config") or vars(module).get("_peft_config") or {}
        for name, config in configs.items():
            if get_record(config) is None and (settings or hasattr(config, COPIES)):
                config = configs[name] = copy_peft_config(config)
            if settings:
                had_offsets = has_offsets(config)
                record_settings(model, config, settings)
                if has_offsets(config) and not had_offsets:
                    add_adapter_copies(model, name, config)
                if isinstance(module, BaseTuner):
                    check_tuner(model, module, config)
            elif get_record(config) and find_decoder(model) is not None:
                set_record(config, None)
                set_adapter_offsets_saved(config, False)


def check_tuner(model: nn.Module, tuner: nn.Module, config: PeftConfig) -> None:
    settings = get_active_settings(model)
    tuner_name = (
        "Arrow" if getattr(config, "arrow_config", None) else getattr(tuner, "upstream_class", type(tuner)).__name__
    )
    if settings and settings.learned_parameters and tuner_name == "ShadowModel":
        raise ValueError(
            "ShadowModel would create separate γ and η for its shadow network, which PEFT does not save. Use LoRA."
        )
    if (tuner_name in _COMPOSITE_TUNERS and has_offsets(config)) or (
        tuner_name in _COMPOSITE_TUNERS[:2] and get_pre_adapter_state(model)
    ):
        raise ValueError(
            f"{tuner_name} cannot store γ and η or apply an adapter's rope settings. Pass the settings to the base "
            'model as rope_scaling, with "learn": [] for Jordan.'
        )
