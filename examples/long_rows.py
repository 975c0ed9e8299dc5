"""LoRA on sequences that are too long for one GPU. Only the launch config enables sequence parallelism.

accelerate launch --config_file examples/sequence_parallel.yaml examples/long_rows.py --text books.txt
"""

import torch
import typer
from accelerate import PartialState
from common import load_text, split_windows
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from hf_rope_ext.cli.options import parse_rope  # any import of the package registers its types


def main(
    model: str = "Qwen/Qwen3.8-27B",
    rope: str = "jordan_stabilized",
    text: str | None = None,
    out: str = "outputs/long_rows",
    steps: int = 50,
    length: int = 262_144,
) -> None:
    cpu = not torch.accelerator.is_available()
    PartialState(cpu=cpu)  # before loading, so that only rank 0 reads the weights
    tokenizer = AutoTokenizer.from_pretrained(model)
    windows, _ = split_windows(tokenizer(load_text(text), verbose=False).input_ids, length, held_out=1)
    plugin_model = AutoModelForCausalLM.from_pretrained(model, rope_scaling=parse_rope(rope), dtype=torch.bfloat16)
    schedule = {"max_steps": steps, "per_device_train_batch_size": 1, "learning_rate": 1e-4, "logging_steps": 1}
    # SFTTrainer computes the loss in tiles over the vocabulary, and never materializes a sequence's full logits.
    # Without max_length=None it would truncate every sequence to 1,024 tokens.
    trainer = SFTTrainer(
        plugin_model,
        SFTConfig(out, max_length=None, bf16=True, gradient_checkpointing=True, report_to=[], use_cpu=cpu, **schedule),
        train_dataset=Dataset.from_list(windows),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    typer.run(main)
