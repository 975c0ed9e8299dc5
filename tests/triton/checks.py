"""Comparisons that run both under the interpreter and on a GPU. Each returns relative RMS errors."""

import contextlib
import dataclasses
from unittest import mock

import torch

from hf_rope_ext import ops
from hf_rope_ext.attention import autograd, dispatch
from hf_rope_ext.attention.inputs import AttentionInputs
from hf_rope_ext.attention.lag_attention import lag_attention
from hf_rope_ext.rotary import rotation
from hf_rope_ext.utils import triton_support
from tests.attention.cases import Case
from tests.measures import error
from tests.rotary.test_rotation import compute_reference_rotation

# The portable code's tolerances for the attention output. A 16-bit gradient is rounded twice as often.
OUTPUT_BOUNDS = {torch.float32: 2e-5, torch.bfloat16: 8e-3, torch.float16: 1e-3}
GRADIENT_BOUNDS = {torch.float32: 2e-5, torch.bfloat16: 1.6e-2, torch.float16: 2e-3}
ROTATION_BOUNDS = {torch.float32: 1e-6, torch.bfloat16: 4e-3, torch.float16: 5e-4}


def assert_attention(errors, dtype=torch.float32):
    assert errors[0] < OUTPUT_BOUNDS[dtype], errors
    assert all(value < GRADIENT_BOUNDS[dtype] for value in errors[1:]), errors


@contextlib.contextmanager
def forbid_fallback(device):
    """If Triton is selected on `device`, make any call to the portable code fail."""
    with contextlib.ExitStack() as stack:
        if triton_support.use_triton(torch.zeros(1, device=device)):
            from hf_rope_ext.attention.backends.triton import attention

            stack.enter_context(mock.patch.object(attention, "prefers_triton_over_sdpa", lambda *_: True))
            stack.enter_context(mock.patch.multiple(dispatch, cpu_flash=None, tiled=None))
            stack.enter_context(
                mock.patch.multiple(rotation, _TiledRotation=None, _rotate_tiled=None, _rotate_untiled=None)
            )
        yield


def compute_attention_errors(**settings):
    """Errors of the output and of every gradient."""
    case = Case(**settings)
    with forbid_fallback(case.device):
        return [error(*pair) for pair in case.compute_gradients()]


def compute_output_errors(**settings):
    case = Case(**settings)
    with forbid_fallback(case.device):
        return [error(*case.compute_outputs())]


def compute_rotation_errors(dtype, dim, pair_count, use_norm, shared=False, tokens=11, heads=3, device="cpu"):
    """Errors of the output with and without autograd, and of the gradients. x is half of a gated projection."""
    torch.manual_seed(0)
    gated = torch.randn(2, tokens, heads, 2 * dim).to(device, dtype)
    x = gated[..., :dim].transpose(1, 2).requires_grad_()
    weight = torch.randn(dim, device=device, requires_grad=True) if use_norm else None
    phases = torch.randn(1 if shared else 2, tokens, pair_count, device=device)
    inputs, grad_out = [x, weight] if use_norm else [x], torch.randn(x.shape).to(x)
    with forbid_fallback(device):
        actual = ops.norm_rotate(x, ops.Rotation.of(phases, 1.1), weight)
        gradients = torch.autograd.grad(actual, inputs, grad_out)
        with torch.no_grad():
            no_grad_output = ops.norm_rotate(x, ops.Rotation.of(phases, 1.1), weight)
    assert actual.dtype == no_grad_output.dtype == dtype
    expected = compute_reference_rotation(x.double(), phases.double(), weight)
    pairs = zip(gradients, torch.autograd.grad(expected, inputs, grad_out.double()), strict=True)
    return [error(actual, expected), error(no_grad_output, expected), *(error(*pair) for pair in pairs)]


def compute_static_cache_errors(queries, past=530, unused_slots=300, **settings):
    """K and V are views of a larger buffer, and the last `unused_slots` slots are masked and contain NaN."""
    case = Case(queries=queries, past=past, **settings)
    used_slots = queries + past

    def attend(q, k, v, envelope, *, twist, order):
        buffer = k.new_full((2, *k.shape[:2], used_slots + unused_slots + 7, k.shape[3]), torch.nan)
        buffer[0, :, :, :used_slots], buffer[1, :, :, :used_slots] = k, v
        mask = torch.nn.functional.pad(case.mask, (0, unused_slots)).to(q.device)
        order = ops.TokenOrder.of(mask, queries, past=past)
        return lag_attention(q, *buffer[..., : used_slots + unused_slots, :], envelope, twist=twist, order=order)

    with forbid_fallback(case.device), mock.patch.object(ops, "lag_attention", attend):
        return [error(*case.compute_outputs())]


def compute_alignment_errors(shift, padding, **settings):
    """Whether each launch used TMA, and the errors. Each key and value has `padding` NaNs, `shift` of them leading."""
    from hf_rope_ext.attention.backends.triton import attention

    def attend(q, k, v, envelope, **options):
        k, v = (torch.nn.functional.pad(x, (shift, padding - shift), value=torch.nan) for x in (k, v))
        k, v = (x.narrow(3, shift, q.shape[3]) for x in (k, v))
        return lag_attention(q, k, v, envelope, **options)

    with (
        mock.patch.object(ops, "lag_attention", attend),
        mock.patch.object(attention, "_launch_attention", wraps=attention._launch_attention) as launch,
    ):
        errors = compute_output_errors(**settings)
    return [call.args[3].use_tma for call in launch.call_args_list], errors


