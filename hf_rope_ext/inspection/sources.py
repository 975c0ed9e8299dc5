"""Loads the config of a model, checkpoint or adapter without loading weights."""

import copy
import functools
import importlib
import os
from typing import Any, Self

import torch
from huggingface_hub.errors import HFValidationError, StrictDataclassError
from transformers import (
    AutoConfig,
    PreTrainedConfig,
)
from transformers.utils import find_adapter_config_file

from hf_rope_ext.adapters.base_config import get_missing_edits, get_trained_max_length
from hf_rope_ext.adapters.record import get_record, has_offsets, read_adapter_config
from hf_rope_ext.config.ambiguous_length import allow_ambiguous_native_length, check_native_length
from hf_rope_ext.config.families import get_family
from hf_rope_ext.config.fields import get_rope_parameters, get_settings, resolve_config, update_config
from hf_rope_ext.config.layers import get_text_config
from hf_rope_ext.modeling.install import check_config_matches_model
from hf_rope_ext.settings.names import MODEL_KEYS, TUNED_WITH
from hf_rope_ext.settings.parse import check_same_blocks


class SavedModel:
    """A checkpoint or an adapter, by directory or Hub name. Only its configs are read or downloaded."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name, self.revision = os.fspath(name), revision

    @functools.cached_property
    def adapter(self) -> Any:
        """The PeftConfig, or None for a checkpoint."""
        if os.path.isfile(self.name) or find_adapter_config_file(self.name, revision=self.revision) is None:
            return None
        if (saved := read_adapter_config(self.name, {"revision": self.revision})) and not getattr(
            saved, "peft_type", None
        ):
            raise ValueError(f"The adapter_config.json of {self.name} has no peft_type. Restore the original file.")
        try:
            return importlib.import_module("peft").PeftConfig.from_pretrained(self.name, revision=self.revision)
        except (ValueError, TypeError, KeyError) as error:
            raise self._create_config_error(error) from None

    @functools.cached_property
    def base(self) -> Self:
        """The checkpoint itself, or an adapter's base model at the revision in the adapter's config."""
        if self.adapter is None:
            return self
        if not (name := self.adapter.base_model_name_or_path):
            raise ValueError(f"The adapter {self.name} names no base model. Set base_model_name_or_path in its config.")
        base = type(self)(name, self.adapter.revision)
        try:
            base._read_config()
        except (OSError, HFValidationError) as error:
            raise OSError(f"Cannot read {name}, the base model of the adapter {self.name}: {error}") from None
        return base

    @property
    def adapter_settings(self) -> dict[str, Any] | None:
        """The `rope_parameters` stored in the adapter's config, if any."""
        return (get_record(self.adapter) or {}).get("rope_parameters")

    @property
    def adapter_has_offsets(self) -> bool:
        return has_offsets(self.adapter)

    @functools.cached_property
    def config_overrides(self) -> dict[str, Any]:
        """The base config overrides that the adapter was trained with, such as a disabled sliding window."""
        get_family(config := self.base._read_config())
        return get_missing_edits(config, get_record(self.adapter) or {})

    def load_base_config(self) -> PreTrainedConfig:
        """Load the base model's config with `config_overrides` applied and its saved rope settings."""
        config = self.base._read_config()
        vars(get_text_config(config)).update(self.config_overrides)
        return config

    def load_config(self, rope_scaling: Any = None, tuned: bool = False) -> PreTrainedConfig:
        """Load the config with the adapter's settings and then `rope_scaling` applied.

        `tuned` marks the weights as containing learned γ and η even if the config has no `tuned_with`.
        """
        with allow_ambiguous_native_length():
            config = self.load_base_config()
        if self.adapter_settings:
            update_config(config, self.adapter_settings, get_trained_max_length(get_record(self.adapter) or {}))
        if tuned or self.adapter_has_offsets:
            settings = get_settings(config)
            if settings is None or not settings.learned_parameters:
                raise ValueError(f"{self.name} contains learned γ and η, but no Jordan settings. Restore its config.")
            get_rope_parameters(config).setdefault(TUNED_WITH, settings.get_tuning_metadata())
        check_native_length(apply_override(config, rope_scaling))
        return config

    def _read_config(self) -> PreTrainedConfig:
        try:
            return AutoConfig.from_pretrained(self.name, revision=self.revision, trust_remote_code=False)
        except (StrictDataclassError, TypeError, KeyError, AttributeError) as error:
            raise self._create_config_error(error) from None

    def _create_config_error(self, error: Exception) -> ValueError:
        return ValueError(f"The config of {self.name} is invalid: {type(error).__name__}: {error}")


def get_config(source: Any, rope_scaling: Any = None) -> PreTrainedConfig:
    """Return a copy of `source`'s config. For an adapter, the base config with the adapter's settings."""
    if isinstance(source, str | os.PathLike):
        return SavedModel(source).load_config(rope_scaling)
    if isinstance(source, torch.nn.Module):
        check_config_matches_model(source)
        source = source.config
    elif not hasattr(source, "model_type"):
        raise TypeError(f"source must be a model, config, directory or Hub name, not {type(source).__name__}.")
    get_family(source)
    return apply_override(copy.deepcopy(source), rope_scaling)


def reload_config(template: PreTrainedConfig, saved: dict[str, Any]) -> PreTrainedConfig:
    """Build a config of `template`'s class as if loaded from a config.json containing `saved`."""
    return type(template).from_dict(type(template)._decode_special_floats(saved))


def apply_override(config: PreTrainedConfig, rope_scaling: Any) -> PreTrainedConfig:
    """Apply `rope_scaling` to `config` in place. Raises ValueError if that would discard learned γ and η."""
    if rope_scaling is not None:
        old_settings, (parameters, new_settings, _) = get_settings(config), resolve_config(config, rope_scaling)
        ignored_keys = sorted(set(rope_scaling) & set(parameters) - {"rope_type", "type", *MODEL_KEYS})
        if parameters.get("rope_type") == "default" and ignored_keys:
            raise ValueError(f"Plain RoPE would ignore {', '.join(ignored_keys)}. Also set rope_type, such as yarn-1M.")
        if TUNED_WITH in parameters and old_settings and new_settings:
            check_same_blocks(old_settings, new_settings)
        update_config(config, rope_scaling)
    return config
