import pytest
import torch

from hf_rope_ext.utils.triton_support import KERNELS_VARIABLE


@pytest.fixture
def device():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    yield "cuda"
    torch.cuda.empty_cache()  # other workers share the GPU


@pytest.fixture(params=["portable", "triton"])
def kernel_backend(request, monkeypatch, device):
    """Runs a test on the portable code and on the kernels."""
    monkeypatch.setenv(KERNELS_VARIABLE, request.param)
    return request.param


@pytest.fixture
def force_triton(monkeypatch, device):
    monkeypatch.setenv(KERNELS_VARIABLE, "triton")
