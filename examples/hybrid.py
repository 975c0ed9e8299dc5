"""The quickstart on a small byte-level Qwen3.5 hybrid, trained here from scratch."""

import torch
import typer
from common import compute_perplexity, load_text, split_windows, train
from transformers import AutoModelForCausalLM, Qwen3_5TextConfig, set_seed

import hf_rope_ext
from hf_rope_ext.cli.options import parse_rope

# Qwen3.8-27B's pattern: every fourth layer is full attention, and a quarter of each head rotates.
CONFIG = Qwen3_5TextConfig(
    vocab_size=256,
    hidden_size=96,
    intermediate_size=192,
    num_hidden_layers=4,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=64,
    linear_key_head_dim=16,
    linear_value_head_dim=16,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    max_position_embeddings=1024,
    rope_parameters={"rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]},
)


def main(
    rope: str = "jordan_stabilized", text: str | None = None, out: str = "outputs/hybrid", steps: int = 150
) -> None:
    rope_scaling = parse_rope(rope)
    set_seed(0)
    training_windows, held_out = split_windows(list(load_text(text).encode()), 128, held_out=32)
    options = {"steps": steps, "per_device_train_batch_size": 8}
    upstream_model = AutoModelForCausalLM.from_config(CONFIG)
    train(upstream_model, training_windows, f"{out}/stock", learning_rate=5e-3, **options)

    plugin_model = AutoModelForCausalLM.from_pretrained(f"{out}/stock", rope_scaling=rope_scaling)
    print(f"\n{hf_rope_ext.describe(plugin_model)}")
    upstream_perplexity = compute_perplexity(upstream_model, held_out)
    plugin_perplexity = compute_perplexity(plugin_model, held_out)
    print(f"\nHeld-out perplexity: stock {upstream_perplexity:.4f}, {rope} {plugin_perplexity:.4f}\n")

    train(plugin_model, training_windows, f"{out}/tuned", learning_rate=2e-3, **options)
    reloaded = AutoModelForCausalLM.from_pretrained(f"{out}/tuned")
    tuned_perplexity = compute_perplexity(plugin_model, held_out)
    reloaded_perplexity = compute_perplexity(reloaded, held_out)
    print(f"\nFine-tuned: {tuned_perplexity:.4f}, reloaded: {reloaded_perplexity:.4f}")
    output_ids = reloaded.generate(torch.tensor([list(b"The object ")]), max_new_tokens=80, do_sample=True, top_k=4)
    print(f"\n{bytes(output_ids[0].tolist()).decode(errors='replace')}")


if __name__ == "__main__":
    typer.run(main)
