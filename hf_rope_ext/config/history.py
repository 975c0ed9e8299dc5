"""A config's edit history, stored externally so that an upstream config's fields and equality are unchanged."""

from __future__ import annotations

import copy
import weakref
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


@dataclass(frozen=True)
class ExplicitOverrides:
    """The settings that a script set explicitly. An adapter or a resumed run may fill in only the unset keys."""

    overrides: tuple[Any, ...] = ()
    """Its `rope_scaling` values, oldest first."""
    fields: dict[str, Any] = field(default_factory=dict)
    """Other fields that the encoding depends on, if they were passed as keyword arguments."""
    resolved: dict[str, Any] | None = None
    """The resulting `rope_parameters`."""


@dataclass(frozen=True)
class History:
    original_max_length: int | None = None
    """The checkpoint's `max_position_embeddings`, once that has been changed."""
    requested_length: int | None = None
    """A `max_position_embeddings` that the user set and that no settings have consumed yet."""
    derived_factor: float | None = None
    """A YaRN factor that was derived from the lengths, and is recomputed when they change."""
    saved_format_version: int | None = None
    """The `format_version` of the saved settings that the config was built from."""
    is_file_edited: bool = False
    """Whether its config.json has plugin settings that the plugin did not save."""
    ambiguity_error: str | None = None
    """The error to raise unless an override replaces a native length that came from an ambiguous maximum."""
    snapshot: dict[str, Any] | None = None
    """The fields that the encoding depends on, as a model last read them."""
    explicit: ExplicitOverrides = ExplicitOverrides()


_EMPTY_HISTORY = History()
_histories_by_id: dict[int, History] = {}  # configs are not hashable


def get_history(config: PreTrainedConfig) -> History:
    return _histories_by_id.get(id(config), _EMPTY_HISTORY)


def update_history(config: PreTrainedConfig, **changes: Any) -> None:
    if id(config) not in _histories_by_id:
        weakref.finalize(config, _histories_by_id.pop, id(config))
    _histories_by_id[id(config)] = replace(get_history(config), **changes)
    if not hasattr(config, "__deepcopy__"):  # from_pretrained works on a copy
        type(config).__deepcopy__ = _deep_copy  # type: ignore[attr-defined]


def copy_config_shallow(config: PreTrainedConfig) -> PreTrainedConfig:
    """Return a shallow copy with the same history, not marked as used by a model."""
    config_copy = object.__new__(type(config))
    vars(config_copy).update(vars(config))
    if (history := get_history(config)).original_max_length or history.explicit != _EMPTY_HISTORY.explicit:
        update_history(config_copy, **vars(history) | {"snapshot": None})
    return config_copy


def _deep_copy(config: PreTrainedConfig, memo: dict[int, Any]) -> PreTrainedConfig:
    config_copy = memo[id(config)] = copy_config_shallow(config)
    vars(config_copy).update(copy.deepcopy(vars(config), memo))
    return config_copy
