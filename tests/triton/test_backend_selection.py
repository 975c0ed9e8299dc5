"""Selection between the Triton kernels and the portable code."""

import functools
import sys
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode

from hf_rope_ext import ops
from hf_rope_ext.utils import triton_support
from hf_rope_ext.utils.triton_support import KERNELS_VARIABLE, use_triton


@pytest.fixture
def fake_cuda_tensor(monkeypatch):
    """A fake tensor on a mocked sm_90 GPU, with HF_ROPE_EXT_KERNELS unset and the cached Triton checks cleared."""
    monkeypatch.delenv(KERNELS_VARIABLE, raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    for name in "_is_supported_gpu", "_has_working_toolchain":
        monkeypatch.setattr(triton_support, name, functools.cache(getattr(triton_support, name).__wrapped__))
    with FakeTensorMode():
        x = torch.empty(1, 2, 3, 16, device="cuda")
    return x


@pytest.fixture
def driver(monkeypatch):
    """A mock of Triton's driver, as if loaded from its cache."""
    triton = pytest.importorskip("triton")
    monkeypatch.setattr(triton.runtime.driver, "_active", driver := SimpleNamespace(get_current_target=mock.Mock()))
    monkeypatch.delattr(triton.backends.nvidia.driver, "make_launcher", raising=False)
    return driver


@pytest.fixture
def no_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    for name in "hf_rope_ext.utils.triton_launch", "hf_rope_ext.utils.triton_toolchain":
        monkeypatch.delitem(sys.modules, name, raising=False)


def assert_falls_back_with_one_warning(x, reason):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [use_triton(x), use_triton(x)] == [False, False]
    (message,) = [str(warning.message) for warning in caught if "portable" in str(warning.message)]
    assert reason in message


def test_triton_is_the_default_on_cuda_only(fake_cuda_tensor, driver, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    assert use_triton(fake_cuda_tensor) is True
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert use_triton(torch.zeros(1)) is False
    monkeypatch.setenv(KERNELS_VARIABLE, "portable")
    assert use_triton(fake_cuda_tensor) is False


def test_default_selection_traces_without_graph_breaks(fake_cuda_tensor, driver):
    targets = []

    def rotate(x, cos):
        return ops.rotate(x, ops.Rotation(cos, cos))

    def record_graph(graph, _):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return lambda *_: (fake_cuda_tensor,)

    with fake_cuda_tensor.fake_mode:
        cos = torch.empty(1, 3, 4, device="cuda")
    torch.compile(rotate, fullgraph=True, backend=record_graph)(fake_cuda_tensor, cos)
    assert any("triton_rotate" in target for target in targets)


@pytest.mark.filterwarnings("error")
def test_old_gpu_uses_portable_code_without_warning(fake_cuda_tensor, no_triton, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert use_triton(fake_cuda_tensor) is False


def test_default_falls_back_without_triton(fake_cuda_tensor, no_triton):
    assert_falls_back_with_one_warning(fake_cuda_tensor, "ModuleNotFoundError")


def test_default_falls_back_without_driver(fake_cuda_tensor, driver):
    driver.get_current_target.side_effect = AssertionError("libcuda.so cannot found!")
    assert_falls_back_with_one_warning(fake_cuda_tensor, "libcuda")


def test_broken_compiler_is_detected_despite_cached_driver(fake_cuda_tensor, driver, monkeypatch):
    monkeypatch.setattr("triton.backends.nvidia.driver.make_launcher", None, raising=False)
    monkeypatch.setenv("CC", "false")
    assert_falls_back_with_one_warning(fake_cuda_tensor, "CalledProcessError")


def test_cpu_tensors_need_the_interpreter(monkeypatch):
    monkeypatch.setenv(KERNELS_VARIABLE, "triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert use_triton(torch.zeros(1)) is False


def test_invalid_backend_name_is_rejected(monkeypatch):
    monkeypatch.setenv(KERNELS_VARIABLE, "trition")
    with pytest.raises(ValueError, match="'triton' or 'portable'"):
        use_triton(torch.zeros(1))


def test_forcing_missing_triton_raises_error_naming_the_extra(fake_cuda_tensor, no_triton, monkeypatch):
    monkeypatch.setenv(KERNELS_VARIABLE, "triton")
    with pytest.raises(ModuleNotFoundError, match=r"\.\[triton\]"):
        use_triton(fake_cuda_tensor)


@pytest.mark.parametrize(
    ("queries", "keys", "masked", "expected_16_bit", "expected_fp32"),
    [
        (8192, 8192, False, False, False),
        (9, 9, True, True, False),
        (1, 100, False, True, False),
        (512, 8192, False, True, False),
        (1, 8192, False, True, True),
    ],
)
def test_plain_attention_uses_triton_for_masks_and_caches(queries, keys, masked, expected_16_bit, expected_fp32):
    prefers_triton_over_sdpa = pytest.importorskip(
        "hf_rope_ext.attention.backends.triton.attention"
    ).prefers_triton_over_sdpa
    q, k = torch.empty(1, 6, queries, 0), torch.empty(1, 1, keys, 0)
    order = ops.TokenOrder.of(torch.ones(1, keys), queries) if masked else None
    assert (prefers_triton_over_sdpa(q.bfloat16(), k.bfloat16(), order), prefers_triton_over_sdpa(q, k, order)) == (
        expected_16_bit,
        expected_fp32,
    )
