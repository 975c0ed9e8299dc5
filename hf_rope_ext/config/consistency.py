"""Detection of config edits made after a model, which reads its config once, was built."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

from hf_rope_ext.config.fields import get_rope_parameters, get_settings, get_stored_parameters
from hf_rope_ext.config.history import get_history, update_history
from hf_rope_ext.config.layers import SLIDING, get_text_config
from hf_rope_ext.settings.names import DUAL_CHUNK_CONFIG_KEY, NATIVE_LENGTH_KEY
from hf_rope_ext.settings.resolved import Settings

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_RELATED_FIELDS = (
    *("sliding_window", "layer_types", "no_rope_layers"),
    *("rope_theta", "partial_rotary_factor", NATIVE_LENGTH_KEY, DUAL_CHUNK_CONFIG_KEY),
)


def _get_tracked_fields(text: PreTrainedConfig) -> dict[str, Any]:
    return {key: vars(text).get(key) for key in ("rope_parameters", *_RELATED_FIELDS)}


def record_in_use(config: PreTrainedConfig) -> None:
    """Record a snapshot of the config as a model has just read it."""
    text = get_text_config(config)
    update_history(text, snapshot=copy.deepcopy(_get_tracked_fields(text)), requested_length=None)


def check_config_matches(config: PreTrainedConfig, active_settings: Settings | None) -> None:
    """Raise ValueError if `config` differs from `active_settings`, which is None for the upstream encoding."""
    text, parameters = get_text_config(config), get_rope_parameters(config)
    if active_settings and (snapshot := get_history(text).snapshot):
        fields = [(key, vars(text).get(key), snapshot[key]) for key in _RELATED_FIELDS]
        sliding_entries = (
            (stored or {}).get(SLIDING) for stored in (get_stored_parameters(text), snapshot["rope_parameters"])
        )
        for key, value, loaded_value in *fields, (f"rope_parameters[{SLIDING!r}]", *sliding_entries):
            if value != loaded_value:
                raise ValueError(
                    f"The config's {key} was edited after loading, which {active_settings.rope_type} does not apply. "
                    f"Set it back to {loaded_value!r}, or reload the model from a config that has the new value."
                )
    if parameters is not None and active_settings != get_settings(config):
        raise ValueError(
            f"The config was edited after loading, which does not change the model. It specifies {parameters}, but the "
            f"model runs {active_settings or 'the stock encoding'}. Use hf_rope_ext.apply(model, rope_scaling), which "
            "changes both."
        )


def check_before_forward(text: PreTrainedConfig, active_settings: Settings | None) -> None:
    """Cheap enough for every forward pass. Accepts an edit from which another model has since been built."""
    snapshot = get_history(text).snapshot
    if snapshot is None or snapshot != _get_tracked_fields(text):
        check_config_matches(text, active_settings)
        if active_settings:
            update_history(text, snapshot=copy.deepcopy(_get_tracked_fields(text)))
