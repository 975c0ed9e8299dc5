"""Restores a resumed run's rope settings. Also runs for upstream models, whose checkpoint may use a plugin type."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import AutoConfig, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from hf_rope_ext.adapters.base_config import check_base_config, create_record
from hf_rope_ext.adapters.configs import sync_adapter_configs
from hf_rope_ext.adapters.record import FILE, get_record, read_adapter_config
from hf_rope_ext.adapters.unset_keys import adopt_saved_settings
from hf_rope_ext.config.explicit import get_explicit_overrides
from hf_rope_ext.config.fields import get_architecture, get_settings
from hf_rope_ext.config.history import get_history
from hf_rope_ext.config.layers import get_text_config
from hf_rope_ext.methods.jordan.checkpoints import check_saved_offsets
from hf_rope_ext.methods.jordan.metadata import METADATA_NAME
from hf_rope_ext.methods.jordan.parameters import allow_missing_metadata, iter_jordan_modules
from hf_rope_ext.methods.jordan.state_dict import read_jordan_tensors
from hf_rope_ext.modeling.lookup import find_decoder, get_active_settings, get_decoder
from hf_rope_ext.modeling.provenance import get_provenance
from hf_rope_ext.modeling.types import Decoder
from hf_rope_ext.settings.parse import parse_settings
from hf_rope_ext.settings.resolved import Settings

if TYPE_CHECKING:
    from transformers import Trainer

_CONFIG_FILE = "config.json"
_STATE_FILE = "trainer_state.json"


def resume_settings(trainer: "Trainer", checkpoint: str) -> None:
    """Validate and adopt the checkpoint's settings. Trainer loads tensors without checking settings or missing keys."""
    directory, model = Path(checkpoint), trainer.model
    if model is None or (decoder := find_decoder(model)) is None:
        return
    records = [get_record(read_adapter_config(file.parent, {})) for file in _find_adapter_configs(directory)]
    config = type(decoder.config).from_pretrained(directory) if (directory / _CONFIG_FILE).is_file() else None
    if config is not None:
        settings = get_settings(config)
        records = [create_record(settings, {}, config) if settings else None]
    saved_settings = [
        record and parse_settings(record["rope_parameters"], get_architecture(decoder.config)) for record in records
    ]
    for record in filter(None, records):
        check_base_config(decoder.config, record)
    for saved in saved_settings or _infer_format_2_settings(decoder):
        active_settings = get_active_settings(decoder)
        if saved == active_settings:
            continue
        if not (saved and adopt_saved_settings(model, saved)):
            raise ValueError(
                f"{directory} was trained with {saved or 'the stock encoding'}, but the model uses "
                f"{active_settings or 'the stock encoding'}. Resume with the same rope_scaling, or load the "
                "checkpoint with from_pretrained and start a new run."
            )
        sync_adapter_configs(model)
        for name in "ref_model", "teacher_model":  # TRL builds these with the policy's settings
            if (other := getattr(trainer, name, None)) is not None and get_active_settings(other) == active_settings:
                adopt_saved_settings(other, saved)
    if config is not None:
        check_saved_offsets(decoder, config, directory)
    if any(iter_jordan_modules(model)) and any(map(_lacks_metadata, _list_loaded_checkpoints(directory))):
        allow_missing_metadata(model)  # for the whole run, since its best checkpoint may be loaded at the end


def _list_loaded_checkpoints(directory: Path) -> list[Path]:
    """Return `directory` and the run's best checkpoint, which an earlier release may have saved."""
    state_file = directory / _STATE_FILE
    best_checkpoint = json.loads(state_file.read_bytes()).get("best_model_checkpoint") if state_file.is_file() else None
    return [directory, Path(best_checkpoint)] if best_checkpoint and Path(best_checkpoint).is_dir() else [directory]


def _lacks_metadata(directory: Path) -> bool:
    """Whether the checkpoint has no `meaning` tensors. Without safetensors files, its format version decides."""
    if files := [*directory.glob("*model*.safetensors"), *directory.glob("*/adapter_model.safetensors")]:
        tensors = read_jordan_tensors(files)
        return bool(tensors) and not any(key.endswith(METADATA_NAME) for key in tensors)
    if not (directory / _CONFIG_FILE).is_file():
        return True
    config = AutoConfig.from_pretrained(directory, trust_remote_code=False)
    return get_history(get_text_config(config)).saved_format_version in (1, 2)


def _find_adapter_configs(directory: Path) -> list[Path]:
    return [*directory.glob(FILE), *directory.glob(f"*/{FILE}")]


def _infer_format_2_settings(decoder: Decoder) -> list[Settings]:
    """Infer the settings of a sharded checkpoint without a config (before format 3) from the format 2 defaults."""
    active_settings = get_active_settings(decoder)
    if active_settings is None or get_provenance(decoder).parameters.get("rope_type") == active_settings.rope_type:
        return []
    parameters, explicit_keys = (
        active_settings.to_dict(),
        {key for override in get_explicit_overrides(decoder.config).overrides for key in override},
    )
    defaults = active_settings.method.format_2_defaults if active_settings.method else {}
    unset_defaults = {key: value for key, value in defaults.items() if key not in explicit_keys}
    return [parse_settings(parameters | unset_defaults, get_architecture(decoder.config))]


class SaveConfigCallback(TrainerCallback):
    """Saves config.json, which Trainer omits from a sharded checkpoint."""

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, model: Any = None, **_: Any
    ) -> None:
        directory = Path(str(args.output_dir), f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
        if (
            args.should_save
            and directory.is_dir()
            and not ((directory / _CONFIG_FILE).exists() or _find_adapter_configs(directory))
        ):
            get_decoder(model).config.save_pretrained(directory)
