import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_rope_ext import ops
from tests.measures import error


def build_block(lag, **options):
    return ops.jordan_block(torch.tensor(lag, dtype=torch.float64), **options)


@given(st.integers(-300, 300), st.integers(-300, 300), st.floats(0, 1), st.floats(0, 0.02), st.floats(-0.1, 0.1))
def test_the_exact_block_obeys_the_group_law(a, b, omega, gamma, eta):
    options = {"omega": omega, "gamma": gamma, "eta": eta}
    assert error(build_block(a, **options) @ build_block(b, **options), build_block(a + b, **options)) < 1e-12


def test_the_block_is_the_exponential_of_its_generator():
    generator = torch.tensor([[-0.01, -0.3, 0.05, 0], [0.3, -0.01, 0, 0.05], [0, 0, -0.01, -0.3], [0, 0, 0.3, -0.01]])
    assert error(build_block(40, omega=0.3, gamma=0.01, eta=0.05), torch.matrix_exp(40 * generator.double())) < 1e-6


def test_stabilized_block_violates_the_group_law():
    options = {"omega": 0.3, "eta": 0.1, "length_scale": 64}
    assert error(build_block(50, **options) @ build_block(70, **options), build_block(120, **options)) > 0.1


def test_transforming_q_and_k_agrees_with_lag_attention():
    q, k, v = torch.randn(3, 2, 3, 50, 24)
    omega, gamma, eta = torch.rand(4), 0.05 * torch.rand(3, 4), 0.1 * torch.randn(3, 4)
    positions = torch.arange(50)
    transformed = torch.nn.functional.scaled_dot_product_attention(
        ops.transform_queries(q.double(), positions, omega, gamma, eta),
        ops.transform_keys(k.double(), positions, omega, gamma, eta),
        v.double(),
        is_causal=True,
    )
    rotation = ops.Rotation.of(ops.phases(positions[None], omega.repeat_interleave(2)))
    q, k = ops.rotate(q, rotation), ops.rotate(k, rotation)
    assert error(ops.lag_attention(q, k, v, ops.Envelope(gamma, eta)), transformed) < 2e-6
    assert error(ops.lag_attention(q, k, v), transformed) > 0.1


@pytest.mark.parametrize("transform", [ops.transform_keys, ops.transform_queries])
def test_autocast_does_not_lower_the_transforms_precision(transform):
    x = torch.randn(2, 50, 8, generator=torch.Generator().manual_seed(0))
    arguments = torch.arange(50), torch.tensor([1.0, 0.1]), torch.full((2,), 0.01), torch.full((2,), 0.02)
    with torch.autocast("cpu"):
        actual = transform(x, *arguments)
    torch.testing.assert_close(actual, transform(x.double(), *arguments).float(), atol=1e-4, rtol=1e-5)
