"""Attention over KV segments: one call of `dispatch` for each, merged by their softmax LSE.

Backward passes the merged output and LSE to each call, which makes its gradients those of the full softmax.
"""

import functools
from typing import NamedTuple

import torch

from hf_rope_ext.attention import dispatch
from hf_rope_ext.attention.inputs import LOG2_E, AttentionInputs, AttentionOutput, merge_attention_states
from hf_rope_ext.attention.key_rotation import KeyRotation
from hf_rope_ext.attention.token_order import TokenOrder
from hf_rope_ext.rotary.angles import MemoizedRotation, Rotation
from hf_rope_ext.rotary.rotation import rotate
from hf_rope_ext.utils.memoization import memoize


class KVSegments(NamedTuple):
    """Ranges of keys, each with its own further rotation of the query and of the keys.

    `batch` may be 1, for all sequences. A tensor whose first dimension is `n` applies to the last n segments. Those
    that `bias` and `contrast` apply to are far, and the others are near.
    """

    keys: torch.Tensor  # (batch, keys), as in a TokenOrder
    first: torch.Tensor  # (segments, batch, queries): the first key, ascending along the queries
    last: torch.Tensor  # likewise, the last
    cos: torch.Tensor  # (segments, batch, queries, rotary pairs): the query's rotation, times its logit scale.
    sin: torch.Tensor  # The first of several segments has no rotation.
    logit_scale: torch.Tensor | None = None  # (n, batch, queries)
    bias: torch.Tensor | None = None  # (n, batch, queries): far logits get bias − contrast · (the near keys' LSE)
    contrast: torch.Tensor | None = None  # the same for every far segment
    key_shifts: torch.Tensor | None = None  # (n, batch, keys): see KeyRotation
    cycles_per_token: torch.Tensor | None = None

    @property
    def near_count(self) -> int:
        """With no `bias` or `contrast`, the last of several segments counts as far."""
        far = self.bias if self.contrast is None else self.contrast
        return max(1, len(self.first) - 1) if far is None else len(self.first) - len(far)

    def to(self, device: torch.device) -> "KVSegments":
        return KVSegments._make(None if x is None else x.to(device) for x in self)


class SegmentedOutput(NamedTuple):
    merged: AttentionOutput
    near: AttentionOutput | None
    """Of the near segments, if there is a contrast."""


class KVSegment(NamedTuple):
    """One of `KVSegments`. Its per-query tensors are (batch, 1, queries, 1)."""

    order: TokenOrder
    query_rotation: Rotation | None = None
    key_rotation: KeyRotation | None = None
    logit_scale: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    contrast: torch.Tensor | None = None

    def restrict_inputs(self, inputs: AttentionInputs) -> AttentionInputs:
        return AttentionInputs.from_qkv(self.rotate_query(inputs.q), inputs.k, inputs.v, self.order, inputs.scale)

    def rotate_query(self, q: torch.Tensor, transpose: bool = False) -> torch.Tensor:
        """The tables include the logit scale, so that a 16-bit query is rounded once."""
        if self.query_rotation is None:
            return q
        cos, sin = self.query_rotation
        q, rotary_dim = rotate(q, Rotation(cos, -sin) if transpose else self.query_rotation), 2 * cos.shape[2]
        if self.logit_scale is not None and rotary_dim < q.shape[3]:
            q[..., rotary_dim:].mul_(self.logit_scale)
        return q

    def shift_lse(self, softmax_lse: torch.Tensor, near: AttentionOutput | None, sign: int) -> torch.Tensor:
        """Add or subtract, in place, the term that this segment's logits get."""
        if self.bias is not None:
            softmax_lse.add_(self.bias, alpha=sign * LOG2_E)
        if self.contrast is not None and near is not None:
            softmax_lse.addcmul_(self.contrast, near.softmax_lse, value=-sign)
        return softmax_lse


