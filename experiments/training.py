"""The Trainer setup shared by all experiments."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PrinterCallback, Trainer, TrainingArguments

from hf_rope_ext.methods.jordan.parameters import OFFSET_NAMES, JordanParameters

IGNORE_INDEX = -100
"""The label of a token that has no loss."""


@dataclass(frozen=True)
class TrainingBudget:
    """Sequence length, step count, batch size and learning rate. The field names are keys in the result files."""

    length: int
    steps: int
    batch: int
    rate: float

    @property
    def samples(self) -> int:
        return self.steps * self.batch


def train(
    model: Any, samples: Sequence[dict[str, torch.Tensor]], budget: TrainingBudget, seed: int, jordan_rate: float = 1.0
) -> dict[str, Any]:
    """Trains with AdamW, 5% warm-up and linear decay. `jordan_rate` multiplies the learning rate of γ and η."""
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    offsets = [trainable.pop(name) for name in list(trainable) if name.endswith(OFFSET_NAMES)]
    groups = [
        {"params": [parameter for parameter in trainable.values() if parameter.ndim > 1], "weight_decay": 0.01},
        {"params": [parameter for parameter in trainable.values() if parameter.ndim <= 1]},
        {"params": offsets, "lr": budget.rate * jordan_rate},
    ]
    with tempfile.TemporaryDirectory() as output_directory:
        arguments = TrainingArguments(
            output_directory,
            max_steps=budget.steps,
            per_device_train_batch_size=budget.batch,
            warmup_steps=budget.steps // 20,
            logging_steps=max(1, budget.steps // 8),
            seed=seed,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            use_cpu=not torch.cuda.is_available(),
        )
        if arguments.n_gpu > 1:
            raise ValueError(
                f"n_gpu={arguments.n_gpu} would multiply the batch size. Select one GPU with CUDA_VISIBLE_DEVICES."
            )
        optimizer = torch.optim.AdamW(groups, budget.rate, weight_decay=0, fused=True)
        trainer = Trainer(model, arguments, train_dataset=samples, optimizers=(optimizer, None))
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise ValueError(f"Training diverged at a learning rate of {budget.rate}. Lower it in the profile.")
    model.eval()
    losses = [round(entry["loss"], 4) for entry in trainer.state.log_history if "loss" in entry]
    return {"training_loss": losses} | _summarize_jordan_values(model)


def sample_windows(ids: torch.Tensor, length: int, count: int, seed: int) -> list[dict[str, torch.Tensor]]:
    """Returns `count` language-modeling samples of `length` tokens that start at random offsets in `ids`."""
    starts = torch.randint(len(ids) - length + 1, (count,), generator=torch.Generator().manual_seed(seed))
    return [dict.fromkeys(("input_ids", "labels"), ids[start : start + length]) for start in starts.tolist()]


@torch.no_grad()
def _summarize_jordan_values(model: Any) -> dict[str, Any]:
    """Returns the mean and maximum absolute value of the per-token γ and η."""
    modules = [
        module
        for name, module in model.named_modules()
        if isinstance(module, JordanParameters) and not name.endswith("original_module")  # PEFT's frozen copy
    ]
    values = [torch.stack(layer_values).abs() for layer_values in zip(*(module() for module in modules), strict=True)]
    return {
        name: {"mean": float(value.mean()), "max": float(value.max())}
        for name, value in zip(("gamma", "eta"), values, strict=False)
    }
