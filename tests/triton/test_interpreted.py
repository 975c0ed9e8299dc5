"""Numerical tests of the kernels under Triton's interpreter, with the tile sizes of an H100."""

from unittest import mock

import pytest
import torch

from tests.attention.cases import Case
from tests.measures import error
from tests.triton import checks

SMALL = {"batch": 1, "queries": 21, "past": 14}
BF16, FP16 = {"dtype": torch.bfloat16}, {"dtype": torch.float16}


@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": torch.float32, "dim": 256, "pair_count": 32, "use_norm": True},
        {"dtype": torch.float32, "dim": 40, "pair_count": 3, "use_norm": True, "shared": True, "tokens": 1},
        {"dtype": torch.float32, "dim": 96, "pair_count": 48, "use_norm": False},
        {"dtype": torch.float32, "dim": 16, "pair_count": 0, "use_norm": True},
        {"dtype": torch.bfloat16, "dim": 256, "pair_count": 32, "use_norm": True, "shared": True},
        {"dtype": torch.bfloat16, "dim": 256, "pair_count": 32, "use_norm": False},
        {"dtype": torch.float16, "dim": 64, "pair_count": 32, "use_norm": False},
    ],
    ids=str,
)
def test_norm_rotate_matches_reference(run_interpreted, settings):
    errors = run_interpreted(checks.compute_rotation_errors, **settings)
    assert all(value < checks.ROTATION_BOUNDS[settings["dtype"]] for value in errors), errors


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"length_scale": None, "layout": "left", "batch": 2},
        {"alibi": True, "layout": "holes", "heads": 6},
        {"gamma": 0.0, "eta": 0.0, "layout": "right", "batch": 2},
        {"layout": "packed", "queries": 45, "past": 0, "heads": 2},
        {"gamma": None},
        {"gamma": None, "layout": "packed", "dim": 8, "rotary": 4},
        {"gamma": 1.0, "queries": 70, "heads": 1, "kv_heads": 1},
        {"gamma": 6.0, "layout": "holes", "heads": 3, "kv_heads": 1},
        {"gamma": 50.0, "queries": 7},
        {"dim": 80, "rotary": 72, "kv_heads": 1, "heads": 2},
        {"dim": 256, "rotary": 64, "kv_heads": 1, "heads": 2},
        {"queries": 1, "past": 530, "kv_heads": 1, "gamma": 0.005},
        {**BF16, "dim": 256, "rotary": 64, "heads": 6, "kv_heads": 1, "queries": 45, "past": 50},
        {**BF16, "dim": 128, "rotary": 128, "heads": 1, "kv_heads": 1, "queries": 259, "past": 0},
        {**BF16, "dim": 64, "rotary": 64, "gamma": 1.0, "queries": 70, "layout": "left"},
        {**FP16, "dim": 256, "rotary": 64, "heads": 2, "kv_heads": 1, "layout": "packed"},
        {**FP16, "dim": 64, "rotary": 24, "gamma": 1.0, "queries": 70, "alibi": True},
    ],
    ids=str,
)
def test_attention_and_gradients_match_reference(run_interpreted, settings):
    errors = run_interpreted(checks.compute_attention_errors, **SMALL | settings)
    checks.assert_attention(errors, settings.get("dtype", torch.float32))


@pytest.mark.parametrize(
    "settings",
    [
        {**BF16, "queries": 1, "dim": 256, "rotary": 64, "layout": "left"},
        {**FP16, "queries": 3, "layout": "holes", "gamma": 50.0, "alibi": True, "batch": 1},
        {**BF16, "queries": 20, "past": 5, "unused_slots": 800, "gamma": None, "layout": "left"},
    ],
    ids=str,
)
def test_kv_splits_ignore_unused_static_cache_slots(run_interpreted, settings):
    checks.assert_attention(run_interpreted(checks.compute_static_cache_errors, **settings), settings["dtype"])


@pytest.mark.parametrize(("shift", "padding", "use_tma"), [(0, 8, True), (1, 8, False), (0, 1, False)])
@pytest.mark.parametrize("settings", [BF16, {**FP16, "dim": 40, "gamma": None, "layout": "left"}], ids=str)
def test_tma_is_used_only_for_aligned_keys(run_interpreted, settings, shift, padding, use_tma):
    tma_flags, errors = run_interpreted(checks.compute_alignment_errors, shift, padding, **SMALL | settings)
    assert tma_flags == [use_tma]
    checks.assert_attention(errors, settings["dtype"])


@pytest.mark.parametrize(("dtype", "gamma"), [(torch.float32, 1.0), (torch.bfloat16, 1e-3), (torch.float16, 0.1)])
def test_error_does_not_grow_with_position(run_interpreted, dtype, gamma):
    near, far = run_interpreted(
        checks.compute_near_and_far_errors, **SMALL, dtype=dtype, gamma=gamma, length_scale=None
    )
    assert near < checks.OUTPUT_BOUNDS[dtype]
    assert far < 1.5 * near


@pytest.mark.parametrize("dtype", checks.OUTPUT_BOUNDS)
def test_distance_of_a_million_matches_reference(run_interpreted, dtype):
    checks.assert_attention(run_interpreted(checks.compute_long_distance_errors, dtype), dtype)


@pytest.mark.parametrize("term", ["shear", "gamma"])
def test_shear_or_decay_alone_matches_portable_code(run_interpreted, term):
    checks.assert_attention(run_interpreted(checks.compute_single_term_errors, term))


def test_offsets_may_exceed_32_bits(run_interpreted):
    assert not any(run_interpreted(checks.compute_large_offset_errors))


@pytest.mark.parametrize("wrapper", ["compile", "checkpoint"])
def test_ops_support_compile_and_checkpointing(run_interpreted, wrapper):
    checks.assert_attention(run_interpreted(checks.compute_wrapped_errors, wrapper, batch=1, queries=7, layout="holes"))


def compute_errors_without_kernels(**settings):
    from hf_rope_ext.attention.backends.triton import attention
    from hf_rope_ext.rotary import triton_kernel

    with mock.patch.object(attention, "launch_kernel", None), mock.patch.object(triton_kernel, "launch_kernel", None):
        return [error(*pair) for pair in Case(**SMALL, **settings).compute_gradients()]


@pytest.mark.parametrize("settings", [{"dim": 320}, {"dtype": torch.float64}], ids=str)
def test_unsupported_inputs_use_portable_code(run_interpreted, settings):
    checks.assert_attention(run_interpreted(compute_errors_without_kernels, **settings))
