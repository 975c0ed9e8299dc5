"""Estimates the prefill memory other than weights and KV cache from a config.

The coefficients match Transformers' PyTorch implementations, rounded up. Fused kernels use less.
"""

import torch
from transformers import PreTrainedConfig

from hf_rope_ext.config.fields import get_architecture
from hf_rope_ext.config.layers import RECURRENT, get_layer_types, get_text_config

_FP32_BYTES = 4
_DELTANET_CHUNK_SIZE = 64


def get_activation_bytes(config: PreTrainedConfig, dtype: torch.dtype, token_count: int) -> int:
    """Return the peak bytes for a prefill chunk of `token_count`: the residual stream plus the largest sublayer."""
    text_config, element_bytes = get_text_config(config), dtype.itemsize
    hidden_size = text_config.hidden_size

    def get_first_value(*names: str) -> int:
        return next((value for name in names if (value := getattr(text_config, name, None))), 0)

    dense_width = max(
        get_first_value("intermediate_size"),
        get_first_value("shared_expert_intermediate_size", "shared_intermediate_size"),
    )
    expert_width = get_first_value("num_experts_per_tok") * (
        4 * hidden_size + 3 * get_first_value("moe_intermediate_size", "intermediate_size")
    )
    sublayer_bytes = [
        3 * _FP32_BYTES * hidden_size,  # normalization
        (3 * dense_width + expert_width) * element_bytes,
        (6 * element_bytes + 5 * _FP32_BYTES) * text_config.num_attention_heads * get_architecture(config).head_dim,
    ]
    if head_count := get_first_value("linear_num_value_heads"):
        sublayer_bytes.append(
            _FP32_BYTES
            * head_count
            * (12 * max(text_config.linear_key_head_dim, text_config.linear_value_head_dim) + 3 * _DELTANET_CHUNK_SIZE)
        )
    if head_count := get_first_value("mamba_n_heads"):
        sublayer_bytes.append(
            _FP32_BYTES
            * head_count
            * (8 * text_config.mamba_d_head + 4 * text_config.mamba_d_state + 3 * text_config.mamba_chunk_size)
        )
    return int(token_count * (4 * hidden_size * element_bytes + max(sublayer_bytes)))


def get_recurrent_bytes(config: PreTrainedConfig) -> int:
    """Return the bytes of DeltaNet or Mamba state in all layers, excluding the small convolution state."""
    text_config, layer_count = (
        get_text_config(config),
        sum(layer_type in RECURRENT for layer_type in get_layer_types(config)),
    )
    if head_count := getattr(text_config, "linear_num_value_heads", 0):
        return int(
            layer_count * _FP32_BYTES * head_count * text_config.linear_key_head_dim * text_config.linear_value_head_dim
        )
    if head_count := getattr(text_config, "mamba_n_heads", 0):
        return int(layer_count * _FP32_BYTES * head_count * text_config.mamba_d_head * text_config.mamba_d_state)
    return 0
