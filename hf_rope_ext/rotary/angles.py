"""Phases ω·position that are as accurate at position 2³¹ as at 0, without fp64 on the device.

A frequency is stored in cycles per token, as a 62-bit fixed-point fraction. Multiplying by an integer position and
dropping whole cycles is then exact integer arithmetic, and only the remainder, within ±π, is rounded to fp32.
"""

import math
from typing import NamedTuple

import torch

from hf_rope_ext.utils.memoization import MemoizationScope

# Two limbs of 31 bits, so that no product overflows int64.
_LIMB_BITS = 31
_LIMB_BASE = 1 << _LIMB_BITS


class Rotation(NamedTuple):
    """cos and sin of each rotary pair's phase, (batch or 1, tokens, pairs), times the attention factor."""

    cos: torch.Tensor
    sin: torch.Tensor

    @classmethod
    def of(cls, phases: torch.Tensor, amplitude: float | torch.Tensor = 1.0) -> "Rotation":
        """Build a rotation from phases.

        Args:
            phases: (batch or 1, tokens, pairs) in radians.
            amplitude: the attention factor, which multiplies cos and sin.
        """
        cos, sin = phases.cos(), phases.sin()
        if isinstance(amplitude, torch.Tensor) or amplitude != 1.0:
            return cls(cos * amplitude, sin * amplitude)
        return cls(cos, sin)

    def to(self, device: torch.device) -> "Rotation":
        return Rotation(self.cos.to(device), self.sin.to(device))


class MemoizedRotation(Rotation, MemoizationScope):
    """The rotation of one decode step. All layers share it, and the tensors derived from it."""


def to_turns(inv_freq: torch.Tensor) -> torch.Tensor:
    """Convert frequencies to fixed-point cycles per token: (whole cycles, high limb, low limb), on the CPU.

    Args:
        inv_freq: (..., pairs) radians per token.
    """
    cycles = inv_freq.detach().cpu().double() / math.tau
    high = cycles % 1 * _LIMB_BASE
    return torch.stack([cycles.floor(), high.floor(), high % 1 * _LIMB_BASE]).long()


def compute_phases(positions: torch.Tensor, turns: torch.Tensor, axes: torch.Tensor | None = None) -> torch.Tensor:
    """`phases`, for frequencies `turns` that `to_turns` has converted."""
    if positions.ndim == 2:
        positions = positions[..., None]
    elif positions.ndim == 3 and positions.shape[0] == 3 and axes is not None:
        positions = positions.permute(1, 2, 0)[..., axes]
    else:
        raise ValueError(
            f"positions has shape {tuple(positions.shape)}. Pass (batch, tokens), or (3, batch, tokens) together "
            "with `axes`, the position axis of each rotary pair."
        )
    whole_cycles, high, low = turns.unbind()
    integer_positions = positions.long()
    fraction = (
        integer_positions * high + (integer_positions * low >> _LIMB_BITS) + _LIMB_BASE // 2 & _LIMB_BASE - 1
    ) - _LIMB_BASE // 2
    angles = fraction.float() * (math.tau / _LIMB_BASE)
    if positions.is_floating_point():
        angles = (
            angles
            + (positions - integer_positions).float()
            * (whole_cycles + (high + low / _LIMB_BASE) / _LIMB_BASE)
            * math.tau
        )
    return angles


def phases(positions: torch.Tensor, inv_freq: torch.Tensor, axes: torch.Tensor | None = None) -> torch.Tensor:
    """Each rotary pair's phase modulo 2π, (batch, tokens, pairs) in fp32, within 1e-6 rad for |position| < 2³¹.

    Args:
        positions: (batch, tokens), or (3, batch, tokens) for time, height and width.
        inv_freq: (pairs,) radians per token.
        axes: (pairs,) for 3-D `positions`, the index of the axis that each pair uses.
    """
    return compute_phases(positions, to_turns(inv_freq).to(positions.device), axes)


def twist(phases: torch.Tensor) -> Rotation:
    """The rotation by each Jordan block's relative phase φ_u − φ_v, which maps a query's pair v to pair u's frame.

    Args:
        phases: (batch, tokens, pairs), in which pairs 2b and 2b + 1 are u and v of block b.
    """
    return Rotation.of(phases[..., 0::2] - phases[..., 1::2])
