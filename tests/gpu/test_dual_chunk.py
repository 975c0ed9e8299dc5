"""Dual Chunk Attention on CUDA against the fp64 reference."""

import pytest
import torch

from hf_rope_ext import ops
from tests.gpu.test_ops import FP16, HEADS_27B
from tests.measures import error
from tests.methods.dual_chunk.test_attention import ChunkCase, decode_step
from tests.triton.checks import assert_attention

COMMON_SETTINGS = {"chunks": ops.Chunks(128, 64, 96, 0.05, 0.5), "amplitude": 1.0}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"layout": "packed"},
        {**COMMON_SETTINGS, **HEADS_27B, "batch": 1, "layout": "holes"},
        {**COMMON_SETTINGS, **FP16, "layout": "left"},
    ],
    ids=str,
)
def test_attention_and_gradients_match_reference(kernel_backend, device, settings):
    case = ChunkCase(queries=301, past=222, device=device, **settings)
    assert_attention(case.compute_errors(), case.dtype)


@pytest.mark.parametrize("settings", [{}, HEADS_27B, FP16], ids=str)
def test_static_cache_decode_matches_reference(kernel_backend, device, settings):
    case = ChunkCase(
        queries=1, past=5000, unused_slots=3000, layout="left", device=device, **COMMON_SETTINGS, **settings
    )
    assert_attention([error(*case.compute_outputs())], case.dtype)


def test_training_compiles(kernel_backend, device):
    case = ChunkCase(layout="holes")
    q, k, v, plan = case.build_arguments(*case.inputs)
    inputs, plan = [x.to(device).requires_grad_() for x in (q, k, v)], plan.to(device)
    outputs = (
        f(*inputs, plan) for f in (torch.compile(ops.dual_chunk_attention, fullgraph=True), ops.dual_chunk_attention)
    )
    results = ([out, *torch.autograd.grad(out, inputs, case.grad_output.to(device))] for out in outputs)
    assert_attention([error(*pair) for pair in zip(*results, strict=True)])


def test_decode_step_replays_in_cuda_graph(kernel_backend, device):
    """Capture fails on any host sync. The replay must use a cache that has grown past the native length."""
    q = torch.randn(1, 12, 1, 256, device=device).bfloat16()
    k, v = torch.randn(2, 1, 2, 8192, 256, device=device).bfloat16()
    past = torch.tensor(10, device=device)
    inputs = q, k, v, ops.to_turns(torch.rand(32)).to(device), past
    before = decode_step(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = decode_step(*inputs)
    past.fill_(7000)
    graph.replay()
    assert torch.equal(out, decode_step(*inputs))
    assert error(out, before) > 0.1


def test_memory_is_linear(kernel_backend, device):
    def measure_peak_memory(tokens):
        q, k, v = (torch.randn(1, 2, tokens, 64, device=device).bfloat16().requires_grad_() for _ in range(3))
        torch.cuda.reset_peak_memory_stats()
        baseline_bytes = torch.cuda.memory_allocated()
        turns = ops.to_turns(torch.rand(32)).to(device)
        plan = ops.ChunkPlan.of(ops.Chunks(8192, 4096, 6144, 0.05, 0.5), turns, tokens, tokens)
        ops.dual_chunk_attention(q, k, v, plan).backward(torch.ones_like(q))
        return torch.cuda.max_memory_allocated() - baseline_bytes

    assert measure_peak_memory(65_536) <= 2.2 * measure_peak_memory(32_768)
