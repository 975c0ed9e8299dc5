"""The logits of a tile of query rows against a tile of keys, shared by all attention kernels.

Queries are partitioned into bands of consecutive tokens. The decay e^(−γ(i−j)) is factored around a band's center c,
as e^(−γ(i−c)) on queries and e^(γ(j−c)) on keys. Each program reads γ and selects the largest band size, down to 1,
for which neither factor exceeds e^20, so there is no device-to-host sync. Forward and backward use the same bands,
and therefore round identically.

A head is a tuple of column slices. Only the leading `damped_slices` are multiplied by the decay; the others go
directly from memory to the tensor cores. META is a `plan.KernelConstants`. Logits are fp32 and in base 2.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from hf_rope_ext.attention.backends import tiling
from hf_rope_ext.quantization.triton_kernel import load_quantized
from hf_rope_ext.utils.triton_launch import StridedTensor, compute_pointers

LOG2_E = tl.constexpr(1 / math.log(2))
# The running maximum before any visible key. It is finite, so that −inf minus it is not NaN.
INITIAL_MAX = tl.constexpr(-1e30)
# The upper bound on γ · band_size, in base 2.
_MAX_EXPONENT = tl.constexpr(2 * tiling.MAX_EXPONENT / math.log(2))


class KernelInputs(NamedTuple):
    """`AttentionInputs` as kernel arguments. Absent tensors are None; all but `StridedTensor`s are contiguous."""

    q: Any
    k: Any
    v: Any
    shear: Any
    gamma: Any
    slopes: Any
    key_indices: Any
    query_indices: Any
    first_visible: Any
    slots: Any  # (batch, keys): the cache slot of each key index, or −1
    scale: Any
    saturation: Any


class ProgramContext(NamedTuple):
    """A program's batch index and KV head, and the sequence lengths."""

    batch: Any
    kv_head: Any
    query_count: Any
    key_count: Any


class QueryRows(NamedTuple):
    mask: Any
    head: Any
    token: Any
    query_index: Any  # −1 in masked rows, so that no key is visible
    first_visible: Any
    offset: Any  # from the band's center, fp32
    slope: Any


