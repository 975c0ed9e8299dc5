"""Attention as a single custom op for autograd, checkpointing and compilation."""

from collections.abc import Sequence
from typing import Any

import torch

from hf_rope_ext.attention import dispatch, segments
from hf_rope_ext.attention.inputs import AttentionInputs, AttentionOutput, allocate_grads, allocate_output
from hf_rope_ext.attention.segments import KVSegments, SegmentedOutput
from hf_rope_ext.quantization.kv import is_quantized
from hf_rope_ext.utils.custom_ops import is_traced, register_autograd
from hf_rope_ext.utils.memory import needs_grad

# The fields of AttentionInputs, `sink_logits`, and the fields of KVSegments.
_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? shear, Tensor? gamma, Tensor? slopes, Tensor? keys, Tensor? queries, "
    "Tensor? first, float scale, float saturation, Tensor? sink_logits, "
) + ", ".join(f"Tensor? segment_{name}" for name in KVSegments._fields)
_SINKS_INDEX = len(AttentionInputs._fields)
# The inputs that get gradients: q, k, v, shear, gamma and the sinks.
_DIFFERENTIABLE_INDICES = (*range(5), _SINKS_INDEX)
_SCALAR_SLICE = slice(AttentionInputs._fields.index("scale"), _SINKS_INDEX)


def attend(
    inputs: AttentionInputs,
    kv_segments: KVSegments | None = None,
    sink_logits: torch.Tensor | None = None,
    scope: object = None,
    layer_scope: object = None,
) -> torch.Tensor:
    """Return the attention output, which has no second derivative."""
    is_single_range = kv_segments is None and sink_logits is None
    if is_single_range and (out := dispatch.try_attend_without_lse(inputs, scope, layer_scope)) is not None:
        return out
    requires_grad = needs_grad(*inputs[:3], inputs.shear, inputs.gamma, sink_logits)
    if requires_grad and is_quantized(inputs.k):
        raise ValueError("Attention to quantized k and v has no gradient. Call it under torch.no_grad().")
    if not (requires_grad or torch.compiler.is_compiling()):
        out = segments.forward(inputs, kv_segments, sink_logits, scope).merged.out
        return out if out.dtype == inputs.q.dtype else out.to(inputs.q.dtype)
    rotates_keys = kv_segments is not None and kv_segments.key_shifts is not None
    call = _attention_with_host_sync if rotates_keys or dispatch.needs_host_sync(inputs) else _attention
    return call(requires_grad, *inputs, sink_logits, *(kv_segments or [None] * len(KVSegments._fields)))[0]


def _unpack_args(args: Sequence[Any]) -> tuple[AttentionInputs, KVSegments | None, torch.Tensor | None]:
    kv_segments = args[_SINKS_INDEX + 1 :]
    return (
        AttentionInputs(*args[:_SINKS_INDEX]),
        None if kv_segments[0] is None else KVSegments(*kv_segments),
        args[_SINKS_INDEX],
    )


def _flatten_output(result: SegmentedOutput, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    """Detached, since autograd refuses edits of a view that a Function returns. Empty tensors stand for None."""
    out, softmax_lse = result.merged
    near = result.near or AttentionOutput(out.new_empty(0), softmax_lse.new_empty(0))
    return out.to(dtype).detach(), softmax_lse, near.out.to(dtype), near.softmax_lse


def _forward(*args: Any) -> tuple[torch.Tensor, ...]:
    return _flatten_output(segments.forward(*_unpack_args(args)), args[0].dtype)


def _fake_forward(*args: Any) -> tuple[torch.Tensor, ...]:
    inputs, kv_segments, _ = _unpack_args(args)
    near = None if kv_segments is None or kv_segments.contrast is None else allocate_output(inputs)
    return _flatten_output(SegmentedOutput(allocate_output(inputs), near), inputs.q.dtype)


def _backward(result: list[torch.Tensor], grad: torch.Tensor, *args: Any) -> list[torch.Tensor]:
    merged, near = AttentionOutput(*result[:2]), AttentionOutput(*result[2:])
    return segments.backward(*_unpack_args(args), SegmentedOutput(merged, near if near.out.numel() else None), grad)


def _fake_backward(result: list[torch.Tensor], grad: torch.Tensor, *args: Any) -> list[torch.Tensor]:
    inputs, _, sinks = _unpack_args(args)
    return [*allocate_grads(inputs), grad.new_empty(0) if sinks is None else result[1].new_empty(sinks.shape)]


def _match_layouts(results: Sequence[torch.Tensor], fakes: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Compiled code relies on the strides and dtypes that the fake implementation returned."""
    pairs = zip(results, fakes, strict=True)
    return [x if (x.stride(), x.dtype) == (like.stride(), like.dtype) else like.copy_(x) for x, like in pairs]


def _register_op(name: str, *tags: torch.Tag) -> Any:
    forward_op = torch.library.custom_op(
        f"hf_rope_ext::{name}",
        lambda *args: tuple(_match_layouts(_forward(*args), _fake_forward(*args))),
        mutates_args=(),
        schema=f"({_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)",
        tags=tags,
    )
    backward_op = torch.library.custom_op(
        f"hf_rope_ext::{name}_backward",
        lambda *args: _match_layouts(_backward(*args), _fake_backward(*args)),
        mutates_args=(),
        schema=f"(Tensor[] result, Tensor grad, {_SCHEMA}) -> Tensor[]",
        tags=tags,
    )
    forward_op.register_fake(_fake_forward)
    backward_op.register_fake(_fake_backward)

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
        ctx.scalars = inputs[_SCALAR_SLICE]
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*output, *inputs[: _SCALAR_SLICE.start], *inputs[_SCALAR_SLICE.stop :])

    def backward(ctx: Any, grad: torch.Tensor | None, *_: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        saved = list(ctx.saved_tensors)
        result, args = saved[:4], saved[4:]
        args[_SCALAR_SLICE.start : _SCALAR_SLICE.start] = ctx.scalars
        grads = (backward_op if is_traced() else _backward)(result, grad, *args)
        by_input = dict(zip(_DIFFERENTIABLE_INDICES, grads, strict=True))
        return tuple(by_input[i].to(x.dtype) if i in by_input and x is not None else None for i, x in enumerate(args))

    return register_autograd(forward_op, _forward, setup_context, backward)


_attention = _register_op("attention")
_attention_with_host_sync = _register_op("attention_with_host_reads", torch.Tag.cudagraph_unsafe)
