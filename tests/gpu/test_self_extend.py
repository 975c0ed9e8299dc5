"""`self_extend` on CUDA against the fp64 reference."""

import pytest

from hf_rope_ext.methods.self_extend.settings import SelfExtendSettings
from tests.gpu.test_ops import FP16, HEADS_27B
from tests.methods.self_extend.test_attention import GroupedCase
from tests.triton.checks import assert_attention

METHOD = SelfExtendSettings(
    native=128, neighbor_window=16, max_relative_distance=96, contrast_start=200, contrast=0.7, sinks=4
)


@pytest.mark.parametrize(
    "settings",
    [
        {"queries": 300, "layout": "packed"},
        {**HEADS_27B, "queries": 200, "past": 100, "batch": 1, "layout": "holes"},
        {**HEADS_27B, "queries": 1, "past": 900, "batch": 1},
        {**FP16, "queries": 300, "layout": "left"},
    ],
    ids=str,
)
def test_attention_and_gradients_match_reference(kernel_backend, device, settings):
    case = GroupedCase(method=METHOD, device=device, **settings)
    assert_attention(case.compute_errors(), case.dtype)
