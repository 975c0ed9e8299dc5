"""The tensor functions. They need torch only, and take (batch, heads, tokens, dim) tensors as SDPA does."""

from hf_rope_ext.attention.lag_attention import Envelope, alibi_slopes, lag_attention
from hf_rope_ext.attention.reference import reference_attention, reference_logits
from hf_rope_ext.attention.token_order import TokenOrder
from hf_rope_ext.methods.dual_chunk.attention import ChunkPlan, Chunks, dual_chunk_attention
from hf_rope_ext.methods.dual_chunk.reference import reference_chunk_logits
from hf_rope_ext.methods.jordan.operators import jordan_block, transform_keys, transform_queries
from hf_rope_ext.rotary.angles import Rotation, phases, to_turns, twist
from hf_rope_ext.rotary.grid import grid_positions
from hf_rope_ext.rotary.rotation import norm_rotate, rotate

__all__ = [
    "ChunkPlan",
    "Chunks",
    "Envelope",
    "Rotation",
    "TokenOrder",
    "alibi_slopes",
    "dual_chunk_attention",
    "grid_positions",
    "jordan_block",
    "lag_attention",
    "norm_rotate",
    "phases",
    "reference_attention",
    "reference_chunk_logits",
    "reference_logits",
    "rotate",
    "to_turns",
    "transform_keys",
    "transform_queries",
    "twist",
]
