"""Configures a Trainer's callbacks, sequence parallelism and model card."""

import functools
from typing import TYPE_CHECKING, Any

from hf_rope_ext.checkpoints.model_cards import write_model_card_section
from hf_rope_ext.methods.jordan.callback import JordanCallback
from hf_rope_ext.methods.jordan.settings import get_jordan_settings
from hf_rope_ext.methods.jordan.sharding import restore_precision
from hf_rope_ext.modeling.install import check_config_matches_model
from hf_rope_ext.modeling.lookup import get_active_settings
from hf_rope_ext.training.resume import SaveConfigCallback
from hf_rope_ext.training.sequence_parallel import enable_sequence_parallelism
from hf_rope_ext.training.trl import prepare_trl

if TYPE_CHECKING:
    from transformers import Trainer


def prepare_trainer(trainer: "Trainer") -> None:
    """Run at the end of `Trainer.__init__`, before a subclass's constructor has finished."""
    assert trainer.model is not None
    check_config_matches_model(trainer.model)  # fail now, not at the first checkpoint
    settings = get_active_settings(trainer.model)
    if settings is None:
        return
    vars(trainer)["create_model_card"] = functools.partial(_create_model_card, trainer)
    trainer.add_callback(SaveConfigCallback)
    if get_jordan_settings(settings):
        restore_precision(trainer.model)
        # Insert it first, so that the reporting callbacks receive its statistics.
        trainer.callback_handler.callbacks.insert(0, trainer.pop_callback(JordanCallback) or JordanCallback())
    if getattr(trainer.accelerator.parallelism_config, "cp_size", 1) > 1:
        enable_sequence_parallelism(trainer)
    if any(base.__module__.startswith("trl.") for base in type(trainer).__mro__):
        prepare_trl(trainer, settings)


def _create_model_card(trainer: "Trainer", *args: Any, **kwargs: Any) -> Any:
    result = type(trainer).create_model_card(trainer, *args, **kwargs)
    if trainer.is_world_process_zero() and trainer.args.output_dir:
        write_model_card_section(trainer.model, trainer.args.output_dir)
    return result
