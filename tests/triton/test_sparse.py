"""Sparse prefill's kernels: results under the interpreter, and the compiled code."""

from unittest import mock

import pytest
import torch

from hf_rope_ext.sparse_prefill import selection
from tests.sparse_prefill import test_attention as sparse
from tests.triton import checks, compiler
from tests.triton.test_compiled import COMPILE_ALL, assert_within_gpu_limits

BF16, FP16 = {"dtype": torch.bfloat16}, {"dtype": torch.float16}


def run_on_kernels(check, **shape):
    with checks.forbid_fallback(shape.get("device", "cpu")):
        return check(**shape)


@pytest.mark.parametrize(
    "shape",
    [
        {"queries": 20, "heads": 2, "kv_heads": 1},
        {**BF16, "dim": 80},
        {**FP16, "queries": 70, "heads": 2, "bits": (8, 4)},
    ],
    ids=str,
)
def test_block_sparse_attention_matches_masked_reference(run_interpreted, shape):
    relative_error = run_interpreted(run_on_kernels, sparse.measure_block_sparse_error, blocks=3, **shape)
    assert relative_error < checks.OUTPUT_BOUNDS[shape.get("dtype", torch.float32)]


@pytest.mark.parametrize("shape", [{"heads": 1, "kv_heads": 1, "dim": 12}, BF16], ids=str)
def test_block_selection_matches_reference(run_interpreted, shape):
    assert run_interpreted(run_on_kernels, sparse.count_selection_errors, **shape) == (0, 0)


def select_blocks_in_small_splits():
    """As at real lengths, a row's scores are summed over several splits, and query tiles use separate launches."""
    with (
        mock.patch("hf_rope_ext.sparse_prefill.triton_kernel._BLOCKS_PER_SPLIT", 7),
        mock.patch.object(selection, "_CPU_ELEMENTS", 1),
    ):
        return run_on_kernels(sparse.count_selection_errors, heads=2, kv_heads=2, **FP16)


def test_block_selection_is_independent_of_launch_count(run_interpreted):
    assert run_interpreted(select_blocks_in_small_splits) == (0, 0)


def test_zero_threshold_matches_dense_reference(run_interpreted):
    relative_error = run_interpreted(run_on_kernels, sparse.measure_zero_threshold_error, heads=2, kv_heads=1, **FP16)
    assert relative_error < checks.OUTPUT_BOUNDS[torch.float16]


def assert_compiles(run_compiled, capability, *settings):
    launches = run_compiled(compiler.compile_sparse_prefill, capability, *settings)
    assert_within_gpu_limits(launches, capability)
    return {launch.name: launch.ptx for launch in launches}


@pytest.mark.parametrize("capability", [86, 90])
def test_kernels_fit_gpu_limits_without_host_sync(run_compiled, capability):
    ptx = assert_compiles(run_compiled, capability, torch.bfloat16)
    assert ptx.keys() == {"row_scores_kernel", "tile_scores_kernel", "block_sparse_forward_kernel"}
    assert "mma" in ptx["row_scores_kernel"]
    assert "mma" in ptx["block_sparse_forward_kernel"]


if COMPILE_ALL:

    @pytest.mark.parametrize("capability", compiler.GPU_LIMITS)
    @pytest.mark.parametrize("dtype", checks.OUTPUT_BOUNDS, ids=str)
    @pytest.mark.parametrize(("dim", "rank"), [(64, 16), (128, 32), (256, 128), (256, 256)])
    def test_every_tile_config_fits_gpu_limits(run_compiled, capability, dtype, dim, rank):
        assert_compiles(run_compiled, capability, dtype, dim, rank)
