"""An additional rotation of cached keys, which is applied inside attention so that the cache never changes."""

import torch

from hf_rope_ext.rotary.angles import Rotation, compute_phases
from hf_rope_ext.rotary.rotation import rotate, rotate_tile
from hf_rope_ext.utils.memoization import MemoizationScope, memoize
from hf_rope_ext.utils.memory import ScratchBuffers, get_compute_dtype


class KeyRotation(MemoizationScope):
    """Shifts each key by a number of positions. The layers of a forward pass share its tables.

    Args:
        shifts: (batch or 1, keys), the positions to add.
        cycles_per_token: `to_turns(inv_freq)`.
    """

    def __init__(self, shifts: torch.Tensor, cycles_per_token: torch.Tensor) -> None:
        self.shifts, self.cycles_per_token = shifts, cycles_per_token

    def rotate_range(self, k: torch.Tensor, start: int = 0, inverse: bool = False) -> torch.Tensor:
        """Rotate `k`, which holds the consecutive keys from index `start`."""
        cos, sin = memoize(self, self._compute_range, start, start + k.shape[2])
        return rotate(k, Rotation(cos, -sin if inverse else sin))

    def rotate_split(self, k: torch.Tensor, start: int, scratch: ScratchBuffers) -> torch.Tensor:
        """`rotate_range` with no gradient. The next call with the same `scratch` may overwrite the result."""
        if not k.is_cpu or k.dtype != get_compute_dtype(k):
            return self.rotate_range(k, start)
        cos, sin = memoize(self, self._compute_range, start, start + k.shape[2])
        return rotate_tile(k, cos[:, None], sin[:, None], scratch("rotated keys", *k.shape))

    def rotate_gathered(self, k: torch.Tensor, sequences: torch.Tensor | None, indices: torch.Tensor) -> torch.Tensor:
        """Rotate `k`, which holds the keys at `indices`, (batch or 1, keys), of these `sequences` or of all."""
        return rotate(k, memoize(self, self._compute_gathered, sequences, indices, len(k)))

    def _compute_range(self, start: int, stop: int) -> Rotation:
        return Rotation.of(compute_phases(self.shifts[:, start:stop], self.cycles_per_token))

    def _compute_gathered(self, sequences: torch.Tensor | None, indices: torch.Tensor, batch_size: int) -> Rotation:
        shifts = self.shifts if sequences is None or len(self.shifts) == 1 else self.shifts[sequences]
        shifts = shifts.expand(batch_size, -1).gather(1, indices.expand(batch_size, -1))
        return Rotation.of(compute_phases(shifts, self.cycles_per_token))
