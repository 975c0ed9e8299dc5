"""Sparse attention, against dense attention and against the formula in fp64."""

import contextlib
import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_rope_ext import ops
from hf_rope_ext.attention import dispatch
from hf_rope_ext.attention.backends.block_sparse import BLOCK, TILE, BlockList
from hf_rope_ext.attention.inputs import LOG2_E, AttentionInputs
from hf_rope_ext.sparse_prefill import plan
from hf_rope_ext.sparse_prefill.attention import observe_selections, sparse_attention
from hf_rope_ext.sparse_prefill.plan import SparsePlan
from hf_rope_ext.sparse_prefill.selection import select_blocks
from tests.measures import error
from tests.methods.dual_chunk.test_attention import ChunkCase
from tests.quantization.test_kv import apply_reference_quantizer, quantize_keys_and_values
from tests.sparse_prefill.segments import create_segment_source
from tests.triton.checks import OUTPUT_BOUNDS

CHUNKS = ops.Chunks(native=400, size=200, reach=300, temperature=0.1, thinning=0.3, contrast=0.5, sinks=4)


def patch_small_limits(group_size=128, local_window=32):
    """Lower the limits, so that a few hundred keys trigger block selection."""
    sizes = plan._Limits(group_size, min_queries=4, min_keys=BLOCK)
    return mock.patch.multiple(plan, LOCAL_WINDOW=local_window, _get_limits=lambda device, width: sizes)


@contextlib.contextmanager
def record_selections():
    selections = []
    with observe_selections(selections.extend):
        yield selections


def get_block_density(selections):
    return sum(int(selection.blocks.counts.sum()) for selection in selections) / sum(
        selection.blocks.ranking.numel() for selection in selections
    )


def measure_zero_threshold_error(chunks=CHUNKS, **shape):
    """With a threshold of 0, against dual_chunk's formula."""
    case = ChunkCase(**{"batch": 1, "queries": 70, "past": 600, "dim": 16, "rotary": 8} | shape, chunks=chunks)
    q, k, v, *parameters = (x.to(case.device) for x in case.inputs)
    with patch_small_limits(), record_selections() as selections:
        sparse_plan = SparsePlan(
            case.queries, case.keys, q.device, create_segment_source(chunks, case.cycles_per_token.cpu())
        )
        out = sparse_attention(
            *case.build_arguments(q, k, v)[:3], sparse_plan, 0.0, sink_logits=case.get_sink_logits(parameters)
        )
    assert get_block_density(selections) == 1
    return error(out.cpu(), case.compute_expected(*(x.double() for x in case.inputs)))


@st.composite
def long_chunks(draw):
    size = draw(st.integers(170, 400))
    reach = size + draw(st.integers(1, 300))
    strengths = (draw(st.sampled_from([value, 0.0])) for value in (0.3, 0.7, 0.5))
    return ops.Chunks(reach + draw(st.integers(0, 200)), size, reach, *strengths, draw(st.sampled_from([4, 0, 100])))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(long_chunks(), st.integers(20, 300), st.integers(300, 1200), st.booleans())
def test_zero_threshold_matches_dense_reference(chunks, queries, past, sinks):
    assert measure_zero_threshold_error(chunks, queries=queries, past=past, sinks=sinks) < 2e-5


