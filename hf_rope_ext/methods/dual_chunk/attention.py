"""Dual Chunk Attention (An et al., arXiv 2402.17463): its parameters, and the KV segments that they define.

Each segment uses one query position for all its keys. The segments are the query's own chunk, each near chunk before
it, the document's sink tokens, and all far chunks together. So each is plain attention with a rotated query.
"""

import math
from dataclasses import dataclass

import torch

from hf_rope_ext.attention.autograd import attend
from hf_rope_ext.attention.inputs import AttentionInputs
from hf_rope_ext.attention.lag_attention import check_inputs
from hf_rope_ext.attention.segments import KVSegments
from hf_rope_ext.attention.token_order import TokenOrder
from hf_rope_ext.rotary.angles import Rotation, compute_phases
from hf_rope_ext.utils.memoization import MemoizationScope


@dataclass(frozen=True)
class Chunks:
    """With unmasked tokens indexed from 0 per document and c(j) the start of key j's chunk, query i sees key j at

    distance = min(i − c(j), M) − (j − c(j)), where M is `native` − 1 for i < `native`, and `reach` − 1 from there on.
    """

    native: int
    """The length that the model was trained on."""
    size: int
    """Tokens in a chunk."""
    reach: int
    """Beyond the native length all distances are below this, and a chunk this far before the query's is far."""
    temperature: float
    """Logits are multiplied by (1 + temperature · g)², where g = ln max(1, (i + 1)/native)."""
    thinning: float
    """With n far chunks, their logits are lowered by thinning · ln n."""
    contrast: float = 0.0
    """A far key's logit l gains contrast · g · (l − Z), where Z is the softmax LSE of all the other keys."""
    sinks: int = 0
    """A document's first tokens, which count among those other keys wherever they lie."""

    def __post_init__(self) -> None:
        lengths = self.size, self.reach, self.native
        if not (all(isinstance(length, int) for length in lengths) and 0 < self.size < self.reach <= self.native):
            raise ValueError(
                f"{self} is invalid: size, reach and native must be integers with 0 < size < reach ≤ native."
            )
        if not all(map(math.isfinite, (self.temperature, self.thinning, self.contrast))):
            raise ValueError(f"{self} is invalid: temperature, thinning and contrast must be finite.")
        if not isinstance(self.sinks, int) or self.sinks < 0 or self.contrast < 0:
            raise ValueError(f"{self} is invalid: sinks must be an integer ≥ 0, and contrast must be ≥ 0.")


class ChunkPlan(MemoizationScope):
    """Metadata that all layers of a forward pass share. A plain class: FSDP would cast a tuple's or dataclass's
    tensors.
    """

    def __init__(self, shift: torch.Tensor, keys: int, order: TokenOrder | None, parts: KVSegments | None) -> None:
        self.shift = shift
        """(batch or 1, queries): the start of each token's chunk. Rotate q and k by position − shift."""
        self.keys, self.order = keys, order
        self.parts = parts  # the KV segments, or None if all keys lie in one chunk

    @classmethod
    def of(
        cls, chunks: Chunks, turns: torch.Tensor, queries: int, keys: int, order: TokenOrder | None = None
    ) -> "ChunkPlan":
        """The plan, on the device of `order` or else of `turns`. It reads no tensor's values.

        Args:
            chunks: the parameters of the method.
            turns: `to_turns(inv_freq)`.
            queries, keys: the query and key counts of the attention call, a static cache's empty slots included.
            order: padding and packed documents.
        """
        if turns.is_floating_point() or len(turns) != 3 or turns.numel() != 3 * turns.shape[-1]:
            raise ValueError(f"turns is {turns.dtype}, {tuple(turns.shape)}. Pass to_turns(inv_freq), (3, pairs).")
        if not 0 < queries <= keys or (order and (order.queries.shape[1], order.keys.shape[1]) != (queries, keys)):
            raise ValueError(
                f"queries={queries} and keys={keys} must satisfy 0 < queries ≤ keys, and must match the lengths of "
                "order if it is given."
            )
        device = turns.device if order is None else order.keys.device
        if keys <= chunks.size:
            return cls(torch.zeros(1, queries, dtype=torch.long, device=device), keys, order, None)
        key_indices = torch.arange(keys, device=device)[None] if order is None else order.keys
        query_indices = key_indices[:, keys - queries :] if order is None else order.queries
        explicit_order = order or TokenOrder(key_indices, query_indices, torch.zeros_like(query_indices))
        index = (query_indices - explicit_order.first).clamp_min(0)
        shift = index - index % chunks.size
        # Within the native length every chunk is near.
        near_length = chunks.reach if order is None and keys - queries >= chunks.native else min(keys, chunks.native)
        return cls(
            shift, keys, order, _build_segments(chunks, turns.to(device), explicit_order, index, shift, near_length)
        )

    def to(self, device: torch.device | str) -> "ChunkPlan":
        shift = self.shift.to(device)
        if shift.device == self.shift.device:
            return self
        parts = self.parts and self.parts.to(shift.device)
        return ChunkPlan(shift, self.keys, self.order and self.order.to(shift.device), parts)


