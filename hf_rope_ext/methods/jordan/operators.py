"""The real Jordan block of Zhang (arXiv 2605.04217) and its action on queries and keys by absolute position.

These are for analysis and short sequences. They cancel catastrophically far from position 0, so models use
`lag_attention`.
"""

import torch


def jordan_block(
    lag: torch.Tensor,
    omega: torch.Tensor | float,
    gamma: torch.Tensor | float = 0.0,
    eta: torch.Tensor | float = 0.0,
    *,
    length_scale: float | None = None,
) -> torch.Tensor:
    """G(d) = e^(−γd) · [[Rot(ωd), η·s(d)·Rot(ωd)], [0, Rot(ωd)]], as (..., 4, 4); the arguments broadcast.

    It acts on (u₁, u₂, v₁, v₂), and a block's logit is (G(d) q) · k. With `length_scale`, s(d) = d / (1 + d/L), and
    G(a)·G(b) = G(a + b) no longer holds.

    Args:
        lag: the relative distance d.
        omega: the frequency ω, in radians per token.
        gamma: the decay rate γ.
        eta: the shear η.
        length_scale: L, or None for s(d) = d.
    """
    lag = lag if lag.is_floating_point() else lag.float()
    saturated = lag if length_scale is None else lag / (1 + lag / length_scale)
    angle, decay, shear = torch.broadcast_tensors(omega * lag, torch.exp(-gamma * lag), eta * saturated)
    cos, sin = decay * angle.cos(), decay * angle.sin()
    rotation = torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2))
    top = torch.cat([rotation, shear[..., None, None] * rotation], -1)
    return torch.cat([top, torch.cat([torch.zeros_like(rotation), rotation], -1)], -2)


def transform_keys(
    k: torch.Tensor, positions: torch.Tensor, omega: torch.Tensor, gamma: torch.Tensor, eta: torch.Tensor
) -> torch.Tensor:
    """The primal action A(j) = G(−j)ᵀ on unrotated keys.

    Args:
        k: (..., heads, tokens, dim).
        positions: (tokens,), relative to any origin.
        omega, gamma, eta: (blocks,) or (heads, blocks), as in `jordan_block`.
    """
    return _apply_blocks(_build_blocks(-positions, k, omega, gamma, eta).mT, k)


def transform_queries(
    q: torch.Tensor, positions: torch.Tensor, omega: torch.Tensor, gamma: torch.Tensor, eta: torch.Tensor
) -> torch.Tensor:
    """The contragredient action A(i)⁻ᵀ = G(i), so that its dot product with `transform_keys` is (G(i − j) q) · k.

    Args:
        q: (..., heads, tokens, dim), unrotated.
        positions, omega, gamma, eta: as in `transform_keys`, with the same origin.
    """
    return _apply_blocks(_build_blocks(positions, q, omega, gamma, eta), q)


def _build_blocks(positions: torch.Tensor, x: torch.Tensor, *per_block: torch.Tensor) -> torch.Tensor:
    dtype = torch.promote_types(x.dtype, torch.float32)
    omega, gamma, eta = (values.to(dtype).unsqueeze(-2) for values in per_block)
    return jordan_block(positions.to(dtype)[:, None], omega, gamma, eta)


def _apply_blocks(matrices: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    width = 4 * matrices.shape[-3]
    # Transformers' layout is (component, block, pair); the matrices need (block, pair, component).
    features = x[..., :width].unflatten(-1, (2, -1, 2)).movedim(-3, -1).flatten(-2).to(matrices.dtype)
    with torch.autocast(x.device.type, enabled=False):
        transformed = (matrices @ features[..., None]).squeeze(-1).unflatten(-1, (2, 2)).movedim(-1, -3).flatten(-3)
    return torch.cat([transformed.to(x.dtype), x[..., width:]], -1)
