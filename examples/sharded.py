"""Full fine-tuning of a large model under FSDP2.

accelerate launch --config_file examples/fsdp2.yaml examples/sharded.py --text book.txt
"""

import torch
import typer
from accelerate import PartialState
from common import load_text, split_windows, train
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_rope_ext.cli.options import parse_rope  # any import of the package registers its types


def main(
    model: str = "Qwen/Qwen3.8-27B",
    rope: str = '{"rope_type": "jordan_stabilized", "base_rope_type": "yarn-1M", "factor": 4}',
    text: str | None = None,
    out: str = "outputs/sharded",
    steps: int = 200,
    length: int = 8192,
) -> None:
    PartialState(cpu=not torch.accelerator.is_available())  # before loading, so that only rank 0 reads the weights
    tokenizer = AutoTokenizer.from_pretrained(model)
    training_windows, _ = split_windows(tokenizer(load_text(text), verbose=False).input_ids, length, held_out=1)
    plugin_model = AutoModelForCausalLM.from_pretrained(model, rope_scaling=parse_rope(rope), dtype=torch.bfloat16)
    trainer = train(
        plugin_model, training_windows, out, steps=steps, learning_rate=1e-5, bf16=True, gradient_checkpointing=True
    )
    if trainer.is_world_process_zero():
        tokenizer.save_pretrained(out)


if __name__ == "__main__":
    typer.run(main)
