"""Stores a copy of γ and η per adapter, as one of PEFT's `modules_to_save`."""

from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from peft import PeftConfig, PeftType, set_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import _set_trainable
from peft.utils.save_and_load import remove_torch_wrapper_names
from torch import nn

from hf_rope_ext.methods.jordan.parameters import OFFSET_NAMES
from hf_rope_ext.methods.jordan.peft_wrapper import AdapterOffsets, track_adapter
from hf_rope_ext.methods.jordan.settings import JORDAN, JordanSettings
from hf_rope_ext.methods.jordan.state_dict import (
    add_metadata,
    drop_jordan_tensors,
    match_offsets,
    require_stored_metadata,
    select_jordan_tensors,
)
from hf_rope_ext.methods.jordan.values import has_unsaved_offsets
from hf_rope_ext.modeling.lookup import find_decoder, get_decoder
from hf_rope_ext.utils.patching import Call, Hook

# Set while PEFT or Transformers loads an adapter: whether the saved adapter contains γ and η. If it does, its
# settings have been checked.
saved_with_offsets: ContextVar[bool | None] = ContextVar("saved_with_offsets", default=None)


def get_hooks() -> Iterator[Hook]:
    yield Hook(None, set_peft_model_state_dict, _set_state_dict)


def requires_adapter_offsets(model: nn.Module, config: PeftConfig, jordan: JordanSettings) -> bool:
    """Return whether the adapter needs its own γ and η. Raise ValueError if it could not save and load them."""
    names = getattr(config, "modules_to_save", None) or ()
    # Frozen offsets must be saved too, if they differ from the base checkpoint's.
    stores_offsets = bool(jordan.learn) or JORDAN in names or has_unsaved_offsets(get_decoder(model))
    if stores_offsets and (config.is_prompt_learning or not hasattr(config, "modules_to_save")):
        raise ValueError(
            f"{PeftType(config.peft_type).value} cannot train or store γ and η. Use LoRA or IA3, or freeze them at "
            'their initial values with "learn": [] in rope_scaling. If they are already tuned, save the model and '
            "load it again."
        )
    other_names = [name for name in names if name != JORDAN]
    jordan_keys = (key for key, _ in model.named_modules() if key.endswith(f".{JORDAN}"))
    if parent_name := next((name for key in jordan_keys for name in other_names if f".{name}." in f".{key}"), None):
        raise ValueError(
            f"modules_to_save includes {parent_name!r}, which contains Jordan's γ and η, and PEFT cannot load nested "
            "saved modules. List its projections and norms instead; γ and η are saved automatically."
        )
    return stores_offsets


def set_adapter_offsets_saved(config: PeftConfig, stores_offsets: bool) -> None:
    names = getattr(config, "modules_to_save", None) or ()
    other_names = [name for name in names if name != JORDAN]
    if stores_offsets or JORDAN in names:
        vars(config)["modules_to_save"] = [*other_names, JORDAN] if stores_offsets else other_names or None


def add_adapter_copies(model: nn.Module, name: str, config: PeftConfig) -> None:
    """Create the copies of γ and η for an adapter that was added before Jordan was applied."""
    active = next(module.active_adapters for module in model.modules() if isinstance(module, BaseTunerLayer))
    _set_trainable(model, name, [JORDAN], config.inference_mode, activate_adapter=name in active)
    track_adapter(model, name)


def get_adapter_offsets(
    model: nn.Module, name: str, state_dict: Mapping[str, Any]
) -> dict[str, tuple[str, torch.Tensor]]:
    """Map each Jordan key of a saved adapter to (its key in the model, the value to load)."""
    stored = select_jordan_tensors(state_dict)
    base_modules = {
        prefix: module.original_module
        for prefix, module in model.named_modules()
        if isinstance(module, AdapterOffsets) and name in module.modules_to_save
    }
    if not base_modules:
        if stored:
            raise ValueError(
                "The adapter has Jordan γ and η, but no settings for them. Restore its adapter_config.json."
            )
        return {}
    jordan = next(iter(base_modules.values())).settings
    current = {
        f"{prefix}.{offset_name}": getattr(base, offset_name).detach()
        for prefix, base in base_modules.items()
        for offset_name in OFFSET_NAMES
    }
    if not saved_with_offsets.get():
        require_stored_metadata("The adapter", stored, model)
    if stored or saved_with_offsets.get() is not False:
        offsets = match_offsets("The adapter", stored, current, jordan)
    else:  # an adapter trained without Jordan starts from the base model's values
        offsets = {key: value.clone() for key, value in current.items()}
    tensors = add_metadata(offsets, jordan)
    return {key: (f".modules_to_save.{name}.".join(key.rsplit(".", 1)), value) for key, value in tensors.items()}


def _set_state_dict(call: Call, model: nn.Module, /, peft_model_state_dict: dict[str, Any], adapter_name: str) -> Any:
    if find_decoder(model) is None:
        return call()
    offsets = get_adapter_offsets(model, adapter_name, peft_model_state_dict)
    validated = {remove_torch_wrapper_names(key): value for key, (_, value) in offsets.items()}
    return call(peft_model_state_dict=drop_jordan_tensors(peft_model_state_dict) | validated)
