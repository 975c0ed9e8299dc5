"""Quantized keys and values, compared with a reference quantizer and the fp64 attention reference."""

import contextlib
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_rope_ext import ops
from hf_rope_ext.attention.backends import kv_splits
from hf_rope_ext.quantization.kv import dequantize_kv, get_vector_bytes, quantize_kv
from hf_rope_ext.quantization.spec import QuantizationSpec
from hf_rope_ext.utils.memory import ScratchBuffers
from tests.attention.cases import Case
from tests.attention.test_attention import LAYOUTS
from tests.measures import error
from tests.methods.dual_chunk.test_attention import ChunkCase, any_case, patch_tiled_backend
from tests.rotary.test_rotation import compute_reference_rotation
from tests.triton.checks import OUTPUT_BOUNDS

ALL_BITS = [(8, 8), (8, 4), (4, 4), (4, 8)]


def apply_reference_quantizer(x, bits, is_key):
    groups, max_code = [], 2**bits - 1
    for group in x.to(torch.promote_types(x.dtype, torch.float32)).split(32 if is_key and bits == 4 else 64, -1):
        minimum = group.amin(-1, keepdim=True).bfloat16()
        scale = ((group.amax(-1, keepdim=True) - minimum) / max_code).bfloat16()
        groups.append(((group - minimum) / scale).nan_to_num(0).round().clamp(0, max_code) * scale + minimum)
    return torch.cat(groups, -1).to(x.dtype)


def quantize_keys_and_values(k, v, bits):
    dim = k.shape[3]
    return quantize_kv(k, QuantizationSpec.of(dim, bits[0], is_key=True)), quantize_kv(
        v, QuantizationSpec.of(dim, bits[1], is_key=False)
    )


def quantize_and_dequantize(x, bits, is_key):
    spec = QuantizationSpec.of(x.shape[3], bits, is_key=is_key)
    return dequantize_kv(quantize_kv(x, spec), spec, torch.empty_like(x), ScratchBuffers(x))


def compute_quantized_attention_error(case, bits, wrap=lambda attend: attend):
    """The reference takes unrotated keys, so the rotation of the dequantized keys is inverted in fp64."""
    q, k, v, *learned = (x.to(case.device) for x in case.inputs)
    is_chunked, rotate, captured = isinstance(case, ChunkCase), ops.rotate, {}
    name = "dual_chunk_attention" if is_chunked else "lag_attention"
    attend = wrap(getattr(ops, name))

    def record_rotation(x, rotation):
        out = rotate(x, rotation)
        if x is k:
            captured.update(k=out.cpu(), phases=torch.atan2(rotation.sin.cpu().double(), rotation.cos.cpu().double()))
        return out

    def attend_quantized(q, k, v, *args, **options):
        return attend(q, *(x.to(q.device) for x in quantize_keys_and_values(k.cpu(), v.cpu(), bits)), *args, **options)

    with torch.no_grad(), mock.patch.multiple(ops, rotate=record_rotation, **{name: attend_quantized}):
        actual = case.compute_actual(q, k, v, *learned)
    assert actual.dtype == case.dtype
    unrotated_keys = compute_reference_rotation(
        apply_reference_quantizer(captured["k"], bits[0], True).double(), -captured["phases"], None
    )
    unrotated_keys[..., : case.rotary] /= 1.1 * getattr(case, "amplitude", 1)  # undo both attention factors
    expected = case.compute_expected(
        case.inputs[0], unrotated_keys, apply_reference_quantizer(v.cpu(), bits[1], False), *case.inputs[3:]
    )
    return error(actual, expected) if expected.any() else float(actual.abs().max())


def patch_kv_split_size(keys=7):
    return mock.patch.multiple(
        kv_splits, _MIN_SPLIT_KEYS=keys, _CPU_DECODE_ELEMENTS=1, _CPU_ELEMENTS=1, _ACCELERATOR_ELEMENTS=1
    )


@given(
    st.sampled_from([2, 16, 34, 64, 80, 96, 128, 256]),
    st.sampled_from([8, 4]),
    st.booleans(),
    st.sampled_from([*OUTPUT_BOUNDS, torch.float64]),
    st.sampled_from([1e-6, 1.0, 1e4]),
)
def test_round_trip_matches_reference_quantizer(dim, bits, is_key, dtype, magnitude):
    x = (magnitude * torch.randn(2, 5, 3, dim, generator=torch.Generator().manual_seed(0))).to(dtype).transpose(1, 2)
    x[0, 0, 0], x[0, 0, 1] = 0, magnitude
    assert torch.equal(quantize_and_dequantize(x, bits, is_key), apply_reference_quantizer(x, bits, is_key))
    assert quantize_kv(x, QuantizationSpec.of(dim, bits, is_key=is_key)).shape[3] == get_vector_bytes(
        dim, bits, is_key=is_key
    )


