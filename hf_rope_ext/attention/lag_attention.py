"""Causal attention that applies Jordan's decay and shear, and the ALiBi bias, from the relative distance."""

import math
from typing import NamedTuple

import torch

from hf_rope_ext.attention.autograd import attend
from hf_rope_ext.attention.inputs import AttentionInputs
from hf_rope_ext.attention.token_order import TokenOrder
from hf_rope_ext.quantization.kv import infer_quantization_spec, is_quantized
from hf_rope_ext.rotary.angles import Rotation
from hf_rope_ext.rotary.rotation import rotate, rotate_unchecked
from hf_rope_ext.utils.memoization import MemoizationScope, memoize
from hf_rope_ext.utils.memory import get_compute_dtype, needs_grad
from hf_rope_ext.utils.triton_support import use_triton


class Envelope(NamedTuple):
    """Decay and shear parameters. At relative distance d, block b couples rotary pairs u = 2b and v = 2b + 1:

    e^(−γ_b d) · [⟨q_u, k_u⟩ + ⟨q_v, k_v⟩ + η_b s(d) ⟨q_v, k_u⟩], and −slope_h · d for each query head.
    """

    gamma: torch.Tensor
    """(kv_heads, blocks), per token, at least 0."""
    eta: torch.Tensor
    """(kv_heads, blocks), per token."""
    length_scale: float | None = None
    """L in the stabilized s(d) = d / (1 + d/L). None gives the exact s(d) = d."""
    slopes: torch.Tensor | None = None
    """(heads,) ALiBi slopes. They get no gradient."""


class MemoizedEnvelope(Envelope, MemoizationScope):
    """One layer's envelope. Tensors derived from it are memoized across decode steps."""


def alibi_slopes(heads: int) -> torch.Tensor:
    """The slopes of Press et al. (arXiv 2108.12409), extended to any number of heads as in BLOOM.

    Args:
        heads: the number of query heads.
    """
    power = 1 << int(math.log2(heads))
    exponents = [*range(2, 2 * power + 1, 2), *range(1, 2 * (heads - power), 2)]
    return torch.tensor([2 ** (-4 * exponent / power) for exponent in exponents], dtype=torch.float32)


def lag_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    envelope: Envelope | None = None,
    *,
    twist: Rotation | None = None,
    order: TokenOrder | None = None,
    scale: float | None = None,
    sink_logits: torch.Tensor | None = None,
    scope: object = None,
) -> torch.Tensor:
    """Causal attention in memory linear in length, forward and backward. A query that sees no key gives 0.

    Args:
        q: (batch, heads, queries, dim), already rotated.
        k, v: (batch, kv_heads, keys, dim), with k already rotated.
        envelope: the decay and shear parameters, or None for plain attention.
        twist: `twist(phases)` of the queries. None means that each block's rotary pairs share one phase.
        order: padding and packed documents.
        scale: 1/√dim by default.
        sink_logits: (heads,), the logit of one more key, whose value is 0.
        scope: the `MemoizationScope` in which layers share what they derive from `order`. It changes no result.
    """
    check_inputs(q, k, v, envelope, order)
    inputs = AttentionInputs.from_qkv(q, k, v, order, scale)
    if envelope is not None:
        layout = q.shape[1], get_compute_dtype(q), q.device, not use_triton(q)
        gamma, eta, slopes = memoize(
            envelope, _prepare_envelope, envelope.gamma, envelope.eta, envelope.slopes, *layout
        )
        shear, saturation = (
            None if eta is None else _compute_shear(q, eta, twist),
            1 / (envelope.length_scale or math.inf),
        )
        inputs = AttentionInputs(q, k, v, shear, gamma, slopes, *inputs[6:10], saturation)
    return attend(inputs, None, sink_logits, scope, layer_scope=envelope)


def _prepare_envelope(
    gamma: torch.Tensor,
    eta: torch.Tensor,
    slopes: torch.Tensor | None,
    heads: int,
    dtype: torch.dtype,
    device: torch.device,
    drop_zeros: bool,
) -> tuple[torch.Tensor | None, ...]:
    """Return γ per rotary pair, η as (heads, 1, 2·blocks), and slopes. `drop_zeros` replaces an all-zero γ or η with
    None. It is off for Triton, where the check would be a device-to-host sync.
    """

    def is_needed(values: torch.Tensor) -> bool:
        return not drop_zeros or torch.compiler.is_compiling() or needs_grad(values) or bool(values.any())

    kv_heads, blocks = eta.shape
    by_head = kv_heads, heads // kv_heads, 2, blocks
    return (
        gamma.to(dtype).repeat_interleave(2, -1) if is_needed(gamma) else None,
        eta.to(dtype)[:, None, None].expand(by_head).reshape(heads, 1, 2 * blocks) if is_needed(eta) else None,
        None if slopes is None else slopes.to(device, dtype),
    )


def _compute_shear(q: torch.Tensor, eta: torch.Tensor, twist: Rotation | None) -> torch.Tensor:
    """η·q_v with rotary pair u's phase, (batch, heads, queries, 2·blocks)."""
    q_v = q[..., 1 : 2 * eta.shape[2] : 2]
    if q.shape[2] > 1 or q.requires_grad:  # otherwise promotion does as well, and saves a call
        q_v = q_v.to(eta.dtype)
    if twist is None:
        return q_v * eta
    # `rotate_unchecked` takes the fewest ops, but backward would save two more sequence-length tables per layer.
    saves_memory = q.is_cpu and needs_grad(q_v) and not use_triton(q_v)
    return (rotate if saves_memory else rotate_unchecked)(q_v, twist) * eta


def check_inputs(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, envelope: Envelope | None, order: TokenOrder | None
) -> None:
    (batch, heads, queries, dim), (_, kv_heads, keys, _) = q.shape, k.shape
    quantized = is_quantized(k) and is_quantized(v)
    if quantized:
        is_compatible = (
            infer_quantization_spec(k, dim, is_key=True)
            and infer_quantization_spec(v, dim, is_key=False)
            and k.shape[:3] == v.shape[:3]
        )
    else:
        is_compatible = k.shape == v.shape and k.shape[3] == dim
    if not is_compatible or k.shape[0] != batch or heads % kv_heads or not 0 < queries <= keys:
        raise ValueError(
            f"q {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)} do not fit. q must be (batch, heads, "
            "queries, dim) and k and v (batch, kv_heads, keys, dim), with heads a multiple of kv_heads and "
            "0 < queries ≤ keys."
        )
    if not (quantized or q.dtype == k.dtype == v.dtype):
        raise ValueError(f"q, k and v must share one dtype, but they are {q.dtype}, {k.dtype} and {v.dtype}.")
    if order is not None and [x.shape for x in order] != [(batch, keys), (batch, queries), (batch, queries)]:
        raise ValueError(
            f"order covers shapes {[tuple(x.shape) for x in order]}, but the inputs have {(batch, keys)} keys "
            f"and {(batch, queries)} queries. Build it from a mask for these inputs."
        )
    if envelope is not None:
        if envelope.slopes is not None and envelope.slopes.shape != (heads,):
            raise ValueError(f"slopes has shape {tuple(envelope.slopes.shape)}, but must be ({heads},): one per head.")
        shape = envelope.gamma.shape
        if len(shape) != 2 or shape != envelope.eta.shape or shape[0] != kv_heads or 4 * shape[1] > dim:
            raise ValueError(
                f"gamma {tuple(shape)} and eta {tuple(envelope.eta.shape)} must both be (kv_heads, blocks), "
                f"with {kv_heads} KV heads and at most {dim // 4} blocks."
            )
