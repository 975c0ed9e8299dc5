"""Allocation of large outputs and of reused buffers."""

import math
from collections.abc import Sequence

import numpy as np
import torch

_HUGE_PAGE_THRESHOLD = 4 << 20
_ALIGNMENT = 64


def _uses_numpy_storage(like: torch.Tensor, byte_count: int) -> bool:
    return like.is_cpu and type(like) is torch.Tensor and byte_count >= _HUGE_PAGE_THRESHOLD


def allocate_empty(shape: Sequence[int], like: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """An uninitialized contiguous tensor on `like`'s device.

    Page faults cost more than arithmetic on a fresh CPU tensor. NumPy requests huge pages and torch
    does not, so large tensors use NumPy's storage.
    """
    dtype = dtype or like.dtype
    byte_count = math.prod(shape) * dtype.itemsize
    if not _uses_numpy_storage(like, byte_count):
        return like.new_empty(shape, dtype=dtype)
    array = np.empty(byte_count + _ALIGNMENT, np.uint8)
    start = -array.ctypes.data % _ALIGNMENT
    storage = torch.from_numpy(array[start : start + byte_count]).untyped_storage()
    return like.new_empty(0, dtype=dtype).set_(storage).view(shape).detach()


def allocate_token_major(like: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """An uninitialized (batch, heads, tokens, dim) tensor like `like`, token-major as the attention projections are."""
    batch, heads, tokens, dim = like.shape
    if not _uses_numpy_storage(like, like.numel() * (dtype or like.dtype).itemsize):
        return like.new_empty_strided(like.shape, (tokens * heads * dim, dim, heads * dim, 1), dtype=dtype)
    token_major = allocate_empty((batch, tokens, heads, dim), like, dtype)
    # Not a view: autograd forbids in-place ops on a view that a custom Function returns.
    return token_major.transpose(1, 2).detach()


def get_compute_dtype(x: torch.Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def needs_grad(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


class ScratchBuffers:
    """Named buffers that all tiles reuse, so that they stay in cache and page-fault only once."""

    def __init__(self, like: torch.Tensor) -> None:
        self.like = like
        self.buffers: dict[str, torch.Tensor] = {}

    def __call__(self, name: str, *shape: int) -> torch.Tensor:
        element_count = math.prod(shape)
        buffer = self.buffers.get(name)
        if buffer is None or buffer.numel() < element_count:
            buffer = self.buffers[name] = allocate_empty(shape, self.like, get_compute_dtype(self.like))
        return buffer if buffer.shape == shape else buffer.view(-1)[:element_count].view(shape)

    def upcast(self, name: str, x: torch.Tensor) -> torch.Tensor:
        """`x` in the compute dtype, copied to the buffer `name` if it needs a cast."""
        return x if x.dtype == get_compute_dtype(x) else self(name, *x.shape).copy_(x)
