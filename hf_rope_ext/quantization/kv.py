"""Quantization of keys and values to 8 or 4 bits.

A quantized tensor is uint8, (batch, heads, tokens, bytes), so it can be sliced, reordered and saved like any other.
Each vector stores its codes, then a bf16 scale and minimum for each group of dims: x ≈ code · scale + minimum. With
4 bits, a byte stores dim 2i in its low nibble and dim 2i + 1 in its high nibble.
"""

from collections.abc import Iterator

import torch

from hf_rope_ext.quantization.spec import FP16_BOUND, QuantizationSpec
from hf_rope_ext.utils.memory import ScratchBuffers, get_compute_dtype
from hf_rope_ext.utils.triton_support import use_triton

SUPPORTED_BITS = (8, 4)


def get_vector_bytes(dim: int, bits: int, *, is_key: bool) -> int:
    """The size in bytes of one token's key or value in one head, for `bits` of 16, 8 or 4."""
    return QuantizationSpec.of(dim, bits, is_key=is_key).bytes if bits in SUPPORTED_BITS else dim * bits // 8


def is_quantized(x: torch.Tensor) -> bool:
    return x.dtype == torch.uint8


def infer_quantization_spec(quantized: torch.Tensor, dim: int, *, is_key: bool) -> QuantizationSpec:
    for bits in SUPPORTED_BITS:
        if (spec := QuantizationSpec.of(dim, bits, is_key=is_key)).bytes == quantized.shape[3]:
            return spec
    raise ValueError(
        f"A uint8 vector of {quantized.shape[3]} bytes is not a quantized {'key' if is_key else 'value'} with "
        f"head_dim={dim} in 8 or 4 bits. Pass tensors from a CompactCache with the same head size as the query."
    )


def quantize_kv(x: torch.Tensor, spec: QuantizationSpec) -> torch.Tensor:
    # An opaque op: a compiler would skip the bf16 rounding, and compute codes for a scale other than the stored one.
    return (_quantize_op if torch.compiler.is_compiling() else _quantize)(x, *spec)


def _allocate_quantized(x: torch.Tensor, dim: int, bits: int, group_size: int) -> torch.Tensor:
    return x.new_zeros((*x.shape[:3], QuantizationSpec(dim, bits, group_size).bytes), dtype=torch.uint8)


def _quantize(x: torch.Tensor, dim: int, bits: int, group_size: int) -> torch.Tensor:
    spec, quantized = QuantizationSpec(dim, bits, group_size), _allocate_quantized(x, dim, bits, group_size)
    if use_triton(x):
        from hf_rope_ext.quantization import triton_kernel

        return triton_kernel.quantize_kv(x, quantized, spec)
    max_code, dtype = 2**bits - 1, get_compute_dtype(x)
    codes = x.to(dtype, memory_format=torch.contiguous_format, copy=True)
    if x.dtype == torch.float16:
        codes = codes.where(codes.isinf(), codes.clamp(-FP16_BOUND, FP16_BOUND))
    scales = x.new_empty((*x.shape[:3], spec.group_count, 2), dtype=torch.bfloat16)
    for groups, group_slice in _iter_group_views(codes, spec):
        minimum = groups.amin(-1, keepdim=True).bfloat16()
        scale = (groups.sub_(minimum).amax(-1, keepdim=True) / max_code).bfloat16()
        groups.div_(scale).nan_to_num_(0).round_().clamp_(0, max_code)  # a constant group's scale is 0
        scales[..., group_slice, :1], scales[..., group_slice, 1:] = scale, minimum
    quantized[..., : spec.code_bytes] = codes if spec.bits == 8 else codes[..., ::2].add(codes[..., 1::2], alpha=16)
    quantized[..., spec.scales_offset :] = scales.flatten(3).view(torch.uint8)
    return quantized


_quantize_op = torch.library.custom_op("hf_rope_ext::quantize_kv", _quantize, mutates_args=())
_quantize_op.register_fake(_allocate_quantized)


def dequantize_kv(
    quantized: torch.Tensor, spec: QuantizationSpec, out: torch.Tensor, scratch: ScratchBuffers
) -> torch.Tensor:
    """Dequantize into `out`, rounding each value once."""
    values = out if out.dtype == get_compute_dtype(out) else scratch("dequantized", *out.shape)
    codes = quantized[..., : spec.code_bytes]
    if spec.bits == 4:
        pairs = codes.short()
        codes = pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)
    scales = quantized[..., spec.scales_offset :].view(torch.bfloat16).unflatten(3, (-1, 2)).to(values.dtype)
    for groups, group_slice in _iter_group_views(values.copy_(codes), spec):
        groups.mul_(scales[..., group_slice, :1]).add_(
            scales[..., group_slice, 1:]
        )  # addcmul is not vectorized for two broadcasts
    return out if values is out else out.copy_(values)


def _iter_group_views(x: torch.Tensor, spec: QuantizationSpec) -> Iterator[tuple[torch.Tensor, slice]]:
    """Yield (..., groups, dims) views of the full groups and of a shorter last group, each with its group indices."""
    full_groups, remainder = divmod(spec.dim, spec.group_size)
    if full_groups:
        yield x[..., : spec.dim - remainder].unflatten(3, (full_groups, -1)), slice(full_groups)
    if remainder:
        yield x[..., None, -remainder:], slice(full_groups, None)
