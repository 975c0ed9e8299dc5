"""The byte layout of a quantized key or value."""

import math
from typing import NamedTuple

import torch

# Values within ±FP16_BOUND dequantize to finite fp16, even after the scale and minimum are rounded to bf16.
FP16_BOUND = 64768.0


class QuantizationSpec(NamedTuple):
    dim: int
    bits: int
    group_size: int  # dims that share a scale and a minimum; the last group may have fewer

    @classmethod
    def of(cls, dim: int, bits: int, *, is_key: bool) -> "QuantizationSpec":
        """4-bit keys use smaller groups: keys have outlier dims, which reduce the precision of their whole group."""
        return cls(dim, bits, 32 if is_key and bits == 4 else 64)

    @property
    def group_count(self) -> int:
        return -(-self.dim // self.group_size)

    @property
    def code_bytes(self) -> int:
        return self.dim * self.bits // 8

    @property
    def scales_offset(self) -> int:
        """The byte offset of the (scale, minimum) pairs, each of which is 4-byte aligned."""
        return -(-self.code_bytes // 4) * 4

    @property
    def bytes(self) -> int:
        return self.scales_offset + 4 * self.group_count


class QuantizedLayout(NamedTuple):
    """A `QuantizationSpec` as kernel constants."""

    dim: int
    bits: int
    group_size: int
    scales_offset: int
    alignment: int  # of every vector, in bytes: Triton infers only multiples of 16


def get_quantized_layout(x: torch.Tensor, spec: QuantizationSpec) -> QuantizedLayout:
    alignment = math.gcd(16, x.data_ptr(), *x.stride()[:3])
    if alignment < 4 or x.stride(3) != 1:
        raise ValueError(
            f"Quantized keys and values need a last stride of 1 and 4-byte alignment, but strides={x.stride()} and "
            f"alignment={alignment}. Pass a contiguous clone."
        )
    return QuantizedLayout(*spec, spec.scales_offset, alignment)
