"""Utilities for all kernels: GPU properties, 64-bit addressing, and launching on the tensors' device."""

import contextvars
import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

# A wider head's accumulators fit neither registers nor shared memory.
MAX_HEAD_DIM = 256


class GpuProperties(NamedTuple):
    sm_count: int
    is_hopper: bool


H100 = GpuProperties(sm_count=132, is_hopper=True)


@functools.cache
def get_gpu_properties(device: torch.device) -> GpuProperties:
    if device.type != "cuda":
        return H100  # the interpreter has no limits of its own
    properties: Any = torch.cuda.get_device_properties(device)
    return GpuProperties(properties.multi_processor_count, properties.major == 9)


def supports_tensor(x: torch.Tensor) -> bool:
    """Whether the kernels support `x`'s dtype and head size."""
    return x.dtype in (torch.float32, torch.bfloat16, torch.float16) and x.shape[-1] <= MAX_HEAD_DIM and x.numel() > 0


@functools.cache
def to_constexpr(values: Any) -> Any:
    """Convert a named tuple to a `constexpr` kernel argument. Triton 3.6 requires each field to be wrapped too."""
    return values._make(to_constexpr(value) if isinstance(value, tuple) else tl.constexpr(value) for value in values)


def launch_kernel(kernel: Any, grid: tuple[int, ...], like: torch.Tensor, *args: Any, **options: Any) -> None:
    # Triton launches on the current device, which in a multi-GPU model may differ from like.device.
    with torch.cuda.device_of(like):
        kernel[grid](*args, enable_fp_fusion=True, **options)  # off by default from Triton 3.10


def launch_with_descriptors(kernel: Any, grid: tuple[int, ...], like: torch.Tensor, *args: Any, **options: Any) -> None:
    def launch_with_allocator() -> None:
        triton.set_allocator(lambda size, *_: like.new_empty(size, dtype=torch.int8))
        launch_kernel(kernel, grid, like, *args, **options)

    contextvars.copy_context().run(launch_with_allocator)  # a copied context leaves the caller's allocator unchanged


# Triton's own versions of these two are slow to call from the host.
def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def next_power_of_two(minimum: int) -> int:
    return 1 << max(0, minimum - 1).bit_length()


class StridedTensor(NamedTuple):
    """A (batch, heads, tokens, dim) tensor whose last stride is 1, and its other three strides."""

    data: Any
    batch_stride: Any
    head_stride: Any
    token_stride: Any


def to_strided(x: torch.Tensor) -> StridedTensor:
    batch_stride, head_stride, token_stride, column_stride = x.stride()
    if column_stride != 1:
        x = x.contiguous()
        batch_stride, head_stride, token_stride, _ = x.stride()
    return StridedTensor(x, batch_stride, head_stride, token_stride)


@triton.jit
def compute_pointers(x: StridedTensor, batch: tl.tensor, head: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Pointers to the start of each vector."""
    return x.data + (
        batch.to(tl.int64) * x.batch_stride + head.to(tl.int64) * x.head_stride + token.to(tl.int64) * x.token_stride
    )
