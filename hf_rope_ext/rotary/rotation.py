"""Partial rotation of queries and keys.

x is (batch, heads, tokens, dim), with any strides. Rotary pair p is dims (p, p + pair_count). The dims from
2 · pair_count on are not rotated.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from hf_rope_ext.rotary.angles import Rotation
from hf_rope_ext.utils.memoization import memoize
from hf_rope_ext.utils.memory import allocate_token_major, get_compute_dtype, needs_grad
from hf_rope_ext.utils.triton_support import use_triton

# Elements per CPU tile. A tile stays in cache, so several passes over it cost little more than one.
_TILE_ELEMENTS = 1 << 20
# Up to this size, the number of op calls matters more than the number of passes over memory.
_MAX_UNTILED_ELEMENTS = 1 << 15


def rotate(x: torch.Tensor, rotation: Rotation) -> torch.Tensor:
    """Rotate the rotary pairs of `x`. The result has x's dtype and is rounded once.

    Args:
        x: (batch, heads, tokens, dim) queries or keys.
        rotation: cos and sin, each (batch or 1, tokens, pairs), with 2 · pairs ≤ dim.
    """
    cos, sin = rotation
    batch, _, token_count, dim = x.shape
    table_shape = cos.shape
    if (
        table_shape != sin.shape
        or len(table_shape) != 3
        or table_shape[0] not in (1, batch)
        or table_shape[1] != token_count
        or 2 * table_shape[2] > dim
    ):
        raise ValueError(
            f"rotation (cos {tuple(table_shape)}, sin {tuple(sin.shape)}) does not match x {tuple(x.shape)}. cos and "
            "sin must be (batch or 1, tokens, pairs) and x (batch, heads, tokens, dim), with 2 · pairs ≤ dim."
        )
    if cos.requires_grad or sin.requires_grad:
        return _rotate_functional(x, cos, sin)
    if use_triton(x):
        from hf_rope_ext.rotary import triton_kernel

        return triton_kernel.rotate(x, cos, sin)
    if torch.compiler.is_compiling():
        return _rotate_functional(x, cos, sin)
    if needs_grad(x):
        return _TiledRotation.apply(x, cos, sin)
    return _rotate_untiled(x, rotation) if x.numel() <= _MAX_UNTILED_ELEMENTS else _rotate_tiled(x, cos, sin)


def norm_rotate(
    x: torch.Tensor, rotation: Rotation, weight: torch.Tensor | None = None, eps: float = 1e-6
) -> torch.Tensor:
    """`rotate(rms_norm(x) * weight, rotation)`, computed in at least fp32 and rounded once to x's dtype.

    Args:
        x: (batch, heads, tokens, dim) queries or keys.
        rotation: as in `rotate`.
        weight: (dim,) RMSNorm weight. If None, `x` is rotated without normalization.
        eps: added to the mean square of each head.
    """
    if weight is None:
        return rotate(x, rotation)
    dim, dtype = x.shape[-1], get_compute_dtype(x)
    if weight.shape != (dim,):
        raise ValueError(f"weight has shape {tuple(weight.shape)}, but must be ({dim},), one value per head dim.")
    return rotate(F.rms_norm(x.to(dtype), (dim,), weight.to(dtype), eps), rotation).to(x.dtype)


def _rotate_functional(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Uses only out-of-place ops, so it is differentiable in cos and sin, and a compiler can fuse it."""
    y = x.transpose(1, 2).to(get_compute_dtype(x))
    pair_count = cos.shape[-1]
    cos, sin = cos[:, :, None], sin[:, :, None]
    first, second, unrotated = y.split([pair_count, pair_count, y.shape[-1] - 2 * pair_count], -1)
    parts = first * cos - second * sin, second * cos + first * sin, unrotated
    return torch.cat([part.to(x.dtype) for part in parts], -1).transpose(1, 2)


def _rotate_untiled(x: torch.Tensor, rotation: Rotation) -> torch.Tensor:
    dtype = get_compute_dtype(x)
    y = rotate_unchecked(x if x.dtype == dtype else x.to(dtype), rotation)
    return y if y.dtype == x.dtype else y.to(x.dtype)


def rotate_unchecked(x: torch.Tensor, rotation: Rotation) -> torch.Tensor:
    """`rotate` without shape validation, and without rounding to x's dtype."""
    pair_count, dim = rotation.cos.shape[2], x.shape[3]
    diagonal, off_diagonal = memoize(rotation, _expand_coefficients, *rotation, dim)
    if dim == 2 * pair_count:
        swapped = x.roll(pair_count, 3)
    else:
        first, second, unrotated = x.split_with_sizes([pair_count, pair_count, dim - 2 * pair_count], 3)
        swapped = torch.cat([second, first, unrotated], 3)
    return torch.addcmul(x * diagonal, swapped, off_diagonal)


def _expand_coefficients(cos: torch.Tensor, sin: torch.Tensor, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The coefficients of each dim and of the other dim in its pair, each (batch or 1, 1, tokens, dim)."""
    diagonal, off_diagonal = torch.cat([cos, cos], 2), torch.cat([-sin, sin], 2)
    if padding := dim - diagonal.shape[2]:
        diagonal, off_diagonal = F.pad(diagonal, (0, padding), value=1.0), F.pad(off_diagonal, (0, padding))
    return diagonal.unsqueeze(1), off_diagonal.unsqueeze(1)


def _iter_tiles(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Yield corresponding tiles of (batch or 1, tokens, ...) tensors. The first tensor determines the tile size."""
    batch, token_count, head_count, dim = tensors[0].shape
    tile_tokens = max(1, (_TILE_ELEMENTS if tensors[0].is_cpu else _TILE_ELEMENTS << 7) // (head_count * dim))
    tile_batch = max(1, tile_tokens // max(1, token_count))
    for start in range(0, batch, tile_batch):
        batch_slices = (x[start : start + tile_batch] if len(x) > 1 else x for x in tensors)
        yield from zip(*(x.split(tile_tokens, 1) for x in batch_slices), strict=True)


def rotate_tile(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    """Rotate the last dim of `x`, into `out` if it is given. `cos` and `sin` broadcast over the other dims."""
    pair_count = cos.shape[-1]
    if x.shape[-1] == 2 * pair_count:
        out = torch.mul(x, torch.cat([cos, cos], -1), out=out)
    else:
        out = x.clone() if out is None else out.copy_(x)
        out[..., : 2 * pair_count].mul_(torch.cat([cos, cos], -1))
    out[..., :pair_count].addcmul_(x[..., pair_count : 2 * pair_count], sin, value=-1)
    out[..., pair_count : 2 * pair_count].addcmul_(x[..., :pair_count], sin)
    return out


def _rotate_tiled(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    result = allocate_token_major(x)
    dtype = get_compute_dtype(x)
    tiles = _iter_tiles(x.transpose(1, 2), result.transpose(1, 2), cos[:, :, None], sin[:, :, None])
    for tile, out, tile_cos, tile_sin in tiles:
        y = rotate_tile(tile.to(dtype), tile_cos, tile_sin, out if out.dtype == dtype else None)
        if y is not out:
            out.copy_(y)
    return result


class _TiledRotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate_tiled(x, cos, sin)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _rotate_tiled(grad, cos, -sin), None, None
