"""DIRECTORY OUT: the rotary table that SGLang builds from each config in DIRECTORY, with its models' arguments."""

import json
import sys
from pathlib import Path

import torch
from sglang.srt.hf_transformers import get_config, get_context_length, get_hf_text_config, get_rope_config
from sglang.srt.layers.rotary_embedding import get_rope


def build_table(directory):
    config = get_hf_text_config(get_config(str(directory), trust_remote_code=False))
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    theta, scaling = get_rope_config(config)
    theta = config.rope_theta if config.model_type == "qwen3_next" else theta
    partial = getattr(config, "partial_rotary_factor", 1.0)
    rotary = get_rope(head_dim, head_dim, config.max_position_embeddings, theta, True, scaling, torch.float32, partial)
    sections = getattr(rotary, "mrope_section", None)
    return {"length": get_context_length(config), "sections": sections, "row": rotary.cos_sin_cache[1].tolist()}


Path(sys.argv[2]).write_text(
    json.dumps({directory.name: build_table(directory) for directory in Path(sys.argv[1]).iterdir()})
)