def create_random_qkv(queries, keys, heads, kv_heads, dim, dtype, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    sizes = (queries, heads), (keys, kv_heads), (keys, kv_heads)
    return [torch.randn(1, *size, dim, generator=generator).to(device, dtype).transpose(1, 2) for size in sizes]


def measure_block_sparse_error(
    queries=150, blocks=7, heads=6, kv_heads=2, dim=16, dtype=torch.float32, bits=None, device="cpu"
):
    """The error of the output and LSE for random selections. One block is never selected, and holds NaN."""
    q, k, v = create_random_qkv(queries, (blocks + 1) * BLOCK, heads, kv_heads, dim, dtype)
    generator, tiles = torch.Generator().manual_seed(1), math.ceil(queries / TILE)
    ranking = torch.rand(kv_heads, tiles, blocks, generator=generator).argsort(2)
    ranking = torch.cat([ranking, torch.full((kv_heads, tiles, 1), blocks)], 2)
    counts = torch.randint(1, blocks + 1, (kv_heads, tiles), generator=generator)
    is_selected = ranking.argsort(2) < counts[..., None]
    mask = is_selected.repeat_interleave(heads // kv_heads, 0).repeat_interleave(TILE, 1).repeat_interleave(BLOCK, 2)

    dequantized = (
        (apply_reference_quantizer(k, bits[0], True), apply_reference_quantizer(v, bits[1], False)) if bits else (k, v)
    )
    keys, values = (x.double().repeat_interleave(heads // kv_heads, 1) for x in dequantized)
    logits = (q.double() @ keys.mT * 0.3).masked_fill(~mask[:, :queries], -math.inf)
    k[:, :, -BLOCK:] = v[:, :, -BLOCK:] = math.nan
    q, k, v = (x.to(device) for x in (q, k, v))
    inputs = AttentionInputs.from_qkv(q, *(quantize_keys_and_values(k, v, bits) if bits else (k, v)), None, 0.3)
    out, softmax_lse = dispatch.forward_block_sparse(inputs, BlockList(ranking.to(device), counts.to(device)))
    return max(
        error(out.cpu(), logits.softmax(3) @ values), error(softmax_lse.cpu(), logits.logsumexp(3, True) * LOG2_E)
    )


@pytest.mark.parametrize(
    "shape", [{}, {"dtype": torch.bfloat16}, {"bits": (8, 4)}, {"queries": 1, "heads": 2}], ids=str
)
def test_block_sparse_attention_matches_masked_reference(shape):
    assert measure_block_sparse_error(**shape) < OUTPUT_BOUNDS[shape.get("dtype", torch.float32)]


def count_selection_errors(
    queries=100, blocks=40, heads=6, kv_heads=2, dim=16, dtype=torch.float32, threshold=0.2, device="cpu"
):
    """Count (missed blocks, tiles with excess blocks). At full rank the scores follow exactly from the logits."""
    q, k, _ = create_random_qkv(queries, blocks * BLOCK, heads, kv_heads, dim, dtype)
    k = k * torch.linspace(0.3, 1.2, blocks).repeat_interleave(BLOCK)[:, None].to(dtype) + 0.5
    known_lse = torch.linspace(0, 12, queries).expand(1, heads, -1)[..., None]
    logits = q.double() @ k.double().repeat_interleave(heads // kv_heads, 1).mT * 2 * dim**-0.5
    row_scores = (logits.unflatten(3, (-1, BLOCK)).amax(4) - known_lse / LOG2_E).exp()
    normalized = (row_scores / row_scores.sum(3, keepdim=True).clamp_min(1))[0].unflatten(0, (kv_heads, -1)).amax(1)
    scores = torch.stack([tile.amax(1) for tile in normalized.split(TILE, 1)], 1)
    assert 0.1 < (scores > threshold).double().mean() < 0.7

    inputs = AttentionInputs.from_qkv(q.to(device), k.to(device), k.to(device), None, 2 * dim**-0.5)
    ranking, counts = (x.cpu() for x in select_blocks(inputs, known_lse.to(device), threshold, rank=dim))
    tolerance = 1.001 if dtype == torch.float32 else 1.15
    missed = (scores > threshold * tolerance) & (ranking.argsort(2) >= counts[..., None])
    return int(missed.sum()), int((counts > 1.25 * (scores > threshold / tolerance).sum(2).clamp_min(1)).sum())


@pytest.mark.parametrize("dtype", OUTPUT_BOUNDS, ids=str)
def test_selection_matches_exact_block_scores(dtype):
    assert count_selection_errors(dtype=dtype) == (0, 0)


def test_far_blocks_are_selected_by_weight_under_contrast():
    """The query group starts a chunk of 3 blocks, and the previous chunk is inside the local window."""
    chunks, threshold = ops.Chunks(384, 192, 288, 0.1, 0.3, 0.5, 4), 0.5
    case = ChunkCase(
        batch=1, heads=1, kv_heads=1, queries=64, past=20 * 192, dim=16, rotary=16, chunks=chunks, scale=0.4
    )
    q, k, _ = (x.double() for x in case.inputs)
    logits = ops.reference_chunk_logits(q, k, case.inv_freq, chunks, amplitude=case.amplitude, scale=case.scale)[0, 0]
    far = slice(BLOCK, 19 * 192)
    known_lse = torch.cat([logits[:, : far.start], logits[:, far.stop :]], 1).logsumexp(1, keepdim=True)
    row_scores = (logits[:, far].unflatten(1, (-1, BLOCK)).amax(2) - known_lse).exp()
    scores = (row_scores / row_scores.sum(1, keepdim=True).clamp_min(1)).amax(0)

    with patch_small_limits(local_window=192), record_selections() as selections:
        sparse_plan = SparsePlan(
            case.queries, case.keys, q.device, create_segment_source(chunks, case.cycles_per_token)
        )
        sparse_attention(*case.build_arguments(*case.inputs)[:3], sparse_plan, threshold, rank=16, scale=case.scale)
    ((_, (ranking, counts), _),) = selections
    expected_count = int((scores >= threshold).sum())
    assert 4 < expected_count <= int(counts) <= 1.25 * expected_count < len(scores)
    assert ranking[0, 0, :expected_count].tolist() == scores.topk(expected_count).indices.tolist()


def test_nan_key_propagates():
    q, k, v = create_random_qkv(64, 2000, 2, 1, 16, torch.float32)
    k[0, 0, 700] = math.nan
    with patch_small_limits():
        assert sparse_attention(q, k, v, SparsePlan(64, 2000, q.device), 0.5).isnan().all()


def measure_needle_retrieval(
    queries=128, keys=16_384, heads=4, kv_heads=2, dim=32, dtype=torch.float32, bits=None, device="cpu"
):
    """Return the error and block density when single keys match single queries in a randomly rotated subspace.

    The other dims hold most of the keys' variance and none of the queries', and the keys' mean is far from 0.
    """
    q, k, v = create_random_qkv(queries, keys, heads, kv_heads, dim, torch.float32)
    subspace_dim, generator = dim // 4, torch.Generator().manual_seed(2)
    q[..., subspace_dim:], k[..., subspace_dim:] = 0, 3 * k[..., subspace_dim:]
    q[..., :subspace_dim] = torch.nn.functional.normalize(q[..., :subspace_dim], dim=3)
    k[..., :subspace_dim] *= 0.3
    query_indices = torch.arange(5, queries, 16)
    key_indices = torch.randperm(keys // 2, generator=generator)[: len(query_indices)] + BLOCK
    k[:, :, key_indices] = 24 * q[:, :: heads // kv_heads, query_indices]
    rotation = torch.linalg.qr(torch.randn(dim, dim, generator=generator)).Q
    q, k, v = (x.to(device, dtype) for x in (q @ rotation, k @ rotation + 2, v))
    k, v = quantize_keys_and_values(k, v, bits) if bits else (k, v)
    with patch_small_limits(), record_selections() as selections:
        out = sparse_attention(q, k, v, SparsePlan(queries, keys, q.device), 0.01, scale=1.0)
    needle_outputs = 0, slice(None, None, heads // kv_heads), query_indices
    return error(out[needle_outputs], ops.lag_attention(q, k, v, scale=1.0)[needle_outputs]), get_block_density(
        selections
    )


@pytest.mark.parametrize("shape", [{}, {"dtype": torch.bfloat16}, {"bits": (8, 8)}], ids=str)
def test_needle_keys_are_selected_at_the_default_rank(shape):
    output_error, density = measure_needle_retrieval(**shape)
    assert output_error < 0.01
    assert density < 0.1


@pytest.mark.parametrize("dtype", OUTPUT_BOUNDS, ids=str)
@pytest.mark.parametrize("key", [0.0, 3.0])
def test_repeated_token_returns_its_value(dtype, key):
    q, k = torch.full((1, 2, 64, 16), key, dtype=dtype), torch.full((1, 1, 640, 16), key, dtype=dtype)
    with patch_small_limits():
        assert error(sparse_attention(q, k, k + 1, SparsePlan(64, 640, q.device), 0.01), q + 1) < OUTPUT_BOUNDS[dtype]


def test_all_keys_outside_the_local_window_are_scored():
    chunks = ops.Chunks(262_144, 131_072, 196_608, 0, 0, 0.35, 4)
    (group,) = SparsePlan(
        8192, 1 << 20, torch.device("meta"), create_segment_source(chunks, ops.to_turns(torch.rand(32)))
    ).query_groups
    scored = [
        segment_plan.sparse_range.stop - segment_plan.sparse_range.start
        for segment_plan in group.segment_plans
        if segment_plan.sparse_range
    ]
    assert len(scored) == 3
    assert sum(scored) == (1 << 20) - 8192 - plan.LOCAL_WINDOW - BLOCK
