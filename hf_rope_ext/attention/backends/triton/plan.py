"""Compile-time constants of the attention kernels: tile sizes per GPU, and the column slices of a head."""

from typing import NamedTuple

import torch

from hf_rope_ext.attention.backends.block_sparse import BLOCK
from hf_rope_ext.quantization.spec import QuantizedLayout
from hf_rope_ext.utils.triton_launch import ceil_div, get_gpu_properties, next_power_of_two

# The most queries that share a decay center. Every block_rows divides it, so no tile straddles two bands.
_MAX_BAND_SIZE = 128
# Without decay a band is only a unit of work, and a longer one keeps the load pipeline full.
_PLAIN_BAND_SIZE = 1024
# A multiple of 64 columns fills the tensor cores' widest shared-memory swizzle.
_MAX_SLICE_WIDTH = 64
# Up to this many rows, attention is bound by reading K and V.
_MAX_DECODE_ROWS = 32
# The number of programs per SM that splitting targets.
_PROGRAMS_PER_SM = 4


class TileConfig(NamedTuple):
    block_rows: int
    block_keys: int
    num_warps: int
    num_stages: int


class KernelTiles(NamedTuple):
    forward: TileConfig
    decode: TileConfig
    query_grad: TileConfig
    key_value_grad: TileConfig


# Sized from the compiler's register and shared-memory reports. Only _HOPPER_256 was timed against alternatives.
_HOPPER_256 = KernelTiles(
    TileConfig(128, 64, 8, 2), TileConfig(16, 64, 4, 3), TileConfig(128, 32, 8, 2), TileConfig(32, 128, 8, 2)
)
_HOPPER_128 = KernelTiles(
    TileConfig(128, 64, 8, 3), TileConfig(16, 64, 4, 3), TileConfig(128, 32, 8, 3), TileConfig(32, 128, 8, 3)
)
# These fit 99 KiB of shared memory, the minimum from sm_80 on. Blackwell uses them too: Hopper's exceed its limits.
_GENERIC_256 = KernelTiles(
    TileConfig(64, 32, 4, 2), TileConfig(16, 32, 4, 2), TileConfig(32, 16, 4, 2), TileConfig(16, 32, 4, 2)
)
_GENERIC_128 = KernelTiles(
    TileConfig(64, 32, 4, 2), TileConfig(16, 64, 4, 2), TileConfig(64, 32, 4, 2), TileConfig(32, 64, 4, 2)
)
# True fp32 runs outside the tensor cores, where a larger tile only takes longer to compile.
_SMALLEST = KernelTiles(
    TileConfig(16, 16, 4, 1), TileConfig(16, 16, 4, 1), TileConfig(16, 16, 4, 1), TileConfig(16, 16, 4, 1)
)


class KernelConstants(NamedTuple):
    """One kernel's constants. A row is one query head of one token; a KV head's rows are token-major."""

    kv_heads: int
    group_size: int  # query heads per KV head
    dim: int
    padded_dim: int
    rotary_dim: int  # dims with decay and shear
    slice_width: int  # columns per slice of a head
    slice_count: int
    damped_slices: int  # the number of leading slices that contain rotary dims
    upcast_damped: bool  # damped slices are fp32: fp16 lacks the range for e^(±20), or for a distance of a million
    precision: str  # of matmuls on fp32 operands
    max_band_size: int
    has_alibi: bool
    has_token_order: bool
    block_rows: int = 0  # per tile
    block_keys: int = 0
    use_tma: bool = False  # load K and V with Hopper's Tensor Memory Accelerator
    is_quantized: bool = False  # if so, key_layout and value_layout are set
    key_layout: QuantizedLayout | None = None
    value_layout: QuantizedLayout | None = None


def build_constants(
    q: torch.Tensor, kv_heads: int, rotary_dim: int, *, has_alibi: bool, has_token_order: bool
) -> KernelConstants:
    dim = q.shape[-1]
    padded_dim = max(16, next_power_of_two(dim))
    slice_width = min(_MAX_SLICE_WIDTH, padded_dim)
    return KernelConstants(
        kv_heads=kv_heads,
        group_size=q.shape[1] // kv_heads,
        dim=dim,
        padded_dim=padded_dim,
        rotary_dim=rotary_dim,
        slice_width=slice_width,
        slice_count=ceil_div(dim, slice_width),
        damped_slices=ceil_div(rotary_dim, slice_width),
        upcast_damped=q.dtype != torch.bfloat16,
        # TF32 has fp16's mantissa, so upcast fp16 loses no precision.
        precision="ieee" if q.dtype == torch.float32 else "tf32",
        max_band_size=_MAX_BAND_SIZE if rotary_dim else _PLAIN_BAND_SIZE,
        has_alibi=has_alibi,
        has_token_order=has_token_order,
    )


def select_tiles(q: torch.Tensor, constants: KernelConstants) -> KernelTiles:
    # The shared memory for one row of q and its shear, in 16-bit elements.
    damped_footprint = constants.damped_slices * constants.slice_width * (3 if constants.upcast_damped else 1)
    footprint = constants.slice_count * constants.slice_width + damped_footprint
    if q.dtype == torch.float32 or footprint > 448:
        return _SMALLEST
    if get_gpu_properties(q.device).is_hopper and footprint <= 320:
        return _HOPPER_256 if constants.padded_dim > 128 else _HOPPER_128
    return _GENERIC_256 if constants.padded_dim > 128 or footprint > 256 else _GENERIC_128


def select_scoring_tile(q: torch.Tensor) -> TileConfig:
    """The tile for scoring the low-rank projection `q`. `block_keys` is always one block."""
    if q.dtype == torch.float32 or q.shape[3] > 128:
        return TileConfig(16, BLOCK, 4, 1)
    return TileConfig(128, BLOCK, 4, 3)


def is_decode(q: torch.Tensor, kv_heads: int) -> bool:
    return q.shape[1] // kv_heads * q.shape[2] <= _MAX_DECODE_ROWS


def supports_tma(k: torch.Tensor, v: torch.Tensor) -> bool:
    """TMA requires Hopper, 16-bit elements and 16-byte-aligned rows."""
    byte_offsets = (n for x in (k, v) for n in (x.data_ptr(), *(stride * x.itemsize for stride in x.stride()[:3])))
    return k.itemsize == 2 and get_gpu_properties(k.device).is_hopper and not any(n % 16 for n in byte_offsets)


def get_split_count(device: torch.device, program_count: int, max_splits: int) -> int:
    """The number of splits per program that saturates the GPU, from 1 to `max_splits`."""
    return max(1, min(max_splits, _PROGRAMS_PER_SM * get_gpu_properties(device).sm_count // program_count))
