import pytest

from tests import tiny
from tests.generation.test_generation import assert_same_generation, build_left_padded_inputs, generate
from tests.triton.test_model import compute_model_errors


def test_model_matches_reference(kernel_backend, device):
    assert max(compute_model_errors(device)) < 2e-5


@pytest.mark.parametrize("rope", [tiny.STABILIZED, tiny.YARN, tiny.GROUPED], ids=tiny.name_of)
@pytest.mark.parametrize("cache", [{}, {"prefill_chunk_size": 16}, {"cache_implementation": "static"}], ids=str)
def test_cached_generation_equals_uncached(kernel_backend, device, rope, cache):
    model = tiny.load("qwen3", rope).to(device)
    inputs = {key: value.to(device) for key, value in build_left_padded_inputs(9, 40).items()}
    assert_same_generation(generate(model, **inputs, **cache), generate(model, **inputs, use_cache=False))
