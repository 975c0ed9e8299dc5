"""Sequence parallelism (`cp_size` > 1) for Trainer and SFTTrainer.

accelerate gives all ranks of a group the same batch, and FSDP averages over all ranks. accelerate's own sharding, which
reorders tokens, is disabled. Every rank returns the full sequence's loss, so only the duplicates need rescaling.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import recursively_apply
from transformers.loss.loss_utils import ForCausalLMLoss

from hf_rope_ext.modeling.adapter_types import is_alora
from hf_rope_ext.modeling.context import CONTEXT_KEYWORD, ForwardContext
from hf_rope_ext.modeling.lookup import get_active_settings, get_decoder
from hf_rope_ext.modeling.sequence_shard import SequenceShard, create_sequence_parallel_error
from hf_rope_ext.training import sharded_layers
from hf_rope_ext.utils import patching

_IGNORE_INDEX = -100
_TRAINER_MODULE, _SFT_MODULE = "transformers.trainer", "trl.trainer.sft_trainer"
_TRAINER_ATTRIBUTES = (
    "_prepare_context_parallel_inputs",
    "_track_num_input_tokens",
    "_get_num_items_in_batch",
    "gather_function",
)
_PER_TOKEN_OUTPUTS = "log_probs", "entropy", "is_top1", "label_mask"  # SFTTrainer reads these, not logits


def enable_sequence_parallelism(trainer: Any) -> None:
    _check_options(trainer)
    _prepare_sharded_models(trainer.model)
    accelerator = trainer.accelerator
    for owner, names in (trainer, _TRAINER_ATTRIBUTES), (accelerator, ["_prepare_cp"]):
        if missing := [name for name in names if not hasattr(owner, name)]:
            raise patching.create_mismatch_error(f"{type(owner).__name__} has no {', '.join(missing)}")
    overrides, deduplicate = _TrainerOverrides(trainer), _deduplicate_gather(accelerator)
    vars(accelerator).update(
        _prepare_cp=_prepare_sharded_models, gather_for_metrics=deduplicate(accelerator.gather_for_metrics)
    )
    vars(trainer).update(
        _prepare_context_parallel_inputs=lambda model, inputs: (contextlib.nullcontext, inputs),
        _track_num_input_tokens=deduplicate(trainer._track_num_input_tokens),
        gather_function=accelerator.gather_for_metrics,
        compute_loss=overrides.compute_loss,
        prediction_step=overrides.prediction_step,
        floating_point_ops=overrides.floating_point_ops,
    )
    if accelerator.dataloader_config.dispatch_batches is None:  # dispatching gives each rank different data
        accelerator.dataloader_config.dispatch_batches = False
    single_label = torch.ones(1, 1, dtype=torch.long)
    label_count = trainer._get_num_items_in_batch(
        [{"labels": single_label, "shift_labels": single_label}], accelerator.device
    )
    if label_count is not None and label_count != overrides.group_count:
        raise patching.create_mismatch_error(
            f"under cp_size, Trainer counts {float(label_count):g} labels, not {overrides.group_count}"
        )


def _check_options(trainer: Any) -> None:
    args, model = trainer.args, trainer.model
    adapters = getattr(model, "peft_config", {}).values()
    unsupported = {
        f"{type(trainer).__name__}'s custom compute_loss": type(trainer).compute_loss.__module__
        not in (_TRAINER_MODULE, _SFT_MODULE),
        "a head or loss other than next-token prediction": getattr(model, "loss_function", None) is not ForCausalLMLoss,
        "compute_loss_func": trainer.compute_loss_func is not None,
        "label_smoothing_factor": args.label_smoothing_factor,
        "neftune_noise_alpha": args.neftune_noise_alpha,  # its magnitude depends on the shard length
        "average_tokens_across_devices=False": not args.average_tokens_across_devices,
        "eval_use_gather_object": args.eval_use_gather_object,
        "tensor parallelism": trainer.accelerator.parallelism_config.tp_size > 1,
        "an adapter other than LoRA, DoRA or IA3": any(
            adapter.peft_type not in ("LORA", "IA3") or is_alora(adapter) for adapter in adapters
        ),
    }
    if reasons := [name for name, present in unsupported.items() if present]:
        raise create_sequence_parallel_error(f"with {' or '.join(reasons)}. Use Trainer or SFTTrainer without it")


def _prepare_sharded_models(*objects: Any) -> tuple[Any, ...]:
    """Replace accelerate's `_prepare_cp`, which also receives a model that `model_init` creates later."""
    for model in objects:
        if isinstance(model, torch.nn.Module):
            if get_active_settings(model) is None:
                raise create_sequence_parallel_error(
                    "for a model with a stock rope type. Use a separate Trainer for it"
                )
            sharded_layers.enable_sequence_sharding(get_decoder(model))
    return objects


