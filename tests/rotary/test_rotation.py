import math
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_rope_ext import ops
from hf_rope_ext.rotary import rotation
from tests.measures import error

INV_FREQ = 1 / 1e7 ** (torch.arange(0, 64, 2) / 64)


def compute_max_angle_error(actual, expected):
    return float(((actual.double() - expected + math.pi) % math.tau - math.pi).abs().max())


@given(st.integers(-(2**31) + 64, 2**31 - 64))
def test_phases_are_accurate_to_a_microradian(start):
    positions = torch.arange(start, start + 64)[None]
    assert compute_max_angle_error(ops.phases(positions, INV_FREQ), positions[..., None] * INV_FREQ.double()) < 1e-6


def test_phases_support_fractional_positions():
    positions = torch.tensor([[0.25, -3.5, 1_000_000.5]])
    assert (
        compute_max_angle_error(ops.phases(positions, INV_FREQ), positions[..., None].double() * INV_FREQ.double())
        < 1e-6
    )


def test_each_rotary_pair_uses_its_position_axis():
    positions, axes = torch.randint(10**6, (3, 2, 5)), torch.arange(32) % 3
    expected = torch.stack([positions[axis] * omega.double() for axis, omega in zip(axes, INV_FREQ, strict=True)], -1)
    assert compute_max_angle_error(ops.phases(positions, INV_FREQ, axes), expected) < 1e-6


def compute_reference_rotation(x, phases, weight):
    if weight is not None:
        x = x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * weight
    pair_count = phases.shape[-1]
    rotated = (
        torch.complex(x[..., :pair_count], x[..., pair_count : 2 * pair_count]) * 1.1 * torch.exp(1j * phases[:, None])
    )
    return torch.cat([rotated.real, rotated.imag, x[..., 2 * pair_count :]], -1)


@given(
    batch=st.integers(1, 3),
    tokens=st.integers(1, 70),
    pair_count=st.sampled_from([3, 8, 16]),
    shared=st.booleans(),
    use_norm=st.booleans(),
    implementation=st.sampled_from(["untiled", "tiled", "compiled"]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_norm_rotate_matches_reference(batch, tokens, pair_count, shared, use_norm, implementation, dtype):
    torch.manual_seed(0)
    gated = torch.randn(batch, tokens, 3, 64).to(dtype)
    x = gated[..., :32].transpose(1, 2).requires_grad_()
    weight = torch.randn(32, requires_grad=True) if use_norm else None
    phases, grad_out = torch.randn(1 if shared else batch, tokens, pair_count), torch.randn(x.shape).to(dtype)
    inputs, original = [x, weight] if use_norm else [x], gated.clone()
    expected = compute_reference_rotation(x.double(), phases.double(), weight)

    with (
        mock.patch.multiple(rotation, _TILE_ELEMENTS=1000, _MAX_UNTILED_ELEMENTS=10**9 * (implementation == "untiled")),
        mock.patch("torch.compiler.is_compiling", lambda: implementation == "compiled"),
    ):
        actual = ops.norm_rotate(x, ops.Rotation.of(phases, 1.1), weight)
        gradients = torch.autograd.grad(actual, inputs, grad_out)
        with torch.no_grad():
            no_grad_output = ops.norm_rotate(x, ops.Rotation.of(phases, 1.1), weight)

    bound = 1e-6 if dtype == torch.float32 else 4e-3
    assert actual.dtype == no_grad_output.dtype == dtype
    assert error(actual, expected) < bound
    assert error(no_grad_output, expected) < bound
    assert torch.equal(gated, original)
    for actual_grad, expected_grad in zip(
        gradients, torch.autograd.grad(expected, inputs, grad_out.double()), strict=True
    ):
        assert error(actual_grad, expected_grad) < bound


def test_large_output_supports_in_place_ops():
    x, phases = torch.randn(1, 8, 2100, 64, requires_grad=True), torch.randn(1, 2100, 8)
    out = ops.rotate(x, ops.Rotation.of(phases, 1.1)).mul_(2)
    assert error(out, 2 * compute_reference_rotation(x.double(), phases.double(), None)) < 1e-6


def test_rotate_rejects_mismatched_token_count():
    with pytest.raises(ValueError, match="does not match x"):
        ops.rotate(torch.zeros(1, 2, 5, 8), ops.Rotation.of(torch.zeros(1, 1, 4)))


def test_norm_rotate_rejects_a_broadcast_weight():
    with pytest.raises(ValueError, match=r"weight has shape \(1,\), but must be \(8,\)"):
        ops.norm_rotate(torch.zeros(1, 2, 5, 8), ops.Rotation.of(torch.zeros(1, 5, 4)), torch.ones(1))
