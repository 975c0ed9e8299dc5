"""Wrote the files beside it. Run it in this directory with commit d37f0b7 on PYTHONPATH.

Run it under Transformers 5.27, then under 5.17, whose cache layers have other attributes and which adds one reader.
"""

from pathlib import Path

import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

import hf_rope_ext

DUAL_CHUNK = {"rope_type": "dual_chunk"}
JORDAN = {"rope_type": "jordan_stabilized", "length_scale": 16}
YARN = {"rope_type": "yarn-1M"}
TOKEN_IDS = torch.randint(16, (1, 48), generator=torch.Generator().manual_seed(0))  # three times the native length
PREFIX, PROMPT = TOKEN_IDS.split([41, 7], 1)
GENERATE = {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}


def write_base_models():
    shape = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 16}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.5, "num_hidden_layers": 2}
    shape |= {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
    hybrid = {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"], "linear_value_head_dim": 4}
    hybrid |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_key_head_dim": 4}
    indexer = {"hc_count": 2, "hc_lowrank": 4, "indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32}
    indexer |= {"indexer_budget": 8, "indexer_compress_ratio": 2}
    sliding = {"head_dim": 16, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
    torch.manual_seed(0)
    for name, model_type, fields in (
        ("base", "qwen3_5_text", hybrid),
        ("sliding-base", "olmo3", sliding),
        ("indexer-base", "qwen4_text", hybrid | indexer),
        ("glm-base", "glm4", {"head_dim": 16}),
    ):
        AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **shape | fields)).save_pretrained(name)


def write_tuned_model(name, rope):
    model = AutoModelForCausalLM.from_pretrained("base", rope_scaling=rope)
    if name.endswith("adapter"):
        lora = LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM", init_lora_weights=False)
        model = get_peft_model(model, lora).eval()
    for parameter in hf_rope_ext.jordan_parameters(model):
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(name)
    return model(TOKEN_IDS).logits


def write_reader(name, base, rope, bits=None):
    model = AutoModelForCausalLM.from_pretrained(base, rope_scaling=rope)
    reader = hf_rope_ext.Reader(model, bits and hf_rope_ext.CompactCache(model.config, *bits))
    reader.reserve(5000).read(PREFIX).save(name)
    save_file({"logits": torch.cat(reader.generate(PROMPT, **GENERATE).logits)}, f"{name}/expected.safetensors")


def write_cache(name, base, rope):
    model = AutoModelForCausalLM.from_pretrained(base, rope_scaling=rope)
    cache = hf_rope_ext.CompactCache(model.config, 8, 4)
    for chunk in PREFIX.split(30, 1):
        model(chunk, cache=cache)
    torch.save(cache, f"{name}.pt")
    return model(PROMPT, cache=cache).logits


torch.set_grad_enabled(False)
if transformers.__version__.startswith("5.17"):
    write_reader("reader-transformers-5.17", "base", DUAL_CHUNK)
else:
    write_base_models()
    logits = {"input_ids": TOKEN_IDS}
    for name, rope in ("dual_chunk", DUAL_CHUNK), ("jordan", JORDAN):
        logits |= {each: write_tuned_model(each, rope) for each in (f"{name}-checkpoint", f"{name}-adapter")}
    save_file(logits, "logits.safetensors")
    write_reader("reader-16", "base", DUAL_CHUNK)
    write_reader("reader-8", "base", YARN, (8, 8))
    write_reader("reader-4", "base", JORDAN, (4, 4))
    write_reader("reader-sliding", "sliding-base", DUAL_CHUNK)
    write_reader("reader-indexer", "indexer-base", YARN, (8, 4))
    write_reader("reader-glm", "glm-base", DUAL_CHUNK, (8, 4))
    caches = {
        "cache": write_cache("cache", "base", DUAL_CHUNK),
        "cache-indexer": write_cache("cache-indexer", "indexer-base", YARN | {"factor": 4}),
        "cache-glm": write_cache("cache-glm", "glm-base", DUAL_CHUNK),
    }
    save_file(caches, "cache-logits.safetensors")
    for file in [*Path().glob("*/README.md"), *Path().glob("*/generation_config.json")]:
        file.unlink()
