"""Liger-Kernel's real kernels, in Triton's interpreter. It is not in the `test` extra, and is skipped if absent."""

import importlib.util
import json
from pathlib import Path

import pytest
from transformers import DynamicCache

from hf_rope_ext.cache.access import CACHE_KEYWORD
from tests import tiny
from tests.cli.commands import run_python


def test_cache_is_used_when_legacy_keyword_is_none():
    """Liger's forward always passes `past_key_values`, which is None where `generate` passes `cache`."""
    decoder, ids = tiny.load("llama", tiny.JORDAN).model, tiny.tokens()
    cache = DynamicCache()
    decoder(ids, **{"past_key_values": None, CACHE_KEYWORD: cache})
    assert cache.get_seq_length() == ids.shape[1]


@pytest.mark.skipif(importlib.util.find_spec("liger_kernel") is None, reason="needs liger-kernel")
@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_5_text"])
def test_liger_patches_preserve_outputs_in_any_order(family):
    script, root = "tests.integrations.liger_process", Path(__file__).parents[2]
    result = run_python("-m", script, family, cwd=root, environment={"TRITON_INTERPRET": "1"})
    assert result.returncode == 0, result.stderr
    errors = json.loads(result.stdout.splitlines()[-1])
    print(f"{family}: largest relative error {max(max(case.values()) for case in errors.values()):.1e}")
    assert len(errors) == 3 * len(tiny.ALL_TYPES)
    assert all(error < 1e-4 for case in errors.values() for error in case.values()), errors
