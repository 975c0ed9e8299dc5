"""Kernels that write and read quantized keys and values. `quantization.kv` describes the byte layout."""

import torch
import triton
import triton.language as tl

from hf_rope_ext.quantization.spec import FP16_BOUND, QuantizationSpec, get_quantized_layout
from hf_rope_ext.utils.triton_launch import (
    StridedTensor,
    ceil_div,
    compute_pointers,
    launch_kernel,
    next_power_of_two,
    to_constexpr,
    to_strided,
)

# 2²³ in fp32. Setting its low mantissa bits to a code adds that code, which is cheaper than a conversion.
_FLOAT_BIAS_BITS, _FLOAT_BIAS = tl.constexpr(0x4B000000), tl.constexpr(2.0**23)
_FP16_BOUND = tl.constexpr(FP16_BOUND)
_BLOCK_TOKENS = 16


def quantize_kv(x: torch.Tensor, quantized: torch.Tensor, spec: QuantizationSpec) -> torch.Tensor:
    """Fill `quantized` in one launch. The portable code's many small ops would cancel most of the decode speedup."""
    batch, head_count, token_count, dim = x.shape
    sizes = (
        head_count,
        token_count,
        _BLOCK_TOKENS,
        min(spec.group_size, next_power_of_two(dim)),
        to_constexpr(get_quantized_layout(quantized, spec)),
    )
    launch_kernel(
        quantize_kernel,
        (batch * head_count * ceil_div(token_count, _BLOCK_TOKENS), spec.group_count),
        x,
        to_strided(x),
        to_strided(quantized),
        *sizes,
    )
    return quantized


@triton.jit(do_not_specialize=["head_count", "token_count"])
def quantize_kernel(
    x: StridedTensor,
    quantized: StridedTensor,
    head_count: tl.tensor,
    token_count: tl.tensor,
    BLOCK_TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """Grid axis 1 is the quantization group."""
    tile_count, group = tl.cdiv(token_count, BLOCK_TOKENS), tl.program_id(1)
    batch_head = tl.program_id(0) // tile_count
    token = tl.program_id(0) % tile_count * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    columns, mask = group * WIDTH + tl.arange(0, WIDTH)[None, :], (token < token_count)[:, None]
    values = tl.load(
        compute_pointers(x, batch_head // head_count, batch_head % head_count, token)[:, None] + columns,
        mask & (columns < LAYOUT.dim),
        0.0,
    )
    is_fp16: tl.constexpr = values.dtype.is_fp16()
    values = values.to(tl.float32)
    nan_if_nonfinite = tl.sum(values * 0.0, 1, keep_dims=True)  # min and max would drop a NaN
    if is_fp16:
        values = tl.minimum(tl.maximum(values, -_FP16_BOUND), _FP16_BOUND)

    max_code: tl.constexpr = 2.0**LAYOUT.bits - 1
    minimum = tl.min(tl.where(columns < LAYOUT.dim, values, float("inf")), 1, keep_dims=True)
    minimum = (minimum + nan_if_nonfinite).to(tl.bfloat16).to(tl.float32)
    values -= minimum
    scale = tl.div_rn(tl.max(tl.where(columns < LAYOUT.dim, values, -float("inf")), 1, keep_dims=True), max_code)
    scale = scale.to(tl.bfloat16).to(tl.float32)
    codes = tl.minimum(tl.maximum(tl.div_rn(values, tl.where(scale == 0, 1.0, scale)), 0.0), max_code)
    codes = (codes + _FLOAT_BIAS).to(tl.int32, bitcast=True) & 255
    if LAYOUT.bits == 4:
        low, high = tl.split(codes.reshape(BLOCK_TOKENS, WIDTH // 2, 2))
        codes = low | high << 4

    row_pointers = compute_pointers(quantized, batch_head // head_count, batch_head % head_count, token)[:, None]
    byte_indices = group * codes.shape[1] + tl.arange(0, codes.shape[1])[None, :]
    tl.store(row_pointers + byte_indices, codes.to(tl.uint8), mask & (byte_indices < LAYOUT.dim * LAYOUT.bits // 8))
    scale_and_minimum = scale.to(tl.uint32, bitcast=True) >> 16 | minimum.to(tl.uint32, bitcast=True)
    tl.store((row_pointers + LAYOUT.scales_offset).to(tl.pointer_type(tl.uint32)) + group, scale_and_minimum, mask)


@triton.jit
def load_quantized(
    x: StridedTensor,
    batch: tl.tensor,
    head: tl.tensor,
    slots: tl.tensor,
    mask: tl.tensor,
    BEGIN: tl.constexpr,
    WIDTH: tl.constexpr,
    IS_KEY: tl.constexpr,
    META: tl.constexpr,
) -> tl.tensor:
    """Dequantize (slots, WIDTH) values to fp32, from dim BEGIN on. Columns beyond the head are finite, but not 0."""
    # Triton 3.6 cannot pass either layout as an argument.
    LAYOUT: tl.constexpr = META.key_layout if IS_KEY else META.value_layout
    offsets = (
        batch.to(tl.int64) * x.batch_stride + head.to(tl.int64) * x.head_stride + slots.to(tl.int64) * x.token_stride
    )
    row_pointers, mask = (x.data + tl.multiple_of(offsets, LAYOUT.alignment))[:, None], mask[:, None]
    columns = BEGIN * LAYOUT.bits // 8 + tl.arange(0, WIDTH * LAYOUT.bits // 8)[None, :]
    codes = tl.load(row_pointers + columns, mask & (columns < LAYOUT.dim * LAYOUT.bits // 8), 0)
    if LAYOUT.bits == 4:
        codes = tl.interleave(codes & 15, codes >> 4)
    codes = (codes.to(tl.int32) | _FLOAT_BIAS_BITS).to(tl.float32, bitcast=True) - _FLOAT_BIAS

    group_count: tl.constexpr = (WIDTH + LAYOUT.group_size - 1) // LAYOUT.group_size
    groups = BEGIN // LAYOUT.group_size + tl.arange(0, group_count)[None, :]
    scale_pointers = (row_pointers + LAYOUT.scales_offset).to(tl.pointer_type(tl.int32)) + groups
    scale_and_minimum = tl.load(scale_pointers, mask & (groups * LAYOUT.group_size < LAYOUT.dim), 0)
    scale = (scale_and_minimum << 16).to(tl.float32, bitcast=True)
    minimum = (scale_and_minimum & -0x10000).to(tl.float32, bitcast=True)
    if group_count == 1:
        values = codes * scale + minimum
    else:
        grouped = (
            codes.reshape(codes.shape[0], group_count, LAYOUT.group_size) * scale[:, :, None] + minimum[:, :, None]
        )
        values = grouped.reshape(codes.shape[0], WIDTH)
    return values
