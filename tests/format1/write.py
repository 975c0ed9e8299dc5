"""Wrote the files beside it. Run it in this folder, with commit e1622ab of the package on PYTHONPATH."""

from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, Qwen3_5TextConfig

import hf_rope_ext

ROPES = {
    "yarn": {"rope_type": "yarn-1M"},
    "per_request": {"rope_type": "yarn-1M", "factor": 4, "per_request": True},
    "jordan": {"rope_type": "jordan", "eta": 0.05, "length_scale": 32},
    "stabilized": {"rope_type": "jordan_stabilized", "length_scale": 16, "base_rope_type": "yarn-1M"},
}
shape = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "head_dim": 32}
shape |= {"num_attention_heads": 2, "num_key_value_heads": 1, "layer_types": ["linear_attention", "full_attention"]}
shape |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_key_head_dim": 4, "linear_value_head_dim": 4}
torch.manual_seed(0)
config = Qwen3_5TextConfig(**shape, max_position_embeddings=16, initializer_range=0.5)
AutoModelForCausalLM.from_config(config).save_pretrained("base")

expected = {"input_ids": torch.randint(16, (1, 24))}
for name, rope in ROPES.items():
    for kind in "checkpoint", "adapter":
        model = AutoModelForCausalLM.from_pretrained("base", rope_scaling=rope)
        if kind == "adapter":
            lora = LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM", init_lora_weights=False)
            model = get_peft_model(model, lora).eval()
        for parameter in hf_rope_ext.jordan_parameters(model):
            parameter.data += 0.05 * torch.randn_like(parameter)
        model.save_pretrained(f"{name}-{kind}")
        expected[f"{name}-{kind}"] = model(expected["input_ids"]).logits.detach()
save_file(expected, "logits.safetensors")
for file in [*Path().glob("*/README.md"), *Path().glob("*/generation_config.json")]:
    file.unlink()
