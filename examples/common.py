"""Helpers shared by the examples: text loading, windowing, evaluation and a minimal Trainer setup."""

import math
from pydoc_data.topics import topics

import torch
from transformers import Trainer, TrainingArguments

from hf_rope_ext.evaluation.text import read_text


def load_text(source: str | None) -> str:
    """Loads `source`, a text file or a Hub data set. None loads the language reference that ships with Python."""
    return "\n".join(topics.values()) if source is None else read_text(source)


def split_windows(ids: list[int], length: int, held_out: int) -> tuple[list[dict], list[dict]]:
    """Splits `ids` into windows of `length` tokens. Returns the training windows and the last `held_out` windows."""
    if len(ids) < (held_out + 1) * length:
        raise SystemExit(f"The text has {len(ids):,} tokens, but {(held_out + 1) * length:,} are required.")
    windows = [{"input_ids": window, "labels": window} for window in torch.tensor(ids).unfold(0, length, length)]
    return windows[:-held_out], windows[-held_out:]


@torch.no_grad()
def compute_mean_loss(model, windows: list[dict]) -> float:
    model.eval()
    batches = (window["input_ids"][None].to(model.device) for window in windows)
    return sum(float(model(input_ids=ids, labels=ids).loss) for ids in batches) / len(windows)


def compute_perplexity(model, windows: list[dict]) -> float:
    return math.exp(compute_mean_loss(model, windows))


def train(model, windows: list[dict], output_directory: str, *, steps: int, **options) -> Trainer:
    options = {"per_device_train_batch_size": 1, "logging_steps": max(1, steps // 4), "save_strategy": "no"} | options
    cpu = not torch.accelerator.is_available()
    arguments = TrainingArguments(output_directory, max_steps=steps, report_to=[], use_cpu=cpu, **options)
    trainer = Trainer(model, arguments, train_dataset=windows)
    trainer.train()
    trainer.save_model()
    return trainer
