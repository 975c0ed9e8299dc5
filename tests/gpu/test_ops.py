"""The ops on CUDA against the fp64 reference. Each head shape costs a compilation, so the cases are few."""

import pytest
import torch

from hf_rope_ext import ops
from hf_rope_ext.utils.triton_support import KERNELS_VARIABLE, use_triton
from tests.measures import error
from tests.triton import checks

BF16, FP16 = {"dtype": torch.bfloat16}, {"dtype": torch.float16}
HEADS_27B = {**BF16, "dim": 256, "rotary": 64, "heads": 12, "kv_heads": 2}


@pytest.mark.parametrize("dtype", checks.ROTATION_BOUNDS, ids=str)
@pytest.mark.parametrize(
    ("dim", "pair_count", "use_norm"), [(256, 32, True), (256, 32, False), (128, 64, False), (40, 3, True)]
)
def test_norm_rotate_matches_reference(kernel_backend, device, dtype, dim, pair_count, use_norm):
    errors = checks.compute_rotation_errors(dtype, dim, pair_count, use_norm, tokens=3001, device=device)
    assert all(value < checks.ROTATION_BOUNDS[dtype] for value in errors), errors


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"gamma": 1.0},
        {"gamma": 50.0, "queries": 41},
        {"layout": "holes", "alibi": True, "length_scale": None},
        {"gamma": None, "layout": "left"},
        {**HEADS_27B, "batch": 1, "gamma": 1e-3, "eta": 0.01},
        {**HEADS_27B, "batch": 1, "layout": "packed", "gamma": 1.0},
        {**HEADS_27B, "batch": 1, "gamma": None},
        {**HEADS_27B, "batch": 1, "gamma": None, "layout": "holes"},
        {**BF16, "dim": 128, "rotary": 128, "layout": "right", "batch": 1},
        {**FP16, "dim": 64, "rotary": 64, "alibi": True},
        {**FP16, "dim": 80, "rotary": 24, "layout": "left", "gamma": 1e-3},
    ],
    ids=str,
)
def test_attention_and_gradients_match_reference(kernel_backend, device, settings):
    errors = checks.compute_attention_errors(**{"queries": 301, "past": 222} | settings, device=device)
    checks.assert_attention(errors, settings.get("dtype", torch.float32))


@pytest.mark.parametrize("gamma", [None, 1e-5, 1.0])
def test_decode_with_a_million_keys_matches_reference(kernel_backend, device, gamma):
    shape = {"batch": 1, "heads": 2, "kv_heads": 1, "queries": 1, "past": (1 << 20) - 1, "dim": 16, "rotary": 8}
    checks.assert_attention(checks.compute_output_errors(**shape, gamma=gamma, eta=0.01, device=device))


@pytest.mark.parametrize("queries", [1, 3])
def test_kv_splits_ignore_unused_static_cache_slots(force_triton, device, queries):
    errors = checks.compute_static_cache_errors(queries, past=5000, layout="holes", device=device, **HEADS_27B)
    checks.assert_attention(errors, torch.bfloat16)


@pytest.mark.parametrize(("shift", "padding"), [(0, 8), (1, 8), (0, 1)])
def test_keys_at_any_alignment_match_reference(force_triton, device, shift, padding):
    _, errors = checks.compute_alignment_errors(shift, padding, queries=301, past=222, device=device, **HEADS_27B)
    checks.assert_attention(errors, torch.bfloat16)


def test_plain_bf16_decode_matches_reference(kernel_backend, device):
    errors = checks.compute_output_errors(queries=1, past=5000, gamma=None, device=device, **HEADS_27B)
    checks.assert_attention(errors, torch.bfloat16)


def test_triton_is_the_default(device, monkeypatch):
    monkeypatch.delenv(KERNELS_VARIABLE, raising=False)
    assert use_triton(torch.zeros(1, device=device))


@pytest.mark.parametrize("dtype", checks.OUTPUT_BOUNDS, ids=str)
def test_error_does_not_grow_with_position(kernel_backend, device, dtype):
    near, far = checks.compute_near_and_far_errors(queries=300, dtype=dtype, eta=0.01, length_scale=None, device=device)
    assert near < checks.OUTPUT_BOUNDS[dtype]
    assert far < 1.5 * near


def test_fp16_distance_of_a_million_matches_reference(kernel_backend, device):
    checks.assert_attention(checks.compute_long_distance_errors(torch.float16, device), torch.float16)


def test_offsets_may_exceed_32_bits(force_triton, device):
    assert not any(checks.compute_large_offset_errors(device))


@pytest.mark.parametrize("wrapper", ["compile", "checkpoint"])
def test_ops_support_compile_and_checkpointing(kernel_backend, device, wrapper):
    checks.assert_attention(checks.compute_wrapped_errors(wrapper, "inductor", layout="holes", device=device))


def test_decode_step_replays_in_cuda_graph(force_triton, device):
    """Capture fails on any host sync. The replay must use a cache that has grown and a γ that has changed."""
    q = torch.randn(1, 12, 1, 256, device=device).bfloat16()
    k, v = torch.randn(2, 1, 2, 8192, 256, device=device).bfloat16()
    rotation, weight = ops.Rotation.of(torch.randn(1, 1, 32, device=device)), torch.ones(256, device=device)
    envelope = ops.Envelope(*1e-3 * torch.rand(2, 2, 16, device=device), 1024.0)
    past = torch.tensor(100, device=device)

    def run_decode_step():
        order = ops.TokenOrder.of(torch.arange(8192, device=device)[None] <= past, 1, past=past)
        return ops.lag_attention(ops.norm_rotate(q, rotation, weight), k, v, envelope, order=order)

    before = run_decode_step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = run_decode_step()
    past.fill_(7000)
    envelope.gamma.mul_(100)
    graph.replay()
    assert torch.equal(out, run_decode_step())
    assert error(out, before) > 0.1


def test_memory_is_linear(kernel_backend, device):
    def measure_peak_memory(tokens):
        q, k, v = (torch.randn(1, 2, tokens, 64, device=device).bfloat16().requires_grad_() for _ in range(3))
        envelope = ops.Envelope(*1e-3 * torch.rand(2, 2, 16, device=device), 1024.0)
        torch.cuda.reset_peak_memory_stats()
        baseline_bytes = torch.cuda.memory_allocated()
        ops.lag_attention(q, k, v, envelope).backward(torch.ones_like(q))
        return torch.cuda.max_memory_allocated() - baseline_bytes

    assert measure_peak_memory(65_536) <= 2.2 * measure_peak_memory(32_768)
