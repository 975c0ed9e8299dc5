from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from hf_rope_ext import ops
from hf_rope_ext.attention import dispatch
from hf_rope_ext.attention.backends import cpu_flash, decode, sdpa, tiled, tiling
from hf_rope_ext.attention.inputs import AttentionInputs
from tests.attention.cases import Case
from tests.measures import error

LAYOUTS = ["full", "left", "right", "holes", "packed"]


def patch_small_tiles():
    return mock.patch.object(tiling, "_CPU_LIMITS", tiling._TileLimits(rows=32, keys=24, elements=1))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "variant",
    [{}, {"length_scale": None}, {"alibi": True}, {"gamma": 0.0, "eta": 0.0}, {"gamma": 1.0}, {"gamma": None}],
    ids=str,
)
def test_output_and_gradients_match_reference(layout, variant):
    with patch_small_tiles():
        for actual, expected in Case(layout=layout, past=20, **variant).compute_gradients():
            assert error(actual, expected) < 2e-5


@given(
    queries=st.just(1) | st.integers(1, 90),
    past=st.integers(0, 70),
    group=st.integers(1, 3),
    rotary=st.sampled_from([4, 16, 32]),
    gamma=st.sampled_from([None, 0.0, 0.01, 1.0, 50.0]),
    eta=st.sampled_from([0.0, 0.1]),
    alibi=st.booleans(),
    layout=st.sampled_from(LAYOUTS),
    offset=st.sampled_from([0, 1_000_000]),
)
def test_any_shape_matches_reference(group, **settings):
    case = Case(heads=2 * group, **settings)
    assert error(*case.compute_outputs()) < 2e-5
    with (
        patch_small_tiles(),
        mock.patch.object(sdpa, "_CPU_MASK_ELEMENTS", 0),
        mock.patch.object(decode, "MAX_ACCUMULATED_KEYS", 0),
    ):
        assert error(*case.compute_outputs()) < 2e-5


@pytest.mark.parametrize("layout", LAYOUTS[:4])
@pytest.mark.parametrize("variant", [{}, {"alibi": True}, {"eta": 0.0}, {"gamma": 0.0}, {"gamma": 50.0}], ids=str)
@pytest.mark.parametrize("max_untiled_elements", [0, decode._MAX_UNTILED_ELEMENTS])
def test_decode_matches_reference(layout, variant, max_untiled_elements):
    with mock.patch.object(decode, "_MAX_UNTILED_ELEMENTS", max_untiled_elements):
        assert error(*Case(queries=1, past=99, layout=layout, **variant).compute_outputs()) < 2e-5


@pytest.mark.parametrize("layout", LAYOUTS[:4])
def test_decode_on_a_kv_split_returns_the_tiled_backends_output_and_lse(layout):
    case = Case(queries=1, past=99, layout=layout)
    q, k, v, gamma, _ = case.inputs
    case.mask = case.mask & torch.tensor([[False], [True]])  # the first query is fully masked
    order = (None,) * 3 if layout == "full" else ops.TokenOrder.of(case.mask, 1)
    inputs = AttentionInputs(q, k, v, 0.1 * q[..., :8], gamma.repeat(1, 2), ops.alibi_slopes(4), *order, 0.2, 1 / 16)
    expected = tiled.forward(inputs)
    with mock.patch.object(dispatch, "tiled", None):
        actual = dispatch.forward_split(inputs, None)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("gamma", [None, 0.01])
def test_fully_masked_decode_query_returns_zero(gamma):
    case = Case(queries=1, past=9, layout="left", gamma=gamma)
    case.mask[0] = False
    actual, expected = case.compute_outputs()
    assert not actual[0].any()
    assert error(actual, expected) < 2e-5


def test_compiled_decode_needs_no_host_sync():
    """CUDA graphs require this. Reading a meta tensor's values would raise."""
    case, called = Case(queries=1, past=40, layout="left"), []

    def record(graph, _):
        called.extend(node.target for node in graph.graph.nodes if "hf_rope_ext" in str(node.target))
        return graph

    with torch.no_grad():
        actual = torch.compile(case.compute_actual, fullgraph=True, backend=record)(*case.inputs)
    assert error(actual, case.compute_outputs()[1]) < 2e-5
    assert [torch.Tag.cudagraph_unsafe in op.tags for op in called] == [False]
    q, k, v, gamma, _ = (x.to("meta") for x in case.inputs)
    order = ops.TokenOrder.of(case.mask, 1).to(q.device)
    with mock.patch("torch.autocast"):  # autocast does not support the meta device
        out, _ = tiled.forward(AttentionInputs(q, k, v, q[..., :8], gamma.repeat(1, 2), None, *order, 1.0, 0.0))
    assert out.shape == q.shape


@pytest.mark.parametrize("layout", LAYOUTS[1:4])
def test_accelerator_decode_tiles_match_reference(layout):
    with patch_small_tiles(), mock.patch.object(tiling, "_can_read_order", lambda _: False):
        assert all(error(*pair) < 2e-5 for pair in Case(queries=1, past=99, layout=layout).compute_gradients())


def test_flash_decode_matches_reference():
    with mock.patch.object(sdpa, "_has_flash", return_value=True) as has_flash:
        assert error(*Case(queries=1, past=99, gamma=None).compute_outputs()) < 2e-5
    assert has_flash.called


