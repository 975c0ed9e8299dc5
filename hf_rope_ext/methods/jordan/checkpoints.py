"""Saving and loading learned γ and η in full checkpoints."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from hf_rope_ext.config.fields import get_rope_parameters
from hf_rope_ext.methods.jordan.parameters import has_learned, iter_jordan_modules
from hf_rope_ext.methods.jordan.settings import JORDAN_TYPES, TUNING_KEYS, get_jordan_settings
from hf_rope_ext.methods.jordan.state_dict import (
    add_metadata,
    check_stored_metadata,
    get_short_key,
    has_learned_offsets,
    match_offsets,
    read_jordan_tensors,
    require_stored_metadata,
    select_jordan_tensors,
    select_offsets,
)
from hf_rope_ext.modeling.lookup import get_active_settings, get_decoder
from hf_rope_ext.modeling.provenance import get_provenance
from hf_rope_ext.modeling.types import Decoder
from hf_rope_ext.settings.names import TUNED_WITH
from hf_rope_ext.settings.resolved import Settings
from hf_rope_ext.settings.tuning import check_tuned_with


def record_tuning(model: PreTrainedModel, state_dict: Mapping[str, Any] | None) -> None:
    """Before saving, set `tuned_with` in the config if γ and η are learned, and remove it otherwise."""
    settings = get_active_settings(model)
    if settings is None or (jordan := get_jordan_settings(settings)) is None:
        return
    for module in iter_jordan_modules(model):
        module.validate_metadata()
    check_stored_metadata("The state dict", state_dict or {}, jordan)
    if state_dict:
        require_stored_metadata("The state dict", _drop_model_offsets(state_dict, model), model)
    offsets = select_offsets(state_dict or {}).values()
    is_unsharded = offsets and not any(hasattr(value, "full_tensor") for value in offsets)
    is_learned = any(value.any() for value in offsets) if is_unsharded else has_learned(model)
    saved = get_rope_parameters(model.config)
    saved.pop(TUNED_WITH, None)
    if is_learned:
        saved[TUNED_WITH] = settings.get_tuning_metadata()


def _drop_model_offsets(state_dict: Mapping[str, Any], model: PreTrainedModel) -> dict[str, Any]:
    """Drop the offsets that are the model's own, which its config describes. A sharded one cannot be compared."""
    stored = select_jordan_tensors(state_dict)
    for key, offset in model.named_parameters():
        if key in stored and (
            hasattr(offset, "full_tensor") or torch.equal(offset.detach().to(stored[key]), stored[key])
        ):
            del stored[key]
    return stored


def get_checkpoint_offsets(
    model: PreTrainedModel, stored: Mapping[str, torch.Tensor], path: str
) -> dict[str, torch.Tensor]:
    """Return the model's Jordan tensors by state dict key. Offsets are 0 unless the checkpoint is tuned."""
    decoder, expected_offsets = get_decoder(model), select_offsets(model.state_dict())
    provenance, settings = get_provenance(decoder), get_active_settings(decoder)
    is_tuned = TUNED_WITH in provenance.parameters or has_learned_offsets(stored)
    if is_tuned:
        _check_tuned_settings(provenance.parameters, settings, get_rope_parameters(decoder.config))
    if settings is None or (jordan := get_jordan_settings(settings)) is None:
        return {}
    offsets = {key: torch.zeros(value.shape, dtype=torch.float32) for key, value in expected_offsets.items()}
    if is_tuned:
        if not provenance.parameters:
            require_stored_metadata("The state dict", stored, model)
        offsets = match_offsets(f"The checkpoint {path}", stored, expected_offsets, jordan)
        provenance.offsets = {get_short_key(key): value.to("cpu", copy=True) for key, value in offsets.items()}
    return add_metadata(offsets, jordan)


def _check_tuned_settings(
    saved_parameters: Mapping[str, Any], settings: Settings | None, upstream_parameters: Mapping[str, Any]
) -> None:
    requested = settings.get_tuning_metadata() if settings else upstream_parameters
    if saved_parameters.get("rope_type") in JORDAN_TYPES:
        check_tuned_with({key: saved_parameters[key] for key in TUNING_KEYS}, requested)
    elif saved_parameters or get_jordan_settings(settings) is None:
        raise ValueError(
            "The checkpoint contains learned Jordan γ and η, but its config.json does not record the settings that "
            "they were learned with. Restore the original config.json."
        )


def check_saved_offsets(decoder: Decoder, config: PreTrainedConfig, checkpoint_directory: Path) -> None:
    """Validate the saved offsets, since Trainer ignores missing tensors when it resumes."""
    settings, files = get_active_settings(decoder), [*checkpoint_directory.glob("model*.safetensors")]
    if TUNED_WITH in get_rope_parameters(config) and files and (jordan := get_jordan_settings(settings)):
        match_offsets(
            f"The checkpoint {checkpoint_directory}",
            read_jordan_tensors(files),
            select_offsets(decoder.state_dict()),
            jordan,
        )
