"""The inputs and output of every attention backend, and the merge of two outputs."""

import math
from typing import NamedTuple

import torch

from hf_rope_ext.attention.token_order import TokenOrder
from hf_rope_ext.utils.memory import allocate_empty, allocate_token_major, get_compute_dtype

LOG2_E = 1 / math.log(2)
# The softmax LSE of a fully masked query. It is finite, so that −inf minus it is not NaN.
EMPTY_LSE = -1e30
# A single fp32 accumulator drifts by 2e-5 over a million keys, so none covers more keys than this.
MAX_ACCUMULATED_KEYS = 1 << 17


class AttentionInputs(NamedTuple):
    """Attention over one range of keys for each query. It is flat, so that `torch.library` can carry it."""

    q: torch.Tensor  # (batch, heads, queries, dim), rotated
    k: torch.Tensor  # (batch, kv_heads, keys, dim), rotated. It and v may both be quantized.
    v: torch.Tensor
    shear: torch.Tensor | None  # (batch, heads, queries, R/2): η·q_v with pair u's phase, multiplies k[..., 0:R:2]
    gamma: torch.Tensor | None  # (kv_heads, R/2): decay rate per rotary pair
    slopes: torch.Tensor | None  # (heads,)
    keys: torch.Tensor | None  # the three tensors of a TokenOrder
    queries: torch.Tensor | None
    first: torch.Tensor | None
    scale: float
    saturation: float  # 1/L in s(d) = d / (1 + d/L); 0 makes s(d) = d

    @classmethod
    def from_qkv(
        cls, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, order: TokenOrder | None, scale: float | None
    ) -> "AttentionInputs":
        keys, queries, first = order or (None, None, None)
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        return cls(q, k, v, None, None, None, keys, queries, first, scale, 0.0)

    @property
    def is_plain(self) -> bool:
        return self.shear is None and self.gamma is None and self.slopes is None

    @property
    def order(self) -> TokenOrder | None:
        if self.keys is None or self.queries is None or self.first is None:
            return None
        return TokenOrder(self.keys, self.queries, self.first)


class AttentionOutput(NamedTuple):
    out: torch.Tensor
    """(batch, heads, queries, dim); 0 for a query that sees no key."""
    softmax_lse: torch.Tensor
    """(batch, heads, queries, 1): the base-2 log of the softmax's denominator."""


def merge_attention_states(a: AttentionOutput, b: AttentionOutput) -> AttentionOutput:
    """Return attention over the keys of both `a` and `b`, in the compute dtype. May overwrite `a`."""
    dtype = a.softmax_lse.dtype
    weight = (b.softmax_lse - a.softmax_lse).div_(LOG2_E).sigmoid_()
    return AttentionOutput(
        a.out.to(dtype).lerp_(b.out.to(dtype), weight), torch.logaddexp2(a.softmax_lse, b.softmax_lse)
    )


def allocate_output(inputs: AttentionInputs) -> AttentionOutput:
    q = inputs.q
    return AttentionOutput(allocate_token_major(q), q.new_empty((*q.shape[:3], 1), dtype=get_compute_dtype(q)))


def allocate_grads(inputs: AttentionInputs) -> list[torch.Tensor]:
    """Allocate gradients for q, k, v, shear and gamma. That of an absent input is an empty tensor."""
    q, k, v, shear, gamma = inputs[:5]
    compute_dtype = get_compute_dtype(q)
    optional = [q.new_empty(0) if x is None else x.new_empty(x.shape) for x in (shear, gamma)]
    return [
        allocate_token_major(q),
        allocate_empty(k.shape, k, compute_dtype),
        allocate_empty(v.shape, v, compute_dtype),
        *optional,
    ]
