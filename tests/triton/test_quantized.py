"""The kernels on quantized keys and values: results under the interpreter, and the compiled code."""

from unittest import mock

import pytest
import torch

from hf_rope_ext import ops
from hf_rope_ext.attention import dispatch
from hf_rope_ext.utils.triton_support import use_triton
from tests.attention.cases import Case
from tests.methods.dual_chunk.test_attention import ChunkCase
from tests.quantization.test_kv import (
    apply_reference_quantizer,
    compute_quantized_attention_error,
    patch_kv_split_size,
    quantize_and_dequantize,
    quantize_keys_and_values,
)
from tests.triton import checks, compiler
from tests.triton.test_compiled import COMPILE_ALL, HEAD_SHAPES, assert_within_gpu_limits
from tests.triton.test_dual_chunk import DEFAULT_CHUNKS

SMALL = {"batch": 1, "heads": 2, "kv_heads": 1, "queries": 21, "past": 14}
BF16, FP16 = {"dtype": torch.bfloat16}, {"dtype": torch.float16}
CASES = [
    ((8, 8), {"layout": "left", "batch": 2, "heads": 4, "kv_heads": 2}),
    ((4, 4), {"dim": 256, "rotary": 64, "gamma": None, "sinks": True}),
    ((4, 8), {"dim": 80, "rotary": 72, "alibi": True, "layout": "holes"}),
    ((8, 4), {"dim": 6, "rotary": 4}),
    ((8, 4), {**BF16, "dim": 256, "rotary": 64, "queries": 1, "past": 530, "gamma": 0.005}),
    ((8, 8), {**BF16, "dim": 128, "rotary": 128, "queries": 70, "gamma": 1.0}),
    ((4, 4), {**FP16, "dim": 96, "rotary": 24, "layout": "packed"}),
    ((8, 4), {**BF16, "queries": 5, "past": 40, "chunks": DEFAULT_CHUNKS}),
]


def compute_kernel_error(bits, **settings):
    case = (ChunkCase if "chunks" in settings else Case)(**SMALL | settings)
    with checks.forbid_fallback(case.device):
        return compute_quantized_attention_error(case, bits)


@pytest.mark.parametrize(("bits", "settings"), CASES, ids=str)
def test_attention_matches_reference_on_dequantized_kv(run_interpreted, bits, settings):
    assert (
        run_interpreted(compute_kernel_error, bits, **settings)
        < checks.OUTPUT_BOUNDS[settings.get("dtype", torch.float32)]
    )


def compute_predequantized_error(**settings):
    with patch_kv_split_size(16), mock.patch.object(dispatch, "_MIN_ROWS_TO_DEQUANTIZE_FIRST", 1):
        return compute_kernel_error((8, 4), **settings)


@pytest.mark.parametrize("settings", [{"layout": "holes"}, {"chunks": DEFAULT_CHUNKS}], ids=str)
def test_long_prefill_on_dequantized_kv_splits_matches_reference(run_interpreted, settings):
    assert run_interpreted(compute_predequantized_error, **settings) < checks.OUTPUT_BOUNDS[torch.float32]


def compute_quantization_agreement(dim, bits, dtype, device="cpu"):
    """The fraction of round-tripped values that equal the reference, for a strided tensor with edge-case vectors."""
    x = torch.randn(2, 19, 3, dim, generator=torch.Generator().manual_seed(0)).to(dtype).transpose(1, 2)
    x[0, 0, 0], x[0, 0, 1], x[0, 0, 2] = 0, 1.001, 100 + x[0, 0, 2]
    x[1, 0, 0, 0], x[1, 0, 1, 0], x[1, 0, 2, :2] = torch.nan, torch.inf, torch.tensor([-65504, 65504])
    dequantized = quantize_and_dequantize(x.to(device), bits, True).cpu()
    assert dequantized[1, 0, :3].isfinite().all(1).tolist() == [False, False, True]
    dequantized[1, 0, :3] = x[1, 0, :3] = 0
    return float((dequantized == apply_reference_quantizer(x, bits, True)).double().mean())


QUANTIZATION_CASES = [(256, 8, torch.bfloat16), (80, 4, torch.float16), (96, 8, torch.float16), (6, 4, torch.float32)]


@pytest.mark.parametrize("settings", QUANTIZATION_CASES, ids=str)
def test_quantize_kernel_matches_reference(run_interpreted, settings):
    assert run_interpreted(compute_quantization_agreement, *settings) == 1


def ignores_unused_slots():
    """Every byte of an unused slot is 255, which decodes to a NaN scale."""
    q, k, v = Case(**SMALL | {"kv_heads": 2}, gamma=None).inputs
    quantized = quantize_keys_and_values(k, v, (8, 4))
    views = (torch.nn.functional.pad(x, (0, 0, 0, 9), value=255)[:, :, :-9] for x in quantized)
    return use_triton(q) and torch.equal(ops.lag_attention(q, *views), ops.lag_attention(q, *quantized))


def test_unused_slots_are_never_read(run_interpreted):
    assert run_interpreted(ignores_unused_slots)


def assert_compiles(run_compiled, capability, dtype, dim, rotary, queries, bits):
    launches = run_compiled(compiler.compile_attention, capability, dtype, dim, rotary, queries, True, False, bits=bits)
    assert_within_gpu_limits(launches, capability)
    assert launches[0].name == "quantize_kernel"
    return next(launch.ptx for launch in launches if launch.name == "attention_forward_kernel")


@pytest.mark.parametrize(
    ("capability", "dim", "queries", "bits"), [(90, 256, 1, (8, 8)), (90, 256, 8192, (8, 4)), (86, 128, 1, (4, 4))]
)
def test_kernel_fits_gpu_limits_and_multiplies_in_bf16(run_compiled, capability, dim, queries, bits):
    ptx = assert_compiles(run_compiled, capability, torch.bfloat16, dim, 64, queries, bits)
    mma_instructions = [line for line in ptx.splitlines() if "mma.sync" in line or "mma_async" in line]
    assert mma_instructions
    assert all("bf16.bf16" in line for line in mma_instructions)
    assert "ld.global.b8" not in ptx  # even 72-byte vectors are loaded in words


if COMPILE_ALL:

    @pytest.mark.parametrize("capability", compiler.GPU_LIMITS)
    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
    @pytest.mark.parametrize(("dim", "rotary"), HEAD_SHAPES)
    @pytest.mark.parametrize("queries", [1, 8192])
    def test_every_tile_config_fits_gpu_limits(run_compiled, capability, dtype, dim, rotary, queries):
        assert_compiles(run_compiled, capability, dtype, dim, rotary, queries, (8, 8))
