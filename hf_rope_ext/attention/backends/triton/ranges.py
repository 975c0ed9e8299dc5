"""Visible key ranges of query tiles, and the reverse, computed on the device so that tiles can be skipped."""

import triton
import triton.language as tl

from hf_rope_ext.attention.backends.triton.scores import (
    KernelInputs,
    ProgramContext,
    get_program_context,
    load_query_index,
)


@triton.jit(do_not_specialize=["key_count"])
def invert_key_indices_kernel(
    key_indices: tl.tensor, slots: tl.tensor, key_count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Set slots[batch, key_indices[batch, slot]] = slot."""
    block_count = tl.cdiv(key_count, BLOCK)
    row_offset = (tl.program_id(0) // block_count).to(tl.int64) * key_count
    slot = tl.program_id(0) % block_count * BLOCK + tl.arange(0, BLOCK)
    key_index = tl.load(key_indices + row_offset + slot, slot < key_count, -1)
    tl.store(slots + row_offset + key_index, slot, (key_index >= 0) & (key_index < key_count))


@triton.jit
def _load_slot(inputs: KernelInputs, ctx: ProgramContext, key_index: tl.tensor, default: tl.tensor) -> tl.tensor:
    slot = tl.load(
        inputs.slots + ctx.batch * ctx.key_count + key_index, (key_index >= 0) & (key_index < ctx.key_count), -1
    )
    return tl.where(slot < 0, default, slot)


@triton.jit
def get_key_range(
    inputs: KernelInputs, ctx: ProgramContext, start: tl.tensor, stop: tl.tensor, META: tl.constexpr
) -> tl.tuple:
    """The slot range that contains every key visible to rows `start` to `stop`."""
    last_query = load_query_index(inputs, ctx, (stop - 1) // META.group_size, META)
    begin, end = 0, last_query + 1
    if META.has_token_order:
        begin = _load_slot(
            inputs, ctx, tl.load(inputs.first_visible + ctx.batch * ctx.query_count + start // META.group_size), 0
        )
        end = tl.where(last_query < 0, 0, _load_slot(inputs, ctx, last_query, ctx.key_count - 1) + 1)
    return begin, end


@triton.jit
def _search_sorted(sorted_values: tl.tensor, length: tl.tensor, bound: tl.tensor) -> tl.tensor:
    low, high = length * 0, length
    while low < high:
        middle = (low + high) // 2
        is_below = tl.load(sorted_values + middle) < bound
        low, high = tl.where(is_below, middle + 1, low), tl.where(is_below, high, middle)
    return low


@triton.jit
def get_query_range(inputs: KernelInputs, ctx: ProgramContext, key_indices: tl.tensor, META: tl.constexpr) -> tl.tuple:
    """The range of queries that may attend to any of `key_indices`."""
    if META.has_token_order:
        row_offset, max_key_index = ctx.batch * ctx.query_count, tl.max(key_indices)
        begin = _search_sorted(
            inputs.query_indices + row_offset,
            ctx.query_count,
            tl.min(tl.where(key_indices < 0, max_key_index, key_indices)),
        )
        end = _search_sorted(inputs.first_visible + row_offset, ctx.query_count, max_key_index + 1)
    else:
        begin, end = tl.maximum(tl.min(key_indices) - (ctx.key_count - ctx.query_count), 0), ctx.query_count
    return begin, end


@triton.jit
def get_row_tile(query_count: tl.tensor, key_count: tl.tensor, META: tl.constexpr) -> tl.tuple:
    """This program's context and row range. The last rows attend to the most keys, so they are scheduled first."""
    tile_count = tl.cdiv(query_count * META.group_size, META.block_rows)
    ctx, tile = get_program_context(tile_count, query_count, key_count, META)
    start = (tile_count - 1 - tile) * META.block_rows
    return ctx, start, tl.minimum(start + META.block_rows, query_count * META.group_size)


@triton.jit
def clip_rows_to_band(
    band: tl.tensor, band_size: tl.tensor, start: tl.tensor, stop: tl.tensor, META: tl.constexpr
) -> tl.tuple:
    """The intersection of rows `start` to `stop` with `band`."""
    return tl.maximum(start, band * band_size * META.group_size), tl.minimum(
        stop, (band + 1) * band_size * META.group_size
    )