def unbind_segments(segments: KVSegments, batch: int) -> list[KVSegment]:
    def select(x: torch.Tensor | None, offset_from_end: int) -> torch.Tensor | None:
        return None if x is None or offset_from_end > len(x) else x[-offset_from_end]

    result = []
    for index in range(count := len(segments.first)):
        order = TokenOrder(*(x.expand(batch, -1) for x in (segments.keys, segments.last[index], segments.first[index])))
        per_query = (select(x, count - index) for x in (segments.logit_scale, segments.bias, segments.contrast))
        logit_scale, bias, contrast = (None if x is None else x[:, None, :, None] for x in per_query)
        query_rotation = key_rotation = None
        if index > 0 or logit_scale is not None or len(segments.first) == 1:
            query_rotation = MemoizedRotation(segments.cos[index], segments.sin[index])
        if (shifts := select(segments.key_shifts, count - index)) is not None:
            assert segments.cycles_per_token is not None
            key_rotation = KeyRotation(shifts, segments.cycles_per_token)
        result.append(KVSegment(order, query_rotation, key_rotation, logit_scale, bias, contrast))
    return result


def forward(
    inputs: AttentionInputs, segments: KVSegments | None, sink_logits: torch.Tensor | None, scope: object = None
) -> SegmentedOutput:
    """With no `segments`, attend to the range in `inputs`. A sink is a key whose value is 0, one for each head."""
    if segments is None:
        return SegmentedOutput(add_sink_logits(dispatch.forward(inputs, scope), sink_logits), None)

    def attend_segment(segment: KVSegment) -> AttentionOutput:
        return dispatch.forward(segment.restrict_inputs(inputs), scope, segment.key_rotation)

    unbound = memoize(scope, unbind_segments, segments, len(inputs.q))
    near = functools.reduce(merge_attention_states, map(attend_segment, unbound[: segments.near_count]))
    merged = near = add_sink_logits(near, sink_logits)
    for segment in unbound[segments.near_count :]:
        far = attend_segment(segment)
        segment.shift_lse(far.softmax_lse, near, sign=1)
        merged = merge_attention_states(far, merged)
    return SegmentedOutput(merged, None if segments.contrast is None else near)


def backward(
    inputs: AttentionInputs,
    segments: KVSegments | None,
    sink_logits: torch.Tensor | None,
    output: SegmentedOutput,
    grad: torch.Tensor,
) -> list[torch.Tensor]:
    """Return the gradients of `dispatch.backward`, and then that of `sink_logits`."""
    merged, dtype = output.merged, output.merged.softmax_lse.dtype

    def compute_segment_grads(segment: KVSegment, out: torch.Tensor) -> list[torch.Tensor]:
        shifted = AttentionOutput(out, segment.shift_lse(merged.softmax_lse.clone(), output.near, sign=-1))
        grad_q, *others = dispatch.backward(segment.restrict_inputs(inputs), shifted, grad, segment.key_rotation)
        return [segment.rotate_query(grad_q.to(dtype), transpose=True), *others]

    near_out = merged.out
    if segments is None:
        grads = dispatch.backward(inputs, merged, grad)
    else:
        unbound = unbind_segments(segments, len(inputs.q))
        near, far = unbound[: segments.near_count], unbound[segments.near_count :]
        if output.near is not None and (contrast := far[0].contrast) is not None:
            # The near keys also act through their LSE, which equals extrapolating the output away from theirs.
            near_out = torch.lerp(output.near.out.to(dtype), merged.out.to(dtype), 1 + contrast.to(dtype))
            near_out = near_out.to(merged.out.dtype)
        outputs = [merged.out] * len(far) + [near_out] * len(near)
        grads = functools.reduce(_accumulate_grads, map(compute_segment_grads, far + near, outputs))
    if sink_logits is None:
        return [*grads, grad.new_empty(0)]
    weights = (_to_base_2(sink_logits, dtype) - merged.softmax_lse).exp2()
    return [*grads, -(weights * (grad.to(dtype) * near_out).sum(3, keepdim=True)).sum((0, 2, 3))]


def add_sink_logits(output: AttentionOutput, sink_logits: torch.Tensor | None) -> AttentionOutput:
    if sink_logits is None:
        return output
    sinks = AttentionOutput(output.out.new_zeros(()), _to_base_2(sink_logits, output.softmax_lse.dtype))
    return merge_attention_states(output, sinks)


def _accumulate_grads(totals: list[torch.Tensor], grads: list[torch.Tensor]) -> list[torch.Tensor]:
    return [total.add_(grad) for total, grad in zip(totals, grads, strict=True)]


def _to_base_2(sink_logits: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return sink_logits.to(dtype).view(-1, 1, 1) * LOG2_E
