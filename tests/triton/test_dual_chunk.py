"""Dual Chunk Attention on the kernels, under Triton's interpreter."""

from unittest import mock

import pytest
import torch

from hf_rope_ext import ops
from hf_rope_ext.attention import dispatch
from tests.measures import error
from tests.methods.dual_chunk.test_attention import ChunkCase
from tests.triton.checks import assert_attention

SMALL = {"batch": 1, "heads": 2, "kv_heads": 1, "dim": 16, "rotary": 8, "amplitude": 1.0}
DEFAULT_CHUNKS = ops.Chunks(native=16, size=8, reach=12, temperature=0, thinning=0, contrast=0.35, sinks=4)


def compute_errors(compiled=False, **settings):
    case = ChunkCase(**SMALL | settings)
    attend = torch.compile(case.compute_actual, fullgraph=True, backend="aot_eager") if compiled else None
    with mock.patch.multiple(dispatch, cpu_flash=None, tiled=None):  # forbid fallback to the portable code
        return [error(*case.compute_outputs())] if case.unused_slots else case.compute_errors(attend)


@pytest.mark.parametrize(
    "settings",
    [
        {"queries": 21, "past": 9},
        {"queries": 45, "layout": "packed", "chunks": ops.Chunks(7, 3, 5, 0.3, 0.7)},
        {"queries": 40, "layout": "left", "batch": 2, "chunks": DEFAULT_CHUNKS, "dtype": torch.bfloat16},
        {"queries": 5, "past": 40, "layout": "holes", "chunks": DEFAULT_CHUNKS, "compiled": True},
        {
            "queries": 1,
            "past": 90,
            "unused_slots": 450,
            "unused_value": torch.nan,
            "chunks": DEFAULT_CHUNKS,
            "dtype": torch.float16,
        },
        {"queries": 3, "past": 7, "unused_slots": 30, "unused_value": torch.nan, "chunks": DEFAULT_CHUNKS},
    ],
    ids=["with a cache", "packed", "padded", "compiled", "split keys", "mostly empty segments"],
)
def test_dual_chunk_attention_matches_reference(run_interpreted, settings):
    assert_attention(run_interpreted(compute_errors, **settings), settings.get("dtype", torch.float32))
