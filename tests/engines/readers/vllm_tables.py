"""DIRECTORY OUT: the rotary table that vLLM builds from each config in DIRECTORY, with its models' arguments."""

import json
import sys
from pathlib import Path

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.transformers_utils.config import get_config


def build_table(directory):
    config = get_config(directory, trust_remote_code=False).get_text_config()
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads

    def build_rotary(positions_factor, **changes):
        parameters, length = config.rope_parameters | changes, config.max_position_embeddings
        return get_rope(head_dim, length, True, parameters, torch.float32, mrope_positions_factor=positions_factor)

    return {
        "length": config.max_position_embeddings,
        "sections": getattr(build_rotary(1), "mrope_section", None),
        "row": build_rotary(1).cos_sin_cache[1].tolist(),
        # As for Qwen2.5-VL, and for the others with video pruning.
        "stretched": build_rotary(4).cos_sin_cache[1].tolist(),
        "remedied": build_rotary(4, beta_fast=128, beta_slow=4).cos_sin_cache[1].tolist(),
    }


with set_current_vllm_config(VllmConfig()):
    Path(sys.argv[2]).write_text(
        json.dumps({directory.name: build_table(directory) for directory in Path(sys.argv[1]).iterdir()})
    )
