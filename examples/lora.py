"""LoRA under another positional encoding. The adapter stores the rope settings, γ and η."""

import torch
import typer
from common import compute_mean_loss, load_text, split_windows, train
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

from hf_rope_ext.cli.options import parse_rope  # any import of the package registers its types


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    rope: str = "jordan_stabilized",
    text: str | None = typer.Option(None, help="A text file or a Hub data set."),
    out: str = "outputs/lora",
    steps: int = 30,
    length: int = 512,
) -> None:
    set_seed(0)
    base = AutoModelForCausalLM.from_pretrained(model, rope_scaling=parse_rope(rope), dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(model)(load_text(text), verbose=False).input_ids
    training_windows, held_out = split_windows(ids, length, held_out=4)

    tuned = get_peft_model(base, LoraConfig(r=8, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"))
    before = compute_mean_loss(tuned, held_out)
    train(tuned, training_windows, out, steps=steps, learning_rate=2e-4)
    reloaded = AutoPeftModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    print(f"Held-out loss: {before:.4f} before, {compute_mean_loss(tuned, held_out):.4f} after, ", end="")
    print(f"{compute_mean_loss(reloaded, held_out):.4f} reloaded from {out}")


if __name__ == "__main__":
    typer.run(main)