def _build_segments(
    chunks: Chunks, turns: torch.Tensor, order: TokenOrder, index: torch.Tensor, shift: torch.Tensor, near_length: int
) -> KVSegments:
    """Build a segment for each chunk that starts less than `near_length` before the query's, then the far segments."""
    size, reach = chunks.size, chunks.reach
    chunk_offsets = torch.arange(0, near_length, size, device=index.device)[:, None, None]
    start, stop = (shift - chunk_offsets).clamp_min(0), (shift - chunk_offsets + size).clamp_min(0)
    query_shift, logit_scale, bias, contrast = chunk_offsets.expand_as(start), None, None, None
    if order.keys.shape[1] > chunks.native:
        is_beyond_native = index >= chunks.native
        max_shift = reach - 1 - (index - shift)
        far = ((shift - reach) // size + 1).clamp_min(0) * is_beyond_native
        boundaries = [torch.zeros_like(far), far * size]
        if chunks.sinks and (chunks.contrast or chunks.thinning):
            boundaries.insert(1, boundaries[1].clamp_max(chunks.sinks))
        # The segment of a chunk that has become far is empty, with both of its bounds still ascending.
        start = torch.cat(
            [torch.where(is_beyond_native & (chunk_offsets >= reach), stop, start), torch.stack(boundaries[:-1])]
        )
        stop = torch.cat([stop, torch.stack(boundaries[1:])])
        query_shift = torch.cat(
            [
                torch.where(is_beyond_native, torch.minimum(query_shift, max_shift), query_shift),
                max_shift.expand(len(boundaries) - 1, -1, -1),
            ]
        )
        log_extension = ((index + 1).float() / chunks.native).clamp_min(1).log()
        bias = far.clamp_min(1).float().log()[None] * -chunks.thinning if chunks.thinning else None
        contrast = chunks.contrast * log_extension[None] if chunks.contrast else None
        if chunks.temperature or contrast is not None:
            logit_scale = (1 + chunks.temperature * log_extension).square().repeat(len(query_shift), 1, 1)
            logit_scale[-1] *= 1 + chunks.contrast * log_extension
    phases = compute_phases(query_shift.flatten(0, 1), turns).unflatten(0, query_shift.shape[:2])
    last = torch.minimum(order.first + stop - 1, order.queries)
    rotation = Rotation.of(phases, 1.0 if logit_scale is None else logit_scale[..., None])
    logit_scale = logit_scale if logit_scale is None or chunks.temperature else logit_scale[-1:]
    return KVSegments(order.keys, order.first + start, last, *rotation, logit_scale, bias, contrast)


def dual_chunk_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    plan: ChunkPlan,
    scale: float | None = None,
    *,
    sink_logits: torch.Tensor | None = None,
) -> torch.Tensor:
    """Causal attention with relative distances below the native length. Memory is linear, forward and backward.

    Args:
        q: (batch, heads, queries, dim), rotated by position − `plan.shift`.
        k, v: (batch, kv_heads, keys, dim), with each key rotated as its token's query was.
        plan: from `ChunkPlan.of`, for these lengths and this device.
        scale, sink_logits: as in `lag_attention`.
    """
    if (q.shape[2], k.shape[2], q.device) != (plan.shift.shape[1], plan.keys, plan.shift.device):
        raise ValueError(
            f"The plan is for {plan.shift.shape[1]} queries and {plan.keys} keys on {plan.shift.device}, but attention "
            f"got {q.shape[2]} and {k.shape[2]} on {q.device}. Build it for these, or move it with plan.to(device)."
        )
    check_inputs(q, k, v, None, plan.order)
    return attend(AttentionInputs.from_qkv(q, k, v, plan.order, scale), plan.parts, sink_logits, scope=plan)
