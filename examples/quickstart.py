"""Extend a pretrained model past its native length, then fine-tune it briefly, save it, reload it and generate."""

import torch
import typer
from common import compute_perplexity, load_text, split_windows, train
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_rope_ext
from hf_rope_ext.cli.options import parse_rope
from hf_rope_ext.evaluation.perplexity import token_losses


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    rope: str = typer.Option("self_extend", help="A rope type name, or rope_scaling as JSON."),
    text: str | None = typer.Option(None, help="A text file or a Hub data set. Default: Python's language reference."),
    out: str = "outputs/quickstart",
    steps: int = 12,
    length: int = typer.Option(512, help="Tokens in each training window."),
    long: int = typer.Option(12_288, help="Tokens in the long evaluation text. SmolLM2 was trained on 8,192."),
) -> None:
    plugin_model = AutoModelForCausalLM.from_pretrained(model, rope_scaling=parse_rope(rope), dtype=torch.float32)
    print(hf_rope_ext.describe(plugin_model))
    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = tokenizer(load_text(text), verbose=False).input_ids
    training_windows, held_out = split_windows(ids, length, held_out=4)

    upstream_model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    upstream_perplexity = compute_perplexity(upstream_model, held_out)
    plugin_perplexity = compute_perplexity(plugin_model, held_out)
    print(f"\nHeld-out perplexity: stock {upstream_perplexity:.4f}, {rope} {plugin_perplexity:.4f}")
    if (long := min(long, len(ids))) > (native_length := upstream_model.config.max_position_embeddings):
        before, after = (
            token_losses(variant, torch.tensor(ids[:long]))[native_length - 1 :].mean().exp()
            for variant in (upstream_model, plugin_model)
        )
        print(f"Perplexity from token {native_length:,} to {long:,}: stock {before:.1f}, {rope} {after:.1f}\n")
    del upstream_model

    train(plugin_model, training_windows, out, steps=steps, learning_rate=5e-5)
    tokenizer.save_pretrained(out)
    reloaded = AutoModelForCausalLM.from_pretrained(out)
    tuned_perplexity = compute_perplexity(plugin_model, held_out)
    reloaded_perplexity = compute_perplexity(reloaded, held_out)
    print(f"\nFine-tuned: {tuned_perplexity:.4f}, reloaded from {out}: {reloaded_perplexity:.4f}")

    prompt = tokenizer('The "while" statement is used for', return_tensors="pt")
    output_ids = reloaded.generate(**prompt, max_new_tokens=min(40, length), do_sample=False)
    print(f"\n{tokenizer.decode(output_ids[0], skip_special_tokens=True)}")


if __name__ == "__main__":
    typer.run(main)
