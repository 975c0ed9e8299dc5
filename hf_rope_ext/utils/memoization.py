"""Memoization of tensors that layers or successive steps share, since small op calls dominate a decode step's time.

It is opt-in per object, because only the owner of a tensor can guarantee that it is not modified.
"""

from collections.abc import Callable, Hashable
from typing import TypeVar

import torch

T = TypeVar("T")


class MemoizationScope:
    """Enables per-instance memoization. Memoized tensors must be immutable and must not require grad."""


def memoize(owner: object, function: Callable[..., T], *args: Hashable) -> T:
    """`function(*args)`, cached on `owner` if it is a `MemoizationScope`. Tensor arguments are compared by identity.

    Nothing is cached in a compiled graph, or with grad enabled, where a checkpointed layer must repeat the same ops.
    """
    if not isinstance(owner, MemoizationScope) or torch.is_grad_enabled() or torch.compiler.is_compiling():
        return function(*args)
    key = function, args
    try:
        return owner.__dict__["_memo"][key]  # type: ignore[no-any-return]
    except KeyError:
        return vars(owner).setdefault("_memo", {}).setdefault(key, function(*args))  # type: ignore[no-any-return]
