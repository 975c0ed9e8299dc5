"""Registers ops with `torch.library`, so that compilation and selective checkpointing treat each as a single op."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode


def is_traced() -> bool:
    """Whether a compiler or dispatch mode is active. If not, ops skip the dispatcher to save its overhead."""
    return torch.compiler.is_compiling() or is_in_torch_dispatch_mode()


def register_autograd(
    op: Any, implementation: Callable[..., Any], setup_context: Callable[..., None], compute_grads: Callable[..., Any]
) -> Callable[..., Any]:
    """Register the gradient of `op`, the custom op that wraps `implementation`.

    Returns `call_op(requires_grad, *inputs)`, which calls `op` when traced and `implementation` otherwise.
    """
    op.register_autograd(compute_grads, setup_context=setup_context)

    class EagerFunction(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Any:
            output = implementation(*inputs)
            setup_context(ctx, inputs, output)
            return output

        backward: Any = staticmethod(torch.autograd.function.once_differentiable(compute_grads))

    def call_op(requires_grad: bool, *inputs: Any) -> Any:
        if torch.compiler.is_compiling() or (requires_grad and is_traced()):
            return op(*inputs)
        return EagerFunction.apply(*inputs) if requires_grad else implementation(*inputs)

    return call_op