@given(
    past=st.integers(1400, 5000),
    elements=st.sampled_from([1, 1 << 18, 1 << 21]),
    rotary=st.sampled_from([16, 32]),
    gamma=st.sampled_from([0.0, 0.003, 1.0]),
    length_scale=st.sampled_from([None, 500.0]),
    layout=st.just("full") | st.sampled_from(LAYOUTS[1:4]),
)
def test_decode_across_decay_blocks_and_tiles_matches_reference(elements, **settings):
    with mock.patch.object(decode, "_TILE_ELEMENTS", elements):
        assert error(*Case(queries=1, eta=0.002, **settings).compute_outputs()) < 2e-5


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 2e-5), (torch.bfloat16, 8e-3)])
def test_decode_at_max_accumulated_keys_matches_reference(dtype, bound):
    case = Case(batch=1, queries=1, past=decode.MAX_ACCUMULATED_KEYS - 1, gamma=1e-5, eta=0.01, dtype=dtype)
    assert error(*case.compute_outputs()) < bound


@settings(max_examples=100)
@given(
    queries=st.just(1) | st.integers(1, 90),
    past=st.integers(0, 70),
    batch=st.integers(1, 3),
    layout=st.sampled_from(LAYOUTS),
    window=st.none() | st.integers(1, 60),
    gamma=st.sampled_from([None, None, 0.01]),
    sinks=st.booleans(),
    masked_queries=st.sampled_from([4, 256]),
    max_accumulated_keys=st.sampled_from([11, 1 << 17]),
)
def test_windows_and_sinks_match_reference(masked_queries, max_accumulated_keys, **settings):
    with (
        mock.patch.object(sdpa, "_CPU_MASK_ELEMENTS", 0),
        mock.patch.multiple(cpu_flash, _MAX_MASKED_QUERIES=masked_queries, MAX_ACCUMULATED_KEYS=max_accumulated_keys),
    ):
        case = Case(**settings)
        assert max(case.compute_errors()) < 2e-5
        assert torch.allclose(*(x.float() for x in case.compute_outputs()), atol=1e-5)


def test_envelope_window_and_sinks_change_the_output():
    for change in {"gamma": None}, {"window": 20}, {"sinks": True}:
        assert error(Case().compute_outputs()[1], Case(**change).compute_outputs()[1]) > 0.1


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 2e-6), (torch.bfloat16, 8e-3), (torch.float16, 1e-3)])
@pytest.mark.parametrize("gamma", [0.0, 1e-3, 0.1, 1.0])
def test_error_does_not_grow_at_position_one_million(dtype, bound, gamma):
    near, far = (
        error(
            *Case(queries=300, gamma=gamma, eta=0.01, length_scale=None, dtype=dtype, offset=offset).compute_outputs()
        )
        for offset in (0, 1_000_000)
    )
    assert near < bound
    assert far < bound
    assert far < 1.5 * near


@pytest.mark.parametrize("gamma", [None, 1e-5, 1.0])
def test_decode_over_one_million_keys_matches_reference(gamma):
    case = Case(batch=1, heads=1, kv_heads=1, queries=1, past=1 << 20, dim=16, rotary=8, gamma=gamma, eta=0.01)
    assert error(*case.compute_outputs()) < 2e-5


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_masked_sdpa_tiles_match_reference(layout):
    with mock.patch.multiple(sdpa, _CUDA_MASK_ELEMENTS=2000, _attend_gqa=sdpa._attend_per_kv_head):
        for actual, expected in Case(gamma=None, layout=layout, past=9).compute_gradients():
            assert error(actual, expected) < 2e-5


def test_autocast_does_not_round_the_scores():
    with torch.autocast("cpu", torch.bfloat16):
        assert all(error(*pair) < 2e-5 for pair in Case().compute_gradients())


@pytest.mark.parametrize("layout", ["full", "left"])
def test_attention_compiles_as_one_graph(layout):
    case = Case(layout=layout, alibi=True)
    compiled = torch.compile(case.compute_actual, fullgraph=True, backend="aot_eager")
    assert all(error(*pair) < 2e-5 for pair in case.compute_gradients(compiled))


class LargestTensorRecorder(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("gamma", [None, 0.01])
def test_memory_is_linear_in_length(gamma):
    def measure_largest_tensor(queries):
        case = Case(batch=1, heads=1, kv_heads=1, queries=queries, dim=8, rotary=8, gamma=gamma, layout="holes")
        with LargestTensorRecorder() as recorder:
            case.compute_actual(*case.inputs)
        return recorder.elements

    assert 0 < measure_largest_tensor(16_000) <= 2 * measure_largest_tensor(8_000)


def test_alibi_slopes_match_bloom():
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    for heads in 1, 6, 8, 9, 24:
        expected = build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1]
        assert error(ops.alibi_slopes(heads), expected) < 1e-6


def test_mismatched_inputs_raise():
    q, k = torch.zeros(1, 4, 3, 8), torch.zeros(1, 2, 3, 8)
    with pytest.raises(ValueError, match="queries ≤ keys"):
        ops.lag_attention(q, k[:, :, :2], k[:, :, :2])
    with pytest.raises(ValueError, match="one dtype"):
        ops.lag_attention(q, k, k.half())
    with pytest.raises(ValueError, match="2 KV heads"):
        ops.lag_attention(q, k, k, ops.Envelope(torch.zeros(4, 2), torch.zeros(4, 2)))
    with pytest.raises(ValueError, match="order covers"):
        ops.lag_attention(q, k, k, order=ops.TokenOrder.of(torch.ones(1, 5)))