@pytest.mark.parametrize(("bits", "gib"), [((16, 16), 64), ((8, 8), 34), ((8, 4), 26), ((4, 4), 19)])
def test_27b_cache_size_at_a_million_tokens(bits, gib):
    token_bytes = get_vector_bytes(256, bits[0], is_key=True) + get_vector_bytes(256, bits[1], is_key=False)
    assert 16 * 4 * token_bytes * 2**20 == gib * 2**30


@pytest.mark.parametrize("bits", [8, 4])
def test_largest_fp16_values_stay_finite(bits):
    extremes = torch.tensor([65504.0, 65000.0, 40000.0, 1.0, 0.0])
    x = torch.cartesian_prod(torch.cat([extremes, -extremes]), torch.cat([extremes, -extremes])).half()[None, None]
    assert (quantize_and_dequantize(x, bits, True).float() - x).abs().max() < 0.015 * 65504


@pytest.mark.parametrize("nonfinite", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("dtype", OUTPUT_BOUNDS, ids=str)
def test_nonfinite_values_propagate(dtype, nonfinite):
    x = torch.randn(1, 1, 2, 16).to(dtype)
    x[0, 0, 0, 3] = nonfinite
    assert quantize_and_dequantize(x, 8, True).isfinite().all(3).flatten().tolist() == [False, True]


@settings(max_examples=80)
@given(
    st.builds(
        Case,
        queries=st.integers(1, 40) | st.just(1),
        past=st.integers(0, 40),
        dim=st.sampled_from([32, 80]),
        gamma=st.sampled_from([None, 0.05, 2.0]),
        length_scale=st.sampled_from([None, 16.0]),
        alibi=st.booleans(),
        layout=st.sampled_from(LAYOUTS),
        sinks=st.booleans(),
        offset=st.sampled_from([0, 1_000_000]),
        dtype=st.sampled_from(list(OUTPUT_BOUNDS)),
    )
    | any_case,
    st.sampled_from(ALL_BITS),
    st.sampled_from([7, 256]),
    st.booleans(),
)
def test_attention_matches_reference_on_dequantized_kv(case, bits, split_size, use_tiled_backend):
    with patch_kv_split_size(split_size), patch_tiled_backend() if use_tiled_backend else contextlib.nullcontext():
        assert compute_quantized_attention_error(case, bits) < OUTPUT_BOUNDS[case.dtype]


@pytest.mark.parametrize("gamma", [None, 1e-6])
def test_hundreds_of_kv_splits_merge_within_tolerance(gamma):
    case = Case(batch=1, heads=2, kv_heads=1, queries=1, past=1 << 16, dim=16, rotary=8, gamma=gamma, eta=0.01)
    with patch_kv_split_size(128):
        assert compute_quantized_attention_error(case, (8, 4)) < OUTPUT_BOUNDS[torch.float32]


def test_quantized_attention_compiles_without_graph_breaks():
    with patch_kv_split_size():
        actual = compute_quantized_attention_error(
            Case(queries=5, past=20), (8, 4), torch.compile(fullgraph=True, backend="aot_eager")
        )
    assert actual < OUTPUT_BOUNDS[torch.float32]


def test_each_key_is_dequantized_once_in_bounded_splits():
    case = ChunkCase(batch=1, queries=1, past=2000, chunks=ops.Chunks(160, 80, 120, 0, 0, contrast=0.35, sinks=4))
    q, k, v, plan = case.build_arguments(*case.inputs)
    quantized = quantize_keys_and_values(k, v, (8, 8))
    with patch_kv_split_size(50), mock.patch.object(kv_splits, "dequantize_kv", wraps=dequantize_kv) as dequantize_spy:
        ops.dual_chunk_attention(q, *quantized, plan)
    lengths = [call.args[0].shape[2] for call in dequantize_spy.call_args_list]
    assert (sum(lengths), max(lengths)) == (2 * 2001, 50)


def test_gradients_and_mismatched_shapes_are_rejected():
    q, k, v = Case(gamma=None).inputs
    quantized = quantize_keys_and_values(k, v, (8, 4))
    with pytest.raises(ValueError, match="no gradient"):
        ops.lag_attention(q.clone().requires_grad_(), *quantized)
    with pytest.raises(ValueError, match="not a quantized key with head_dim=16"):
        ops.lag_attention(q[..., :16], *quantized)
    with pytest.raises(ValueError, match="do not fit"):
        ops.lag_attention(q, quantized[0], v)
