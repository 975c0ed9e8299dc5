"""The backward attention kernels. Each recomputes the logits and none uses atomics, so results are deterministic.

γ enters only through the damped operands, so its gradient is the moment Σ offset · operand · (operand's gradient)
over keys, minus the same over queries. Offsets are relative to a band's center, which prevents catastrophic
cancellation between the two sums at long range.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hf_rope_ext.attention.backends.triton.ranges import clip_rows_to_band, get_key_range, get_query_range, get_row_tile
from hf_rope_ext.attention.backends.triton.scores import (
    KernelInputs,
    ProgramContext,
    QueryRows,
    apply_decay,
    compute_decay,
    compute_logits,
    compute_tile_logits,
    get_band_center,
    get_program_context,
    get_shear_pointers,
    load_decay_rates,
    load_key_indices,
    load_queries,
    load_rows,
    load_slices,
    load_vectors,
    round_operand,
    store_slices,
    store_vectors,
)
from hf_rope_ext.utils.triton_launch import StridedTensor, compute_pointers


class BackwardBuffers(NamedTuple):
    """Tensors that both kernels read. `query_grad_kernel` writes the last three for `key_value_grad_kernel`."""

    grad_out: Any
    softmax_lse: Any
    delta: Any  # grad_out · out, for each row
    q: Any  # the damped slices only
    shear: Any


@triton.jit
def _create_accumulators(SLICE_COUNT: tl.constexpr, ROW_COUNT: tl.constexpr, META: tl.constexpr) -> tl.tuple:
    slices: tl.tuple = ()
    for _ in tl.static_range(SLICE_COUNT):
        slices += (tl.full((ROW_COUNT, META.slice_width), 0.0, tl.float32),)
    return slices


@triton.jit
def _accumulate_dot(accumulators: tl.tuple, d_logits: tl.tensor, slices: tl.tuple, META: tl.constexpr) -> tl.tuple:
    """accumulators + d_logits @ slices. Accumulators beyond len(slices) are unchanged."""
    result: tl.tuple = ()
    for slice_index in tl.static_range(len(accumulators)):
        if slice_index < len(slices):
            rounded = round_operand(d_logits, slices[slice_index].dtype, META)
            result += (tl.dot(rounded, slices[slice_index], accumulators[slice_index], input_precision=META.precision),)
        else:
            result += (accumulators[slice_index],)
    return result


@triton.jit
def _add_moments(moments: tl.tuple, operands: tl.tuple, grads: tl.tuple, offset: tl.tensor) -> tl.tuple:
    result: tl.tuple = ()
    for slice_index in tl.static_range(len(moments)):
        products = operands[slice_index].to(tl.float32) * grads[slice_index] * offset[:, None]
        result += (moments[slice_index] + tl.sum(products, 0, keep_dims=True),)
    return result


@triton.jit
def _store_moments(out: tl.tensor, moments: tl.tuple, scale: tl.tensor, META: tl.constexpr) -> None:
    program = tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    for slice_index in tl.static_range(META.damped_slices):
        columns = slice_index * META.slice_width + tl.arange(0, META.slice_width)[None, :]
        tl.store(out + program * META.rotary_dim + columns, moments[slice_index] * scale, columns < META.rotary_dim)


@triton.jit
def _apply_decay_backward(
    grads: tl.tuple, offset: tl.tensor, decay_rates: tl.tuple, scale: tl.tensor, META: tl.constexpr
) -> tl.tuple:
    """The chain rule through `apply_decay` and the logit scale."""
    result: tl.tuple = ()
    for slice_index in tl.static_range(len(grads)):
        if slice_index < META.damped_slices:
            result += (grads[slice_index] * compute_decay(offset, decay_rates[slice_index]) * scale,)
        else:
            result += (grads[slice_index] * scale,)
    return result


@triton.jit
def _load_scalars(x: StridedTensor, ctx: ProgramContext, rows: QueryRows) -> tl.tensor:
    return tl.load(compute_pointers(x, ctx.batch, rows.head, rows.token), rows.mask, 0.0)


@triton.jit(do_not_specialize=["query_count", "key_count"])
def query_grad_kernel(
    inputs: KernelInputs,
    saved: BackwardBuffers,
    out: StridedTensor,
    grad_q: StridedTensor,
    grad_shear: StridedTensor,
    partial_grad_gamma: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    META: tl.constexpr,
) -> None:
    """The gradients of a tile of q and of the shear, and the tile's partial gradient of γ."""
    ctx, tile_start, tile_stop = get_row_tile(query_count, key_count, META)
    decay_rates, band_size = load_decay_rates(inputs, ctx, META)
    moments = _create_accumulators(META.damped_slices, 1, META)
    for band in range(tile_start // (band_size * META.group_size), tl.cdiv(tile_stop, band_size * META.group_size)):
        start, stop = clip_rows_to_band(band, band_size, tile_start, tile_stop, META)
        center = get_band_center(inputs, ctx, band, band_size, META)
        rows = load_rows(inputs, ctx, start, stop, center, META)
        q, shear = load_queries(inputs, ctx, rows, decay_rates, META)
        grad_out = load_vectors(saved.grad_out, ctx, rows.head, rows.token, rows.mask, META)
        delta = tl.sum(grad_out.to(tl.float32) * load_vectors(out, ctx, rows.head, rows.token, rows.mask, META), 1)
        softmax_lse = _load_scalars(saved.softmax_lse, ctx, rows)
        tl.store(compute_pointers(saved.delta, ctx.batch, rows.head, rows.token), delta, rows.mask)
        if META.damped_slices:
            store_slices(
                compute_pointers(saved.q, ctx.batch, rows.head, rows.token), q, rows.mask, META.damped_slices, META
            )
            store_slices(
                compute_pointers(saved.shear, ctx.batch, rows.head, rows.token),
                shear,
                rows.mask,
                META.damped_slices,
                META,
            )

        d_q = _create_accumulators(META.slice_count, META.block_rows, META)
        d_shear = _create_accumulators(META.damped_slices, META.block_rows, META)
        begin, end = get_key_range(inputs, ctx, start, stop, META)
        for slot in range(begin, end, META.block_keys):
            logits, shear_factor, k, v = compute_tile_logits(
                inputs, ctx, rows, q, shear, decay_rates, center, slot, end, (), META
            )
            d_weights = tl.dot(grad_out, tl.trans(v), input_precision=META.precision)
            d_logits = tl.exp2(logits - softmax_lse[:, None]) * (d_weights - delta[:, None])
            d_q = _accumulate_dot(d_q, d_logits, k, META)
            if META.damped_slices:
                d_shear = _accumulate_dot(d_shear, d_logits * shear_factor, k, META)

        row_pointers = compute_pointers(grad_q, ctx.batch, rows.head, rows.token)
        store_slices(
            row_pointers,
            _apply_decay_backward(d_q, -rows.offset, decay_rates, inputs.scale, META),
            rows.mask,
            META.slice_count,
            META,
        )
        if META.damped_slices:
            moments = _add_moments(_add_moments(moments, q, d_q, -rows.offset), shear, d_shear, -rows.offset)
            d_shear = _apply_decay_backward(d_shear, -rows.offset, decay_rates, inputs.scale, META)
            for slice_index in tl.static_range(META.damped_slices):
                pointers, shear_mask = get_shear_pointers(grad_shear, ctx, rows, slice_index, META)
                tl.store(pointers, d_shear[slice_index], shear_mask)
    _store_moments(partial_grad_gamma, moments, inputs.scale, META)


@triton.jit
def _load_saved_queries(
    inputs: KernelInputs, saved: BackwardBuffers, ctx: ProgramContext, rows: QueryRows, META: tl.constexpr
) -> tl.tuple:
    """The result of `load_queries`, read from `saved` instead of recomputed."""
    q = load_slices(
        compute_pointers(inputs.q, ctx.batch, rows.head, rows.token),
        rows.mask,
        META.damped_slices,
        META.slice_count,
        META,
    )
    shear: tl.tuple = ()
    if META.damped_slices:
        q_pointers = compute_pointers(saved.q, ctx.batch, rows.head, rows.token)
        q = load_slices(q_pointers, rows.mask, 0, META.damped_slices, META) + q
        shear = load_slices(
            compute_pointers(saved.shear, ctx.batch, rows.head, rows.token), rows.mask, 0, META.damped_slices, META
        )
    return q, shear


@triton.jit
def _init_band_accumulators(d_k: tl.tuple, META: tl.constexpr) -> tl.tuple:
    """Accumulators for one band. Damped slices restart at 0, because their decay is relative to the band's center."""
    accumulators = _create_accumulators(META.damped_slices, META.block_keys, META)
    for slice_index in tl.static_range(META.damped_slices, META.slice_count):
        accumulators += (d_k[slice_index],)
    return accumulators


@triton.jit
def _add_band_gradients(
    d_k: tl.tuple, accumulators: tl.tuple, offset: tl.tensor, decay_rates: tl.tuple, META: tl.constexpr
) -> tl.tuple:
    result: tl.tuple = ()
    for slice_index in tl.static_range(META.slice_count):
        if slice_index < META.damped_slices:
            result += (d_k[slice_index] + accumulators[slice_index] * compute_decay(offset, decay_rates[slice_index]),)
        else:
            result += (accumulators[slice_index],)
    return result


@triton.jit(do_not_specialize=["query_count", "key_count"])
def key_value_grad_kernel(
    inputs: KernelInputs,
    saved: BackwardBuffers,
    grad_k: StridedTensor,
    grad_v: StridedTensor,
    partial_grad_gamma: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    META: tl.constexpr,
) -> None:
    """The gradients of a tile of k and v, and the tile's partial gradient of γ. `grad_k` or `grad_v` may be None.

    Grid axis 1 distributes the bands round-robin. Split s of batch index b is written to output batch index
    b · split_count + s.
    """
    ctx, tile = get_program_context(tl.cdiv(key_count, META.block_keys), query_count, key_count, META)
    split, split_count = tl.program_id(1), tl.num_programs(1)
    decay_rates, band_size = load_decay_rates(inputs, ctx, META)
    slots = tile * META.block_keys + tl.arange(0, META.block_keys)
    key_indices = load_key_indices(inputs, ctx, slots, slots < key_count, META)
    mask = (slots < key_count) & (key_indices >= 0)
    undamped = load_slices(compute_pointers(inputs.k, ctx.batch, ctx.kv_head, slots), mask, 0, META.slice_count, META)
    v = load_vectors(inputs.v, ctx, ctx.kv_head, slots, mask, META)

    d_k = _create_accumulators(META.slice_count, META.block_keys, META)
    moments = _create_accumulators(META.damped_slices, 1, META)
    d_v = tl.zeros((META.block_keys, META.padded_dim), tl.float32)
    begin, end = get_query_range(inputs, ctx, key_indices, META)
    for band in range(begin // band_size + split, tl.cdiv(end, band_size), split_count):
        start, stop = clip_rows_to_band(band, band_size, begin * META.group_size, end * META.group_size, META)
        center = get_band_center(inputs, ctx, band, band_size, META)
        offset = (key_indices - center).to(tl.float32)
        k = apply_decay(undamped, offset, decay_rates, META)
        accumulators = _init_band_accumulators(d_k, META)
        for row in range(start, stop, META.block_rows):
            rows = load_rows(inputs, ctx, row, stop, center, META)
            q, shear = _load_saved_queries(inputs, saved, ctx, rows, META)
            grad_out = load_vectors(saved.grad_out, ctx, rows.head, rows.token, rows.mask, META)
            logits, shear_factor = compute_logits(inputs, rows, q, shear, k, key_indices, offset, True, META)
            weights = tl.exp2(logits - _load_scalars(saved.softmax_lse, ctx, rows)[None, :])
            if grad_v is not None:
                d_v = tl.dot(weights.to(grad_out.dtype), grad_out, d_v, input_precision=META.precision)
            if grad_k is not None:
                d_weights = tl.dot(v, tl.trans(grad_out), input_precision=META.precision)
                d_logits = weights * (d_weights - _load_scalars(saved.delta, ctx, rows)[None, :])
                accumulators = _accumulate_dot(accumulators, d_logits, q, META)
                if META.damped_slices:
                    accumulators = _accumulate_dot(accumulators, d_logits * shear_factor, shear, META)
        if grad_k is not None:
            d_k = _add_band_gradients(d_k, accumulators, offset, decay_rates, META)
            if META.damped_slices:
                moments = _add_moments(moments, k, accumulators, offset)

    output_batch = ctx.batch * split_count + split
    if grad_v is not None:
        store_vectors(compute_pointers(grad_v, output_batch, ctx.kv_head, slots), d_v, slots < key_count, META)
    if grad_k is not None:
        scaled: tl.tuple = ()
        for slice_index in tl.static_range(META.slice_count):
            scaled += (d_k[slice_index] * inputs.scale,)
        store_slices(
            compute_pointers(grad_k, output_batch, ctx.kv_head, slots),
            scaled,
            slots < key_count,
            META.slice_count,
            META,
        )
        _store_moments(partial_grad_gamma, moments, inputs.scale, META)
