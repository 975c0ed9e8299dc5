"""Fills unset keys from saved settings, so that a changed default does not affect a saved adapter or run."""

from torch import nn
from transformers import PreTrainedConfig

from hf_rope_ext.config.explicit import get_explicit_max_length, get_explicit_overrides
from hf_rope_ext.config.fields import get_stored_parameters, set_parameters, update_config
from hf_rope_ext.config.history import copy_config_shallow
from hf_rope_ext.config.layers import get_text_config
from hf_rope_ext.config.overrides import MAX_LENGTH_KEY
from hf_rope_ext.methods.jordan.settings import get_jordan_settings
from hf_rope_ext.modeling.install import get_config_fields, restore_encoding
from hf_rope_ext.modeling.lookup import get_active_settings, get_decoder
from hf_rope_ext.modeling.provenance import get_provenance
from hf_rope_ext.settings.names import TUNED_WITH
from hf_rope_ext.settings.resolved import Settings


def apply_explicit_overrides(
    config: PreTrainedConfig, saved: Settings, overrides: bool = True
) -> PreTrainedConfig | None:
    """Return a copy of `config` with the `saved` settings, or None if its explicit overrides would change them."""
    candidate = copy_config_shallow(get_text_config(config))
    set_parameters(
        candidate, saved.to_dict() | ({TUNED_WITH: saved.get_tuning_metadata()} if saved.learned_parameters else {})
    )
    explicit_overrides = get_explicit_overrides(config).overrides if overrides else ()
    try:
        for override in explicit_overrides or ({},):
            settings = update_config(candidate, override, get_explicit_max_length(config))
    except ValueError:
        return None
    set_parameters(candidate, saved.to_dict())
    return candidate if settings == saved else None


def only_fills_unset_keys(config: PreTrainedConfig, active_settings: Settings, saved: Settings) -> bool:
    """Return whether the overrides select the type and rotary pairs of `saved` and conflict with none of its keys."""
    is_same_type = all(
        getattr(active_settings, name) == getattr(saved, name)
        for name in ("rope_type", "rope_theta", "rotary_pair_count")
    )
    return (
        is_same_type
        and bool(get_explicit_overrides(config).overrides)
        and apply_explicit_overrides(config, saved) is not None
    )


def adopt_saved_settings(model: nn.Module, saved: Settings) -> bool:
    """Apply `saved` before its tensors are loaded, if it only fills unset keys. Return whether it was applied.

    The model's parameters are unchanged. The caller must then synchronize the adapter configs.
    """
    decoder, active_settings = get_decoder(model), get_active_settings(model)
    if active_settings is None or not only_fills_unset_keys(decoder.config, active_settings, saved):
        return False
    if (active_jordan := get_jordan_settings(active_settings)) and (saved_jordan := get_jordan_settings(saved)):
        reinterprets_offsets = (
            get_provenance(decoder).offsets and active_settings.get_tuning_metadata() != saved.get_tuning_metadata()
        )
        if reinterprets_offsets or active_jordan.learn != saved_jordan.learn:
            return False
    candidate = apply_explicit_overrides(decoder.config, saved)
    assert candidate is not None
    restore_encoding(
        model,
        saved,
        get_config_fields(decoder.config)
        | {"rope_parameters": get_stored_parameters(candidate), MAX_LENGTH_KEY: vars(candidate)[MAX_LENGTH_KEY]},
    )
    return True
