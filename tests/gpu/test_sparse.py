"""Sparse prefill on CUDA, on the kernels and on the portable code."""

import pytest
import torch

from hf_rope_ext import ops
from hf_rope_ext.sparse_prefill.attention import sparse_attention
from hf_rope_ext.sparse_prefill.plan import SparsePlan
from tests.measures import error
from tests.sparse_prefill import test_attention as sparse
from tests.sparse_prefill.segments import create_segment_source
from tests.triton.checks import OUTPUT_BOUNDS

HEADS_27B = {"dtype": torch.bfloat16, "dim": 256, "heads": 12, "kv_heads": 2}
SHAPES = [{}, HEADS_27B, {"dtype": torch.float16, "dim": 64}]


@pytest.mark.parametrize("shape", [*SHAPES, HEADS_27B | {"bits": (8, 4)}], ids=str)
def test_block_sparse_attention_matches_masked_reference(kernel_backend, device, shape):
    assert sparse.measure_block_sparse_error(**shape, device=device) < OUTPUT_BOUNDS[shape.get("dtype", torch.float32)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_block_selection_matches_reference(kernel_backend, device, shape):
    assert sparse.count_selection_errors(**shape, device=device) == (0, 0)


def test_block_selection_over_several_splits_matches_reference(force_triton, device):
    assert sparse.count_selection_errors(blocks=600, threshold=0.02, **HEADS_27B, device=device) == (0, 0)


@pytest.mark.parametrize("shape", SHAPES[:2], ids=str)
def test_zero_threshold_matches_dense_reference(kernel_backend, device, shape):
    assert (
        sparse.measure_zero_threshold_error(**shape, device=device) < OUTPUT_BOUNDS[shape.get("dtype", torch.float32)]
    )


@pytest.mark.parametrize("bits", [None, (8, 8)], ids=str)
def test_needle_keys_are_selected_among_262144_keys(kernel_backend, device, bits):
    relative_error, selected_fraction = sparse.measure_needle_retrieval(
        keys=1 << 18, **HEADS_27B, bits=bits, device=device
    )
    assert relative_error < 0.01
    assert selected_fraction < 0.01


def test_prefill_chunk_replays_in_cuda_graph(force_triton, device):
    """Capture fails on any host sync."""
    q, k, v = sparse.create_random_qkv(512, 1 << 17, **HEADS_27B, device=device)
    chunks, turns = ops.Chunks(81_920, 40_960, 61_440, 0, 0, 0.35, 4), ops.to_turns(torch.rand(32))
    plan = SparsePlan(512, 1 << 17, q.device, create_segment_source(chunks, turns))
    assert sum(segment.sparse_range is not None for segment in plan.query_groups[0].segment_plans) == 2
    sparse_attention(q, k, v, plan, 0.0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = sparse_attention(q, k, v, plan, 0.0)
    v.neg_()
    graph.replay()
    dense = ops.dual_chunk_attention(q, k, v, ops.ChunkPlan.of(chunks, turns.to(device), 512, 1 << 17))
    assert error(out, dense) < OUTPUT_BOUNDS[torch.bfloat16]