@contextlib.contextmanager
def _deduplicate_gather(accelerator: Accelerator) -> Iterator[None]:
    """Make `accelerator.gather` return only the data of each group's first rank."""
    shape, gather = (-1, accelerator.parallelism_config.cp_size), accelerator.gather

    def select_first_rank(x: torch.Tensor) -> torch.Tensor:
        return x.unflatten(0, (accelerator.num_processes, -1)).unflatten(0, shape)[:, 0].flatten(0, 1)

    accelerator.gather = lambda data: recursively_apply(select_first_rank, gather(data))
    try:
        yield
    finally:
        del accelerator.gather


class _TrainerOverrides:
    """Sequence-parallel replacements for a trainer's methods."""

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.trainer_class = trainer, type(trainer)
        self.group = trainer.accelerator.torch_device_mesh["cp"].get_group()
        self.group_size = self.group.size()
        self.group_count = trainer.accelerator.num_processes // self.group_size
        self.is_sft = self.trainer_class.compute_loss.__module__ == _SFT_MODULE
        self.returns_logits = False

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        return int(self.trainer_class.floating_point_ops(self.trainer, inputs)) // self.group_size

    def prediction_step(self, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any) -> Any:
        """Run unsharded if every rank must return the logits, since they dominate memory anyway."""
        self.returns_logits = not prediction_loss_only
        try:
            return self.trainer_class.prediction_step(
                self.trainer, model, inputs, prediction_loss_only, *args, **kwargs
            )
        finally:
            self.returns_logits = False

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        labels = _get_shifted_labels(inputs)
        shard = SequenceShard(self.group, labels.shape[1], labels.device)
        _check_same_batch(shard, labels, inputs.get("input_ids", labels))
        label_count = num_items_in_batch
        model_losses: list[torch.Tensor] = []  # the model's loss, if it has no auxiliary loss
        if not self.returns_logits:
            model = functools.partial(self._forward, model, shard, labels, label_count, model_losses)
        # Given a label count, both multiply by the world size: Trainer the total loss, SFTTrainer only the mean.
        replica_count = 1 if label_count is None else self.group_size
        scaled_count = label_count * replica_count if self.is_sft and label_count is not None else label_count
        result = self.trainer_class.compute_loss(
            self.trainer, model, inputs, return_outputs, num_items_in_batch=scaled_count
        )
        loss = result[0] if return_outputs else result
        loss = loss if self.is_sft else loss / replica_count
        if model_losses and getattr(self.trainer.args, "loss_type", "nll") == "nll":
            expected = model_losses[0] * (1 if label_count is None else self.group_count)
            if not torch.isclose(loss.float(), expected.float(), rtol=0.1, atol=1e-3, equal_nan=True):
                raise patching.create_mismatch_error(
                    f"under cp_size, {self.trainer_class.__name__} returned loss={loss:g}, expected {expected:g}"
                )
        return (loss, result[1]) if return_outputs else loss

    def _forward(
        self,
        model: Any,
        shard: SequenceShard,
        labels: torch.Tensor,
        label_count: Any,
        model_losses: list[torch.Tensor],
        /,
        **inputs: Any,
    ) -> Any:
        if self.is_sft and not inputs.get("fused_lm_head"):
            raise patching.create_mismatch_error(
                "under cp_size, SFTTrainer must compute its loss with fused_lm_head, as in TRL 1.21"
            )
        inputs |= {
            CONTEXT_KEYWORD: ForwardContext(sequence_shard=shard),
            "labels": labels[:, :0],  # empty, so that a loss that shifts labels within the shard fails
            "shift_labels": labels[:, shard.token_indices].masked_fill(shard.slots >= shard.length, _IGNORE_INDEX),
            "num_items_in_batch": ((labels != _IGNORE_INDEX).sum() if label_count is None else label_count)
            / self.group_size,
        }
        outputs = model(**inputs)
        outputs.loss = shard.gather(outputs.loss).mean()
        for name in _PER_TOKEN_OUTPUTS if self.is_sft else ():
            outputs[name] = shard.gather_sequence(outputs[name])
        if outputs.get("aux_loss") is None:
            model_losses.append(outputs.loss.detach().clone())
        return outputs


def _get_shifted_labels(inputs: dict[str, Any]) -> torch.Tensor:
    """Shift the labels before sharding, so that a shard's last token predicts the next shard's first."""
    if inputs.get("shift_labels") is not None:
        return torch.as_tensor(inputs["shift_labels"])
    if inputs.get("labels") is None:
        raise create_sequence_parallel_error(
            "for a batch without labels. Return labels from the dataset or the collator"
        )
    return F.pad(inputs["labels"][:, 1:], (0, 1), value=_IGNORE_INDEX)


def _check_same_batch(shard: SequenceShard, *tensors: torch.Tensor) -> None:
    values = torch.cat([tensor.flatten() for tensor in tensors]).long()
    checksums = shard.gather(((values + 1) * torch.arange(1, len(values) + 1, device=values.device)).sum())
    if (checksums != checksums[0]).any():
        raise create_sequence_parallel_error(
            "that received different batches. Leave dispatch_batches unset, and use the same seed on all ranks for "
            "any randomness in the dataset or the collator"
        )