@triton.jit
def get_program_context(
    tile_count: tl.tensor, query_count: tl.tensor, key_count: tl.tensor, META: tl.constexpr
) -> tl.tuple:
    """This program's context and tile index. Both use grid axis 0, the only axis that may exceed 65,535."""
    batch_head = tl.program_id(0) // tile_count
    return ProgramContext(
        (batch_head // META.kv_heads).to(tl.int64), batch_head % META.kv_heads, query_count, key_count
    ), tl.program_id(0) % tile_count


@triton.jit
def load_decay_rates(inputs: KernelInputs, ctx: ProgramContext, META: tl.constexpr) -> tl.tuple:
    """γ in base 2 for each column of the damped slices, and the band size."""
    decay_rates: tl.tuple = ()
    band_size = META.max_band_size
    for slice_index in tl.static_range(META.damped_slices):
        columns = slice_index * META.slice_width + tl.arange(0, META.slice_width)
        pointers = inputs.gamma + ctx.kv_head * (META.rotary_dim // 2) + columns % (META.rotary_dim // 2)
        rate = tl.load(pointers, columns < META.rotary_dim, 0.0) * LOG2_E
        band_sizes = META.max_band_size >> tl.arange(0, 8)
        band_size = tl.minimum(
            band_size, tl.max(tl.where(band_sizes * tl.max(tl.abs(rate)) <= _MAX_EXPONENT, band_sizes, 1))
        )
        decay_rates += (rate,)
    return decay_rates, band_size


@triton.jit
def load_query_index(inputs: KernelInputs, ctx: ProgramContext, token: tl.tensor, META: tl.constexpr) -> tl.tensor:
    """The token-order index of query `token`, or of the last query if `token` is out of range."""
    token = tl.minimum(token, ctx.query_count - 1)
    if META.has_token_order:
        query_index = tl.load(inputs.query_indices + ctx.batch * ctx.query_count + token).to(tl.int32)
    else:
        query_index = token + (ctx.key_count - ctx.query_count)
    return query_index


@triton.jit
def load_key_indices(
    inputs: KernelInputs, ctx: ProgramContext, slots: tl.tensor, mask: tl.tensor, META: tl.constexpr
) -> tl.tensor:
    key_indices = slots  # a masked slot's index then exceeds that of every query in the tile
    if META.has_token_order:
        key_indices = tl.load(inputs.key_indices + ctx.batch * ctx.key_count + slots, mask, -1).to(tl.int32)
    return key_indices


@triton.jit
def get_band_center(
    inputs: KernelInputs, ctx: ProgramContext, band: tl.tensor, band_size: tl.tensor, META: tl.constexpr
) -> tl.tensor:
    return load_query_index(inputs, ctx, band * band_size + band_size // 2, META)


@triton.jit
def load_rows(
    inputs: KernelInputs, ctx: ProgramContext, start: tl.tensor, stop: tl.tensor, center: tl.tensor, META: tl.constexpr
) -> QueryRows:
    index = start + tl.arange(0, META.block_rows)
    mask, head, token = index < stop, ctx.kv_head * META.group_size + index % META.group_size, index // META.group_size
    query_index = load_query_index(inputs, ctx, token, META)
    offset = tl.where(mask, query_index - center, 0).to(tl.float32)
    first_visible, slope = tl.zeros_like(index), tl.zeros_like(offset)
    if META.has_token_order:
        first_visible = tl.load(inputs.first_visible + ctx.batch * ctx.query_count + token, mask, 0).to(tl.int32)
    if META.has_alibi:
        slope = tl.load(inputs.slopes + head) * LOG2_E
    return QueryRows(mask, head, token, tl.where(mask, query_index, -1), first_visible, offset, slope)


@triton.jit
def load_vectors(
    x: StridedTensor, ctx: ProgramContext, head: tl.tensor, token: tl.tensor, mask: tl.tensor, META: tl.constexpr
) -> tl.tensor:
    columns = tl.arange(0, META.padded_dim)[None, :]
    return tl.load(
        compute_pointers(x, ctx.batch, head, token)[:, None] + columns, mask[:, None] & (columns < META.dim), 0.0
    )


@triton.jit
def store_vectors(row_pointers: tl.tensor, values: tl.tensor, mask: tl.tensor, META: tl.constexpr) -> None:
    columns = tl.arange(0, META.padded_dim)[None, :]
    tl.store(row_pointers[:, None] + columns, values, mask[:, None] & (columns < META.dim))


@triton.jit
def load_slices(
    row_pointers: tl.tensor, mask: tl.tensor, BEGIN: tl.constexpr, END: tl.constexpr, META: tl.constexpr
) -> tl.tuple:
    slices: tl.tuple = ()
    for slice_index in tl.static_range(BEGIN, END):
        columns = slice_index * META.slice_width + tl.arange(0, META.slice_width)[None, :]
        slices += (tl.load(row_pointers[:, None] + columns, mask[:, None] & (columns < META.dim), 0.0),)
    return slices


@triton.jit
def store_slices(
    row_pointers: tl.tensor, slices: tl.tuple, mask: tl.tensor, COUNT: tl.constexpr, META: tl.constexpr
) -> None:
    for slice_index in tl.static_range(COUNT):
        columns = slice_index * META.slice_width + tl.arange(0, META.slice_width)[None, :]
        tl.store(row_pointers[:, None] + columns, slices[slice_index], mask[:, None] & (columns < META.dim))


@triton.jit
def compute_decay(offset: tl.tensor, rate: tl.tensor) -> tl.tensor:
    """e^(γ·offset). Only masked keys reach the clamp, which keeps them finite."""
    return tl.exp2(tl.minimum(offset[:, None] * rate[None, :], _MAX_EXPONENT))


@triton.jit
def round_operand(x: tl.tensor, DTYPE: tl.constexpr, META: tl.constexpr) -> tl.tensor:
    """Round fp32 `x` for a matmul. TF32 truncates implicitly, and γ's gradient must use the exact operands."""
    if DTYPE.is_fp32() and META.precision == "tf32":
        rounded = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
        x = tl.where(x == x, rounded, x)  # the carry would turn a NaN into 0
    return x.to(DTYPE)


@triton.jit
def apply_decay(slices: tl.tuple, offset: tl.tensor, decay_rates: tl.tuple, META: tl.constexpr) -> tl.tuple:
    """The slices as matmul operands, with the damped slices multiplied by e^(γ·offset)."""
    result: tl.tuple = ()
    for slice_index in tl.static_range(len(slices)):
        if slice_index < META.damped_slices:
            scaled = slices[slice_index].to(tl.float32) * compute_decay(offset, decay_rates[slice_index])
            result += (round_operand(scaled, tl.float32 if META.upcast_damped else tl.bfloat16, META),)
        else:
            result += (slices[slice_index],)
    return result


@triton.jit
def get_shear_pointers(
    shear: StridedTensor, ctx: ProgramContext, rows: QueryRows, SLICE_INDEX: tl.constexpr, META: tl.constexpr
) -> tl.tuple:
    """Pointers and mask that map the shear to the even columns, so that it uses the same key tile as q."""
    columns = SLICE_INDEX * META.slice_width + tl.arange(0, META.slice_width)[None, :]
    pointers = compute_pointers(shear, ctx.batch, rows.head, rows.token)[:, None] + columns // 2
    return pointers, rows.mask[:, None] & (columns % 2 == 0) & (columns < META.rotary_dim)


@triton.jit
def load_queries(
    inputs: KernelInputs, ctx: ProgramContext, rows: QueryRows, decay_rates: tl.tuple, META: tl.constexpr
) -> tl.tuple:
    """The slices of q and of the shear, with the decay applied."""
    q = load_slices(compute_pointers(inputs.q, ctx.batch, rows.head, rows.token), rows.mask, 0, META.slice_count, META)
    shear: tl.tuple = ()
    for slice_index in tl.static_range(META.damped_slices):
        pointers, shear_mask = get_shear_pointers(inputs.shear, ctx, rows, slice_index, META)
        shear += (tl.load(pointers, shear_mask, 0.0),)
    return apply_decay(q, -rows.offset, decay_rates, META), apply_decay(shear, -rows.offset, decay_rates, META)


@triton.jit
def _accumulate_dot_products(
    q: tl.tuple, k: tl.tuple, accumulator: tl.tensor, TRANSPOSED: tl.constexpr, META: tl.constexpr
) -> tl.tensor:
    for slice_index in tl.static_range(len(q)):
        if TRANSPOSED:
            accumulator = tl.dot(k[slice_index], tl.trans(q[slice_index]), accumulator, input_precision=META.precision)
        else:
            accumulator = tl.dot(q[slice_index], tl.trans(k[slice_index]), accumulator, input_precision=META.precision)
    return accumulator


@triton.jit
def compute_logits(
    inputs: KernelInputs,
    rows: QueryRows,
    q: tl.tuple,
    shear: tl.tuple,
    k: tl.tuple,
    key_indices: tl.tensor,
    offset: tl.tensor,
    TRANSPOSED: tl.constexpr,
    META: tl.constexpr,
) -> tl.tuple:
    """The logits (−inf where masked) and the shear factor s(d), as (rows, keys), or (keys, rows) if TRANSPOSED."""
    key_axis: tl.constexpr = 0 if TRANSPOSED else 1
    distance = tl.maximum(tl.expand_dims(rows.offset, key_axis) - tl.expand_dims(offset, 1 - key_axis), 0.0)
    shear_factor = distance / (1 + distance * inputs.saturation)
    logits = tl.zeros_like(distance)
    if META.damped_slices:
        logits = _accumulate_dot_products(shear, k, logits, TRANSPOSED, META) * shear_factor
    logits = _accumulate_dot_products(q, k, logits, TRANSPOSED, META) * (inputs.scale * LOG2_E)
    if META.has_alibi:
        logits -= tl.expand_dims(rows.slope, key_axis) * distance
    key_indices = tl.expand_dims(key_indices, 1 - key_axis)
    visible = key_indices <= tl.expand_dims(rows.query_index, key_axis)
    if META.has_token_order:
        visible &= key_indices >= tl.expand_dims(rows.first_visible, key_axis)
    return tl.where(visible, logits, -float("inf")), shear_factor


@triton.jit
def compute_tile_logits(
    inputs: KernelInputs,
    ctx: ProgramContext,
    rows: QueryRows,
    q: tl.tuple,
    shear: tl.tuple,
    decay_rates: tl.tuple,
    center: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    descriptors: tl.tuple,
    META: tl.constexpr,
) -> tl.tuple:
    """`compute_logits` for the key tile at slot `start`, followed by its decayed key slices and its values."""
    slots = start + tl.arange(0, META.block_keys)
    mask = slots < stop
    key_indices = load_key_indices(inputs, ctx, slots, mask, META)
    offset = (key_indices - center).to(tl.float32)
    if META.use_tma:
        k: tl.tuple = ()
        for slice_index in tl.static_range(META.slice_count):
            k += (descriptors[0].load([start, slice_index * META.slice_width]),)
    elif META.is_quantized:
        k = ()
        for slice_index in tl.static_range(META.slice_count):
            dequantized = load_quantized(
                inputs.k,
                ctx.batch,
                ctx.kv_head,
                slots,
                mask,
                slice_index * META.slice_width,
                META.slice_width,
                True,
                META,
            )
            k += (dequantized.to(inputs.q.data.dtype.element_ty),)
    else:
        k = load_slices(compute_pointers(inputs.k, ctx.batch, ctx.kv_head, slots), mask, 0, META.slice_count, META)
    k = apply_decay(k, offset, decay_rates, META)
    logits, shear_factor = compute_logits(inputs, rows, q, shear, k, key_indices, offset, False, META)
    if META.is_quantized:
        v = load_quantized(inputs.v, ctx.batch, ctx.kv_head, slots, mask, 0, META.padded_dim, False, META)
        v = v.to(inputs.q.data.dtype.element_ty)
    else:
        v = (
            descriptors[1].load([start, 0])
            if META.use_tma
            else load_vectors(inputs.v, ctx, ctx.kv_head, slots, mask, META)
        )
    return logits, shear_factor, k, v


@triton.jit
def create_kv_descriptors(inputs: KernelInputs, ctx: ProgramContext, stop: tl.tensor, META: tl.constexpr) -> tl.tuple:
    """TMA descriptors of this head's K and V. Slots from `stop` on read as 0."""
    descriptors: tl.tuple = ()
    if META.use_tma:
        k = compute_pointers(inputs.k, ctx.batch, ctx.kv_head, stop * 0)
        v = compute_pointers(inputs.v, ctx.batch, ctx.kv_head, stop * 0)
        shape = [tl.maximum(stop, 1), META.dim]
        descriptors = (
            tl.make_tensor_descriptor(k, shape, [inputs.k.token_stride, 1], [META.block_keys, META.slice_width]),
            tl.make_tensor_descriptor(v, shape, [inputs.v.token_stride, 1], [META.block_keys, META.padded_dim]),
        )
    return descriptors
