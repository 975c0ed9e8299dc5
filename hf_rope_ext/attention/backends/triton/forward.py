"""The forward attention kernels: an online softmax over one KV split, and the merge of the splits."""

import triton
import triton.language as tl

from hf_rope_ext.attention.backends.triton.ranges import clip_rows_to_band, get_key_range, get_row_tile
from hf_rope_ext.attention.backends.triton.scores import (
    INITIAL_MAX,
    KernelInputs,
    compute_tile_logits,
    create_kv_descriptors,
    get_band_center,
    load_decay_rates,
    load_queries,
    load_rows,
    store_vectors,
)
from hf_rope_ext.utils.triton_launch import StridedTensor, compute_pointers


@triton.jit
def update_online_softmax(
    row_max: tl.tensor, row_sum: tl.tensor, accumulator: tl.tensor, logits: tl.tensor, v: tl.tensor, META: tl.constexpr
) -> tl.tuple:
    """Update the running maximum, denominator and weighted sum of values with one tile of keys."""
    new_max = tl.maximum(row_max, tl.max(logits, 1))
    rescale, weights = tl.exp2(row_max - new_max), tl.exp2(logits - new_max[:, None])
    row_sum = row_sum * rescale + tl.sum(weights, 1)
    return (
        new_max,
        row_sum,
        tl.dot(weights.to(v.dtype), v, accumulator * rescale[:, None], input_precision=META.precision),
    )


@triton.jit(do_not_specialize=["query_count", "key_count"])
def attention_forward_kernel(
    inputs: KernelInputs,
    out: StridedTensor,
    softmax_lse: StridedTensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    META: tl.constexpr,
) -> None:
    """Grid axis 1 is the KV split. Split s of batch index b is written to output batch index b · split_count + s."""
    ctx, tile_start, tile_stop = get_row_tile(query_count, key_count, META)
    split, split_count = tl.program_id(1), tl.num_programs(1)
    decay_rates, band_size = load_decay_rates(inputs, ctx, META)
    # One iteration, unless γ is so large that a band is shorter than the tile.
    for band in range(tile_start // (band_size * META.group_size), tl.cdiv(tile_stop, band_size * META.group_size)):
        start, stop = clip_rows_to_band(band, band_size, tile_start, tile_stop, META)
        center = get_band_center(inputs, ctx, band, band_size, META)
        rows = load_rows(inputs, ctx, start, stop, center, META)
        q, shear = load_queries(inputs, ctx, rows, decay_rates, META)

        # Split the visible range, not all slots, so that a half-empty static cache still saturates the GPU.
        begin, end = get_key_range(inputs, ctx, start, stop, META)
        split_size = tl.cdiv(tl.maximum(end - begin, 0), split_count * META.block_keys) * META.block_keys
        begin += split * split_size
        end = tl.minimum(end, begin + split_size)

        row_max = tl.full((META.block_rows,), INITIAL_MAX, tl.float32)
        row_sum = tl.zeros((META.block_rows,), tl.float32)
        accumulator = tl.zeros((META.block_rows, META.padded_dim), tl.float32)
        descriptors = create_kv_descriptors(inputs, ctx, end, META)
        for slot in range(begin, end, META.block_keys):
            logits, _shear_factor, _k, v = compute_tile_logits(
                inputs, ctx, rows, q, shear, decay_rates, center, slot, end, descriptors, META
            )
            row_max, row_sum, accumulator = update_online_softmax(row_max, row_sum, accumulator, logits, v, META)

        row_sum = tl.where(row_sum == 0, 1.0, row_sum)  # a row with no visible key outputs 0
        output_batch = ctx.batch * split_count + split
        store_vectors(
            compute_pointers(out, output_batch, rows.head, rows.token), accumulator / row_sum[:, None], rows.mask, META
        )
        tl.store(
            compute_pointers(softmax_lse, output_batch, rows.head, rows.token), row_max + tl.log2(row_sum), rows.mask
        )


@triton.jit(do_not_specialize=["query_count", "split_count"])
def merge_splits_kernel(
    split_out: StridedTensor,
    split_lse: StridedTensor,
    out: StridedTensor,
    softmax_lse: StridedTensor,
    query_count: tl.tensor,
    split_count: tl.tensor,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    META: tl.constexpr,
) -> None:
    """Average one row's splits, weighted by their softmax denominators. Grid axis 1 is the column block."""
    row, head_count = tl.program_id(0), META.kv_heads * META.group_size
    batch, token, head = row // head_count // query_count, row // head_count % query_count, row % head_count
    split = tl.arange(0, BLOCK_SPLITS)
    split_batches, mask = batch * split_count + split, split < split_count
    lse = tl.load(compute_pointers(split_lse, split_batches, head, token), mask, -float("inf"))
    row_max = tl.max(lse)
    weights = tl.exp2(lse - row_max)
    row_sum = tl.sum(weights)

    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    pointers = compute_pointers(split_out, split_batches, head, token)[:, None] + columns[None, :]
    values = tl.load(pointers, mask[:, None] & (columns[None, :] < META.dim), 0.0)
    tl.store(
        compute_pointers(out, batch, head, token) + columns,
        tl.sum(values * weights[:, None], 0) / row_sum,
        columns < META.dim,
    )
    tl.store(compute_pointers(softmax_lse, batch, head, token), row_max + tl.log2(row_sum), tl.program_id(1) == 0)
