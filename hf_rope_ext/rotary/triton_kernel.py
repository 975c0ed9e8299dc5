"""Partial rotation in one pass over memory. The backward pass is the same kernel with the opposite sign.

A row is one head of one token. Each dim reads the other dim of its rotary pair with a second load, which hits the
cache, so any number of pairs works.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from hf_rope_ext.utils.custom_ops import is_traced, register_autograd
from hf_rope_ext.utils.memory import allocate_token_major, needs_grad
from hf_rope_ext.utils.triton_launch import (
    StridedTensor,
    ceil_div,
    compute_pointers,
    launch_kernel,
    next_power_of_two,
    to_constexpr,
    to_strided,
)

# 32 elements for each thread of four warps.
_TILE_ELEMENTS = 4096


class _KernelConstants(NamedTuple):
    head_count: int
    dim: int
    pair_count: int
    block_rows: int
    block_columns: int


class _TileRows(NamedTuple):
    batch: Any
    head: Any
    token: Any
    mask: Any


@triton.jit
def _get_tile_rows(index: tl.tensor, token_count: tl.tensor, META: tl.constexpr) -> _TileRows:
    tiles_per_sequence = tl.cdiv(token_count * META.head_count, META.block_rows)
    rows = index % tiles_per_sequence * META.block_rows + tl.arange(0, META.block_rows)[:, None]
    token = rows // META.head_count
    return _TileRows(index // tiles_per_sequence, rows % META.head_count, token, token < token_count)


@triton.jit
def _load_columns(
    x: StridedTensor, tile: _TileRows, columns: tl.tensor, column_mask: tl.tensor, other: tl.constexpr
) -> tl.tensor:
    pointers = compute_pointers(x, tile.batch, tile.head, tile.token) + columns
    return tl.load(pointers, tile.mask & column_mask, other).to(tl.float32)


@triton.jit(do_not_specialize=["token_count"])
def rotate_kernel(
    x: StridedTensor,
    cos: StridedTensor,
    sin: StridedTensor,
    out: StridedTensor,
    token_count: tl.tensor,
    SIGN: tl.constexpr,
    META: tl.constexpr,
) -> None:
    """Rotate one tile of `x` by SIGN times the phase."""
    tile = _get_tile_rows(tl.program_id(0), token_count, META)
    columns = tl.arange(0, META.block_columns)[None, :]
    is_rotary, paired_columns = columns < 2 * META.pair_count, (columns + META.pair_count) % (2 * META.pair_count)
    values = _load_columns(x, tile, columns, columns < META.dim, 0.0)
    paired_values = _load_columns(x, tile, paired_columns, is_rotary, 0.0)
    values *= _load_columns(cos, tile, columns % META.pair_count, is_rotary, 1.0)
    paired_values *= _load_columns(sin, tile, columns % META.pair_count, is_rotary, 0.0)
    rotated = values + tl.where(columns < META.pair_count, -SIGN, SIGN) * paired_values
    pointers = compute_pointers(out, tile.batch, tile.head, tile.token) + columns
    tl.store(pointers, rotated, tile.mask & (columns < META.dim))


@functools.cache
def _build_constants(head_count: int, dim: int, pair_count: int) -> tuple[_KernelConstants, int]:
    """The kernel's constants, and `block_rows` as a plain int."""
    block_columns = next_power_of_two(dim)
    block_rows = _TILE_ELEMENTS // block_columns
    return to_constexpr(_KernelConstants(head_count, dim, pair_count, block_rows, block_columns)), block_rows


def _launch_rotation(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, sign: float) -> torch.Tensor:
    (batch, head_count, token_count, dim), (table_batch, _, pair_count) = x.shape, cos.shape
    constants, block_rows = _build_constants(head_count, dim, pair_count)
    batch_stride = token_count * pair_count if table_batch > 1 else 0
    tables = [StridedTensor(table.contiguous(), batch_stride, 0, pair_count) for table in (cos, sin)]
    out = allocate_token_major(x)
    grid = (batch * ceil_div(token_count * head_count, block_rows),)
    launch_kernel(rotate_kernel, grid, x, to_strided(x), *tables, to_strided(out), token_count, sign, constants)
    return out


_rotate_op = torch.library.custom_op("hf_rope_ext::triton_rotate", _launch_rotation, mutates_args=())
_rotate_op.register_fake(lambda x, *_: allocate_token_major(x))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _, cos, sin, ctx.sign = inputs
    ctx.save_for_backward(cos, sin)


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    cos, sin = ctx.saved_tensors
    return (_rotate_op if is_traced() else _launch_rotation)(grad, cos, sin, -ctx.sign), None, None, None


_call_op = register_autograd(_rotate_op, _launch_rotation, _setup_context, _backward)


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """`ops.rotate`, differentiable in `x`."""
    if not cos.shape[-1]:  # the kernel needs a non-empty table, so use the identity rotation of one pair
        cos, sin = cos.new_ones(1, x.shape[2], 1), cos.new_zeros(1, x.shape[2], 1)
    return _call_op(needs_grad(x), x, cos, sin, 1.0)
