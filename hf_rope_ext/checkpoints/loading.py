"""Validates a checkpoint's saved rope settings and the tensors that depend on them during loading."""

import contextlib
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_utils import LoadStateDictConfig

from hf_rope_ext.config.ambiguous_length import allow_ambiguous_native_length
from hf_rope_ext.config.explicit import get_explicit_overrides
from hf_rope_ext.config.fields import get_rope_parameters
from hf_rope_ext.config.layers import get_text_config
from hf_rope_ext.methods.jordan.checkpoints import get_checkpoint_offsets
from hf_rope_ext.methods.jordan.offload import exclude_from_disk_offload
from hf_rope_ext.methods.jordan.state_dict import drop_jordan_tensors, select_jordan_tensors
from hf_rope_ext.modeling.install import check_config_matches_model
from hf_rope_ext.modeling.lookup import find_decoder, get_active_settings
from hf_rope_ext.modeling.provenance import get_provenance
from hf_rope_ext.settings.merge import covers_plain_length, create_overwritten_scaling_error
from hf_rope_ext.settings.names import YARN_1M
from hf_rope_ext.settings.records import Architecture
from hf_rope_ext.settings.resolved import Settings
from hf_rope_ext.settings.schedules import EXTENSIBLE_TYPES
from hf_rope_ext.utils.patching import Call

Offsets = dict[str, torch.Tensor]
# Set while Transformers' checkpoint loader reads an adapter. Maps the adapter's tensors to the offsets to load.
adapter_reader: ContextVar[Callable[[Mapping[str, Any]], Offsets] | None] = ContextVar("adapter_reader", default=None)


def load_checkpoint(
    call: Call,
    model: PreTrainedModel,
    state_dict: dict[str, Any],
    load_config: LoadStateDictConfig,
    disk_index: dict[str, Any] | None,
) -> Any:
    """Validate the lazily loaded `state_dict` before any tensor is assigned to the model."""
    check_config_matches_model(model)
    decoder = find_decoder(model)
    if decoder is None:
        return call()
    settings, offsets = get_active_settings(decoder), select_jordan_tensors(state_dict)
    if reader := adapter_reader.get():
        offsets = reader(offsets)
    elif settings or offsets:
        if saved_config := _load_checkpoint_config(model, load_config):
            _check_scaling_preserved(
                settings, get_rope_parameters(saved_config), get_text_config(saved_config).max_position_embeddings
            )
            provenance = get_provenance(decoder)
            provenance.parameters, provenance.overrides = (
                get_rope_parameters(saved_config),
                get_explicit_overrides(saved_config).overrides,
            )
        offsets = get_checkpoint_offsets(model, offsets, str(load_config.pretrained_model_name_or_path))
    with exclude_from_disk_offload(model, offsets, disk_index):
        return call(state_dict=drop_jordan_tensors(state_dict) | offsets)


def _load_checkpoint_config(model: PreTrainedModel, load_config: LoadStateDictConfig) -> PreTrainedConfig | None:
    """Load the checkpoint's config.json, which `config=` may have bypassed."""
    with contextlib.suppress(OSError), allow_ambiguous_native_length():
        if path := load_config.pretrained_model_name_or_path:
            download_options: Mapping[str, Any] = load_config.download_kwargs or {}
            options = {key: value for key, value in download_options.items() if value is not None}
            if type(model.config).get_config_dict(path, **options)[0]:
                return type(model.config).from_pretrained(path, **options)
    return None


def _check_scaling_preserved(settings: Settings | None, saved_parameters: Mapping[str, Any], saved_length: int) -> None:
    """Reject changing a scaled checkpoint's type to yarn-1M, which would drop the scaling that it was trained with."""
    if settings and saved_parameters.get("rope_type") in EXTENSIBLE_TYPES and settings.schedule.name == YARN_1M:
        schedule, architecture = settings.schedule, Architecture(0, saved_length)
        if not (
            schedule.checkpoint_scaling or covers_plain_length(schedule.native_length, saved_parameters, architecture)
        ):
            raise create_overwritten_scaling_error(saved_parameters["rope_type"])