def compute_near_and_far_errors(**settings):
    """The output error at position 0, and with both phases and token indices starting at a million."""
    near = Case(**settings)
    far = dataclasses.replace(near, offset=1_000_000)

    def attend(q, k, v, envelope, *, twist, order):
        order = ops.TokenOrder.of(far.mask.to(q.device), far.queries)
        order = ops.TokenOrder(*(indices + far.offset for indices in order))
        return lag_attention(q, k, v, envelope, twist=twist, order=order)

    with forbid_fallback(near.device):
        at_zero = error(*near.compute_outputs())
        with mock.patch.object(ops, "lag_attention", attend):
            return at_zero, error(*far.compute_outputs())


def compute_long_distance_errors(dtype, device="cpu"):
    """Errors against the tiled backend in fp64. Half of the keys are a million tokens back, beyond the fp16 range."""
    torch.manual_seed(0)
    q, k, v, grad_out = (torch.randn(1, 2, tokens, 32).to(dtype) for tokens in (16, 32, 32, 16))
    inputs = q, k, v, 1e-6 * torch.rand(2, 4), 1e-6 * torch.randn(2, 4)
    indices = torch.cat([torch.arange(16), torch.arange(16) + 1_000_000])[None]
    order = ops.TokenOrder(indices, indices[:, 16:], torch.zeros(1, 16, dtype=torch.long))

    def compute_outputs(tensors):
        q, k, v, gamma, eta = tensors = [x.detach().requires_grad_() for x in tensors]
        out = ops.lag_attention(q, k, v, ops.Envelope(gamma, eta), order=order.to(q.device))
        return out, *torch.autograd.grad(out, tensors, grad_out.to(out))

    expected = compute_outputs(x.double() for x in inputs)
    with forbid_fallback(device):
        return [error(*pair) for pair in zip(compute_outputs(x.to(device) for x in inputs), expected, strict=True)]


def compute_single_term_errors(term, device="cpu"):
    """Errors against the portable code, for inputs with only a shear or only decay."""
    torch.manual_seed(0)
    q, k, v, grad_out = torch.randn(4, 1, 2, 9, 16, device=device)
    term_values = torch.randn(1, 2, 9, 4, device=device) if term == "shear" else torch.rand(2, 4, device=device)
    inputs = [x.requires_grad_() for x in (q, k, v, term_values)]
    attention_inputs = AttentionInputs(q, k, v, *[None] * 6, 0.25, 0.1)._replace(**{term: term_values})

    def compute_outputs():
        out = autograd.attend(attention_inputs)
        return out, *torch.autograd.grad(out, inputs, grad_out)

    with mock.patch.object(dispatch, "use_triton", lambda _: False):
        expected = compute_outputs()
    with forbid_fallback(device):
        return [error(*pair) for pair in zip(compute_outputs(), expected, strict=True)]


def compute_large_offset_errors(device="cpu"):
    """Errors against contiguous copies, for a token stride of 2³⁰. On the CPU, untouched pages use no memory."""
    torch.manual_seed(0)
    strided = torch.empty(2**31 + 128, dtype=torch.float16, device=device).as_strided((1, 4, 3, 32), (0, 32, 2**30, 1))
    strided.copy_(torch.randn(strided.shape))
    tables = ops.Rotation.of(torch.randn(1, 3, 4, device=device))
    envelope = ops.Envelope(*torch.rand(2, 1, 2, device=device))

    def compute_outputs(tensor):
        q, k, v, grad_out = (x.detach().requires_grad_() for x in tensor.split(1, 1))
        rotated, out = ops.rotate(q, tables), ops.lag_attention(q, k, v, envelope)
        return rotated, out, *torch.autograd.grad(rotated, q, grad_out), *torch.autograd.grad(out, (q, k, v), grad_out)

    with forbid_fallback(device):
        return [
            error(*pair) for pair in zip(compute_outputs(strided), compute_outputs(strided.contiguous()), strict=True)
        ]


def compute_wrapped_errors(wrapper, backend="aot_eager", **settings):
    """`compute_attention_errors` under `torch.compile(fullgraph=True)`, or under activation checkpointing."""
    case = Case(**settings)
    unit_weight = torch.ones(case.dim, device=case.device)
    identity_rotation = ops.Rotation.of(torch.zeros(1, case.queries, 2, device=case.device))

    def attend_with_norm(q, *rest):
        # The norm is inverted, so that the rotation kernel is in the graph and the reference still applies.
        return case.compute_actual(
            ops.norm_rotate(q, identity_rotation, unit_weight, 0.0) * q.square().mean(-1, keepdim=True).sqrt(), *rest
        )

    def attend_checkpointed(*inputs):
        return torch.utils.checkpoint.checkpoint(attend_with_norm, *inputs, use_reentrant=False)

    wrapped = (
        torch.compile(attend_with_norm, fullgraph=True, backend=backend)
        if wrapper == "compile"
        else attend_checkpointed
    )
    with forbid_fallback(case.device):
        return [error(*pair) for pair in case.compute_gradients(wrapped)]
