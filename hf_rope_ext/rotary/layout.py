"""The order of the rotary dims within a head."""

import torch


def deinterleave_rotary_dims(x: torch.Tensor, pair_count: int) -> torch.Tensor:
    """Reorder interleaved rotary pairs (2p, 2p + 1) to the layout (p, p + pair_count) that `ops` uses."""
    rotary, unrotated = x.split([2 * pair_count, x.shape[-1] - 2 * pair_count], -1)
    return torch.cat([rotary.unflatten(-1, (pair_count, 2)).transpose(-1, -2).flatten(-2), unrotated], -1)
