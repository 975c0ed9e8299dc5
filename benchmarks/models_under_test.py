"""The models under test."""

import math
from typing import Any
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, DynamicCache, Qwen3_5TextConfig

import hf_rope_ext
from benchmarks.measure import DEVICE
from hf_rope_ext.sparse_prefill import attention as sparse

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROPE_SCALING = {
    "stock": None,
    "yarn-1M": {"rope_type": "yarn-1M", "factor": 4},
    "mrope-sectioned": {"rope_type": "mrope-sectioned"},
    "jordan": {"rope_type": "jordan_stabilized", "gamma": 1e-3, "eta": 1e-3},
}
# Approximate fraction of the scored blocks that sparse prefill selects on real text.
BLOCK_DENSITY = 0.06


def force_fixed_block_density() -> Any:
    """Scores and ranks blocks as usual, then selects the top BLOCK_DENSITY, because random keys are not sparse."""
    select_blocks = sparse.select_blocks

    def select_fixed_count(*arguments: Any) -> Any:
        blocks = select_blocks(*arguments)
        blocks.counts.fill_(math.ceil(BLOCK_DENSITY * blocks.ranking.shape[2]))
        return blocks

    return mock.patch.object(sparse, "select_blocks", select_fixed_count)


def build_hybrid_model(variant: str, dtype: torch.dtype = torch.float32, **overrides: Any) -> Any:
    """Builds a random model with Qwen3.8-27B's heads, rope settings and layer pattern, and hidden_size=256."""
    shape = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4}
    shape |= {"num_attention_heads": 24, "num_key_value_heads": 4, "head_dim": 256}
    shape |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "max_position_embeddings": 262_144}
    rope = {"rope_theta": 1e7, "partial_rotary_factor": 0.25}
    torch.manual_seed(0)
    config = Qwen3_5TextConfig(**shape | overrides, rope_parameters=rope)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    return model if variant == "stock" else hf_rope_ext.apply(model, ROPE_SCALING.get(variant, {"rope_type": variant}))


def build_attention_decoder(variant: str, dtype: torch.dtype, layer_count: int = 1, **overrides: Any) -> Any:
    """Builds a decoder of full-attention layers with minimal projections and MLPs, so that attention dominates."""
    layers = {"num_hidden_layers": layer_count, "layer_types": ["full_attention"] * layer_count}
    return build_hybrid_model(variant, dtype, hidden_size=64, intermediate_size=8, **layers, **overrides).model


def create_cache(model: Any, bits: tuple[int, int] | None) -> Any:
    return DynamicCache(config=model.config) if bits is None else hf_rope_ext.CompactCache(model.config, *bits)


def load_smollm2(variant: str, dtype: torch.dtype = torch.float32) -> Any:
    options = {} if variant == "stock" else {"rope_scaling": ROPE_SCALING.get(variant, {"rope_type": variant})}
    return AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=dtype, **options).to(DEVICE)


def create_input_ids(batch_size: int, length: int) -> torch.Tensor:
    return torch.randint(3, 256, (batch_size, length), generator=torch.Generator().manual_seed(0)).to(DEVICE)


@torch.no_grad()
def create_filled_cache(
    model: Any, length: int, batch_size: int = 1, cache: Any = None, prefill_chunk_size: int | None = None
) -> Any:
    """Fills a cache to `length` tokens. All but two have random keys and values: a real prefill would take hours."""
    cache = DynamicCache(config=model.config) if cache is None else cache
    model(create_input_ids(batch_size, 2), past_key_values=cache)
    for index, layer in enumerate(cache.layers):
        if (keys := getattr(layer, "keys", None)) is not None:
            update_length = prefill_chunk_size or length
            states = torch.randn(batch_size, keys.shape[1], 1024, model.config.head_dim).to(keys.device, model.dtype)
            states = states.repeat(1, 1, -(-update_length // 1024), 1)[:, :, :update_length]
            for cached_length in range(2, length, update_length):
                cache.update(*[states[:, :, : length - cached_length]] * 2, index)
        elif hasattr(layer, "cumulative_length_linear"):  # DeltaNet's token count, which `generate` reads
            layer.cumulative_length_linear += length - 2
    assert cache.get_seq_length() == length
    return cache
