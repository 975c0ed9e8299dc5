"""Quantized keys and values on CUDA, with the kernels and with the portable code."""

import pytest
import torch

from hf_rope_ext import CompactCache, ops
from hf_rope_ext.cache.access import CACHE_KEYWORD
from tests import tiny
from tests.measures import error
from tests.quantization.test_kv import ALL_BITS, patch_kv_split_size, quantize_keys_and_values
from tests.triton.checks import OUTPUT_BOUNDS
from tests.triton.test_model import compute_compact_cache_errors
from tests.triton.test_quantized import CASES, QUANTIZATION_CASES, compute_kernel_error, compute_quantization_agreement

HEADS_27B = {"dtype": torch.bfloat16, "dim": 256, "rotary": 64, "heads": 12, "kv_heads": 2, "gamma": 1e-3}


@pytest.mark.parametrize("settings", QUANTIZATION_CASES, ids=str)
def test_quantization_matches_reference(kernel_backend, device, settings):
    """On CUDA, torch divides by a constant via its reciprocal, so a few scales may round differently."""
    assert compute_quantization_agreement(*settings, device) >= (1 if kernel_backend == "triton" else 0.99)


@pytest.mark.parametrize(("bits", "settings"), CASES, ids=str)
def test_attention_matches_reference_on_dequantized_kv(kernel_backend, device, bits, settings):
    with patch_kv_split_size(64):
        assert (
            compute_kernel_error(bits, **settings, device=device) < OUTPUT_BOUNDS[settings.get("dtype", torch.float32)]
        )


@pytest.mark.parametrize("bits", ALL_BITS[:3], ids=str)
@pytest.mark.parametrize(("queries", "past"), [(1, 5000), (301, 222)])
def test_27b_head_shapes_match_reference(force_triton, device, bits, queries, past):
    assert (
        compute_kernel_error(bits, **HEADS_27B, queries=queries, past=past, device=device)
        < OUTPUT_BOUNDS[torch.bfloat16]
    )


@pytest.mark.parametrize("shape", [{"gamma": None}, {"layout": "left"}], ids=str)
def test_long_prefill_on_dequantized_kv_splits_matches_reference(force_triton, device, shape):
    with patch_kv_split_size(512):
        relative_error = compute_kernel_error((8, 4), **HEADS_27B | shape, queries=1400, past=700, device=device)
    assert relative_error < OUTPUT_BOUNDS[torch.bfloat16]


def test_model_with_compact_cache_matches_upstream(kernel_backend, device):
    assert max(compute_compact_cache_errors(device)) < 2e-5


def test_generate_is_close_to_unquantized_logits(kernel_backend, device):
    model, ids = tiny.load(tiny.HYBRID, tiny.CHUNKED).to(device), tiny.tokens().to(device)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    out = model.generate(ids, **options, **{CACHE_KEYWORD: CompactCache(model.config)})
    assert error(torch.stack(out.logits, 1), tiny.logits(model, out.sequences[:, :-1])[:, -3:]) < 0.05


def test_decode_does_not_allocate_a_16_bit_cache_copy(kernel_backend, device):
    k = torch.randn(1, 4, 1024, 256, device=device).bfloat16()
    quantized = [x.repeat(1, 1, 1024, 1) for x in quantize_keys_and_values(k, k, (8, 8))]
    torch.cuda.reset_peak_memory_stats()
    baseline_bytes = torch.cuda.memory_allocated()
    ops.lag_attention(k[:, :, :1], *quantized)
    assert torch.cuda.max_memory_allocated() - baseline_bytes < 1024 * k.nbytes / 2
