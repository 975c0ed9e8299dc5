"""`self_extend` on the kernels, under Triton's interpreter."""

from unittest import mock

import pytest
import torch

from hf_rope_ext.attention import dispatch
from tests.methods.self_extend.test_attention import GroupedCase
from tests.triton.checks import assert_attention


def compute_errors(**settings):
    case = GroupedCase(batch=1, heads=2, kv_heads=1, dim=16, rotary=8, **settings)
    with mock.patch.multiple(dispatch, cpu_flash=None, tiled=None):  # forbid fallback to the portable code
        return case.compute_errors()


@pytest.mark.parametrize("settings", [{"queries": 36, "layout": "left"}, {"queries": 1, "past": 50}], ids=str)
def test_attention_and_gradients_match_reference(run_interpreted, settings):
    assert_attention(run_interpreted(compute_errors, **settings), torch.float32)
