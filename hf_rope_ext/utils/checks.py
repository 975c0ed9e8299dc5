"""Checks of tensor values that also work under `torch.compile`."""

import torch


def require_all(condition: torch.Tensor, message: str) -> None:
    """Raise ValueError unless all of `condition` is true. A compiled graph cannot branch, so it asserts instead."""
    if torch.compiler.is_compiling():
        torch._assert_async(condition.all(), message)
    elif not (condition.is_meta or condition.all()):
        raise ValueError(message)
