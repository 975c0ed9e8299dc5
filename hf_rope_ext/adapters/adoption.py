"""Applies an adapter's rope settings to its base model, and reverts them when the last such adapter is removed."""

from collections.abc import Mapping
from typing import Any, cast

from peft import PeftConfig
from torch import nn
from transformers import PreTrainedConfig

from hf_rope_ext.adapters.base_config import check_base_config, get_trained_max_length
from hf_rope_ext.adapters.record import create_conflict_error, get_adapter_rope_parameters
from hf_rope_ext.adapters.unset_keys import apply_explicit_overrides, only_fills_unset_keys
from hf_rope_ext.config.explicit import get_explicit_max_length, get_explicit_overrides
from hf_rope_ext.config.fields import drop_tuned_with, get_architecture, get_rope_parameters, resolve_config
from hf_rope_ext.config.overrides import MAX_LENGTH_KEY
from hf_rope_ext.modeling.install import change_encoding, get_config_fields, restore_encoding, write_config
from hf_rope_ext.modeling.lookup import find_decoder, get_active_settings, get_decoder
from hf_rope_ext.modeling.provenance import PreAdapterState, get_provenance
from hf_rope_ext.modeling.types import Decoder
from hf_rope_ext.settings.names import SECTIONED
from hf_rope_ext.settings.parse import parse_settings
from hf_rope_ext.settings.resolved import Settings


def adopt_adapter_settings(
    model: nn.Module, record: Mapping[str, Any], other_configs: Mapping[str, PeftConfig]
) -> None:
    decoder, saved, previous_settings = find_decoder(model), record["rope_parameters"], get_active_settings(model)
    config = cast(PreTrainedConfig, model.config) if decoder is None else decoder.config
    adapter_settings = parse_settings(saved, get_architecture(config))
    if decoder is not None:
        check_base_config(config, record)
    if adapter_settings == previous_settings:
        return
    for name, other in other_configs.items():
        raise create_conflict_error(saved, f"the adapter {name!r}", get_adapter_rope_parameters(other))
    max_length = get_explicit_max_length(config)
    if decoder is not None and not _is_compatible_base(decoder, adapter_settings, record.get("base_rope_parameters")):
        raise create_conflict_error(saved, "the base model", get_rope_parameters(decoder.config))
    if decoder is not None and max_length and not apply_explicit_overrides(config, adapter_settings, overrides=False):
        raise ValueError(
            f"{MAX_LENGTH_KEY}={max_length} would change the adapter's rope settings, {adapter_settings}. Load the "
            f"adapter without {MAX_LENGTH_KEY}, then pass a factor to hf_rope_ext.apply."
        )
    fields = {} if decoder is None else get_config_fields(decoder.config)
    get_provenance(change_encoding(model, saved)).pre_adapter_state = PreAdapterState(previous_settings, fields, set())
    if max_length := max_length or get_trained_max_length(record):
        write_config(model, get_config_fields(get_decoder(model).config) | {MAX_LENGTH_KEY: max_length})


def _is_compatible_base(
    decoder: Decoder, adapter_settings: Settings, base_parameters: Mapping[str, Any] | None
) -> bool:
    """Return whether `adapter_settings` can be applied without overriding a setting that the user chose."""
    current, active_settings = drop_tuned_with(get_rope_parameters(decoder.config)), get_active_settings(decoder)
    is_overridden = get_explicit_overrides(decoder.config).overrides != get_provenance(decoder).overrides
    if current == base_parameters and not is_overridden:
        return True
    if active_settings is not None or is_overridden:
        return active_settings is not None and only_fills_unset_keys(decoder.config, active_settings, adapter_settings)
    try:
        base = resolve_config(decoder.config, {"rope_type": SECTIONED})[1]
    except ValueError:
        return False
    assert base is not None
    has_same_pairs = (base.rope_theta, base.rotary_pair_count) == (
        adapter_settings.rope_theta,
        adapter_settings.rotary_pair_count,
    )
    default_schedule = type(base.schedule)("default")
    return has_same_pairs and base.schedule in (
        adapter_settings.schedule,
        adapter_settings.schedule.checkpoint_scaling,
        default_schedule,
    )


def get_pre_adapter_state(model: nn.Module) -> PreAdapterState | None:
    return None if get_active_settings(model) is None else get_provenance(get_decoder(model)).pre_adapter_state


def release_adapter_settings(model: nn.Module, names: set[str]) -> None:
    """Restore the pre-adapter settings if `names` are the last adapters that require the current ones."""
    if (pre_adapter_state := get_pre_adapter_state(model)) is None:
        return
    pre_adapter_state.adapters -= names
    if not pre_adapter_state.adapters:
        keep_current_settings(model)
        restore_encoding(model, pre_adapter_state.settings, pre_adapter_state.config_fields)


def keep_current_settings(model: nn.Module) -> None:
    """Discard the pre-adapter state, so that removing the adapters no longer reverts the settings."""
    get_provenance(get_decoder(model)).pre_adapter_state = None
