"""Sequence parallelism: all-to-all between a token shard with all heads and a head shard with all tokens."""

import math
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F


def create_sequence_parallel_error(reason: str) -> ValueError:
    return ValueError(f"hf-rope-ext cannot shard sequences across ranks (cp_size > 1) {reason}, or set cp_size to 1.")


class SequenceShard:
    """One call's sequences, split into equal token ranges. The last ranges are padded with unused tokens.

    Gradients are those of the sum of the ranks' losses, which FSDP averages.
    """

    def __init__(self, group: Any, length: int, device: torch.device) -> None:
        self.group, self.length, self.device = group, length, device
        self.rank, self.world_size = group.rank(), group.size()
        self.size = math.ceil(length / self.world_size)
        self.slots = torch.arange(self.size, device=device) + self.rank * self.size
        self.token_indices = self.slots.clamp_max(length - 1)  # this rank's tokens
        self.exchange_count = 0  # the number of layers that have completed the all-to-all

    def assign_heads(self, head_count: int, kv_head_count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each rank's query head and KV head indices, as (ranks, count). Some heads are replicated."""
        heads_per_rank, group_size = math.ceil(head_count / self.world_size), head_count // kv_head_count
        head_indices = (
            torch.arange(self.world_size * heads_per_rank, device=self.device).view(self.world_size, -1) % head_count
        )
        return head_indices, head_indices[:, :: math.gcd(heads_per_rank, group_size)] // group_size

    def to_heads(self, x: torch.Tensor, head_indices: torch.Tensor) -> torch.Tensor:
        """(batch, size, heads, ...) to (batch, length, count, ...), for the heads in `head_indices[rank]`."""
        sent = x.index_select(2, head_indices.flatten()).unflatten(2, head_indices.shape).transpose(0, 2)
        return _AllToAll.apply(sent, self.group).flatten(0, 1)[: self.length].transpose(0, 1).contiguous()

    def to_tokens(self, x: torch.Tensor, head_count: int) -> torch.Tensor:
        """(batch, length, count, dim) back to (batch, size, heads, dim)."""
        self.exchange_count += 1
        sent = F.pad(x.transpose(0, 1), (0, 0) * 3 + (0, self.world_size * self.size - self.length))
        received = _AllToAll.apply(sent.unflatten(0, (self.world_size, self.size)), self.group)
        return received.transpose(0, 2).flatten(2, 3)[:, :, :head_count]

    def gather(self, x: torch.Tensor) -> torch.Tensor:
        """Return every rank's `x`, stacked."""
        return _AllToAll.apply(x.expand(self.world_size, *x.shape), self.group)

    def gather_sequence(self, x: torch.Tensor) -> torch.Tensor:
        """(batch, size, ...) to (batch, length, ...)."""
        return self.gather(x).transpose(0, 1).flatten(1, 2)[:, : self.length]


class _AllToAll(torch.autograd.Function):
    """Sends x[r] to rank r. torch's autograd versions are deprecated or return a subclass that kernels cannot read."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, group: Any) -> torch.Tensor:
        ctx.group, received = group, x.new_empty(x.shape)
        dist.all_to_all_single(received, x.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _AllToAll.apply(grad, ctx.group), None
