import dataclasses
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from hf_rope_ext import ops
from hf_rope_ext.attention import segments
from hf_rope_ext.attention.backends import cpu_flash, tiling
from hf_rope_ext.attention.inputs import AttentionInputs
from hf_rope_ext.rotary.angles import compute_phases
from tests.attention.cases import Case
from tests.attention.test_attention import LAYOUTS, LargestTensorRecorder, patch_small_tiles
from tests.measures import error
from tests.triton.checks import OUTPUT_BOUNDS, assert_attention

CHUNKS = ops.Chunks(native=16, size=5, reach=9, temperature=0.3, thinning=0.7, contrast=0.5, sinks=2)


@dataclasses.dataclass
class ChunkCase(Case):
    gamma: None = None
    chunks: ops.Chunks = CHUNKS
    unused_slots: int = 0  # a static cache's unused slots
    unused_value: float = 0.0  # the value in those slots
    amplitude: float = 1.1
    scale: float | None = None

    def __post_init__(self):
        super().__post_init__()
        self.cycles_per_token = ops.to_turns(self.inv_freq).to(self.device)
        self.keys = self.queries + self.past

    def build_plan(self, queries, unused_slots=0):
        order, past = None, self.keys - queries
        if self.layout != "full" or unused_slots:
            starts = None if self.starts is None else self.starts[:, past:]
            order = ops.TokenOrder.of(F.pad(self.mask, (0, unused_slots)), queries, starts=starts, past=past).to(
                self.device
            )
        return ops.ChunkPlan.of(self.chunks, self.cycles_per_token, queries, self.keys + unused_slots, order)

    def rotate(self, x, plan):
        positions = (self.mask.cumsum(-1)[:, -x.shape[2] :] + self.offset).to(x.device) - plan.shift
        return ops.rotate(x, ops.Rotation.of(compute_phases(positions, self.cycles_per_token), self.amplitude))

    def build_arguments(self, q, k, v):
        plan = self.build_plan(self.queries, self.unused_slots)
        k, v = (
            F.pad(x, (0, 0, 0, self.unused_slots), value=self.unused_value)
            for x in (self.rotate(k, self.build_plan(self.keys)), v)
        )
        return self.rotate(q, plan), k, v, plan

    def compute_actual(self, q, k, v, *parameters):
        return ops.dual_chunk_attention(
            *self.build_arguments(q, k, v), self.scale, sink_logits=self.get_sink_logits(parameters)
        )

    def compute_expected(self, q, k, v, *parameters):
        documents = None if self.starts is None else self.starts.cumsum(-1)
        options = {"mask": self.mask, "documents": documents, "amplitude": self.amplitude, "scale": self.scale}
        options["sink_logits"] = self.get_sink_logits(parameters)
        return self.attend_logits(
            ops.reference_chunk_logits(q, k, self.inv_freq, self.chunks, **options), v, parameters
        )


@st.composite
def any_chunks(draw):
    size = draw(st.integers(1, 12))
    reach = size + draw(st.integers(1, 20))
    native = reach + draw(st.integers(0, 20))
    strengths = (draw(st.sampled_from([value, 0.0])) for value in (0.3, 0.7, 0.5))
    return ops.Chunks(native, size, reach, *strengths, sinks=draw(st.sampled_from([2, 0, 15])))


any_case = st.builds(
    ChunkCase,
    chunks=any_chunks(),
    queries=st.integers(1, 70) | st.just(1),
    past=st.integers(0, 70),
    unused_slots=st.sampled_from([0, 23]),
    heads=st.sampled_from([2, 6]),
    dim=st.just(16),
    rotary=st.sampled_from([6, 16]),
    layout=st.sampled_from(LAYOUTS),
    offset=st.sampled_from([0, 1_000_000]),
    scale=st.sampled_from([None, 0.4]),
    sinks=st.booleans(),
)


def patch_tiled_backend():
    """Use the tiled backend for each segment, as an accelerator without Triton does."""
    return mock.patch.object(cpu_flash, "supports_inputs", lambda _: False)


@settings(max_examples=100)
@given(any_case, st.sampled_from([cpu_flash.MAX_ACCUMULATED_KEYS, 11]))
def test_output_and_gradients_match_reference(case, max_accumulated_keys):
    with mock.patch.object(cpu_flash, "MAX_ACCUMULATED_KEYS", max_accumulated_keys):
        assert_attention(case.compute_errors())
        assert error(*case.compute_outputs()) < 2e-5


@given(any_case)
def test_tiled_backend_matches_reference(case):
    with patch_tiled_backend(), patch_small_tiles():
        assert_attention(case.compute_errors())


@given(any_case)
def test_segment_bounds_ascend_as_the_kernels_assume(case):
    ranges = case.build_plan(case.queries, unused_slots=23).parts
    assert (ranges.first.diff() >= 0).all()
    assert (ranges.last.diff() >= 0).all()


@given(any_chunks(), st.integers(0, 90), st.sampled_from(LAYOUTS[:4]), st.sampled_from(list(OUTPUT_BOUNDS)))
def test_accelerator_decode_matches_reference(chunks, past, layout, dtype):
    case = ChunkCase(chunks=chunks, queries=1, past=past, unused_slots=30, layout=layout, dtype=dtype, amplitude=1.0)
    with patch_tiled_backend(), mock.patch.object(tiling, "_can_read_order", lambda _: False):
        assert error(*case.compute_outputs()) < OUTPUT_BOUNDS[dtype]


def test_fully_masked_query_returns_zero():
    q, k, v = torch.randn(1, 2, 1, 8), *torch.randn(2, 1, 2, 40, 8)
    plan = ops.ChunkPlan.of(CHUNKS, ops.to_turns(torch.ones(2)), 1, 40, ops.TokenOrder.of(torch.zeros(1, 40), 1))
    assert not ops.dual_chunk_attention(q, k, v, plan).any()
    with patch_tiled_backend():
        assert not ops.dual_chunk_attention(q, k, v, plan).any()


def test_reference_distances_match_hand_computed_values():
    """Computed by hand: native 4, chunks of 2, reach 3. With unit vectors, a logit is cos(ω · distance)."""
    distances = [[0], [1, 0], [2, 1, 0], [3, 2, 1, 0], [2, 1, 2, 1, 0], [2, 1, 2, 1, 1, 0], [2, 1, 2, 1, 2, 1, 0]]
    x = torch.tensor([1.0, 0.0]).expand(1, 1, 7, 2)
    logits = ops.reference_chunk_logits(x, x, torch.tensor([0.5]), ops.Chunks(4, 2, 3, 0.3, 0.7), scale=1.0)[0, 0]
    for i, row in enumerate(distances):
        expected = (0.5 * torch.tensor(row)).cos() * (1 + 0.3 * torch.tensor(max(1, (i + 1) / 4)).log()) ** 2
        if i == 6:
            expected[:4] -= 0.7 * torch.tensor(2.0).log()
        assert error(logits[i, : i + 1], expected) < 1e-6


def test_reference_contrast_matches_hand_computed_values():
    """Computed by hand: token 6 has far keys 0 to 3, of which key 0 is a sink."""
    x = torch.tensor([1.0, 0.0]).expand(1, 1, 7, 2)
    chunks = ops.Chunks(4, 2, 3, 0, 0, contrast=0.5, sinks=1)
    expected = (0.5 * torch.tensor([2, 1, 2, 1, 2, 1, 0])).cos()
    expected[1:4] += 0.5 * math.log(7 / 4) * (expected[1:4] - expected[[0, 4, 5, 6]].logsumexp(0))
    assert error(ops.reference_chunk_logits(x, x, torch.tensor([0.5]), chunks, scale=1.0)[0, 0, 6], expected) < 1e-6


@given(any_chunks(), st.data())
def test_output_equals_plain_rope_within_native_length(chunks, data):
    past = data.draw(st.integers(0, chunks.native - 1))
    layout = data.draw(st.sampled_from(["full", "left", "packed"]))
    shape = {"queries": chunks.native - past, "past": past, "layout": layout}
    actual = ChunkCase(chunks=chunks, amplitude=1.0, **shape).compute_outputs()[0]
    assert error(actual, Case(gamma=None, **shape).compute_outputs()[1]) < 2e-5


@pytest.mark.parametrize(
    "change",
    [{"size": 4}, {"reach": 10}, {"native": 17}, {"temperature": 0}, {"thinning": 0}, {"contrast": 0}, {"sinks": 0}],
)
def test_each_setting_changes_the_output(change):
    assert (
        error(
            ChunkCase(chunks=dataclasses.replace(CHUNKS, **change)).compute_outputs()[0],
            ChunkCase().compute_outputs()[0],
        )
        > 0.01
    )


@pytest.mark.parametrize("dtype", OUTPUT_BOUNDS, ids=str)
@pytest.mark.parametrize("layout", ["full", "holes"])
@pytest.mark.parametrize(
    "chunks",
    [ops.Chunks(64, 48, 64, 0.0, 0.0), ops.Chunks(64, 32, 48, 0.05, 0.5), ops.Chunks(64, 32, 48, 0, 0, 0.35, 4)],
    ids=["published", "thinned", "default"],
)
def test_typical_settings_match_reference_in_every_dtype(chunks, layout, dtype):
    case = ChunkCase(chunks=chunks, batch=1, queries=200, past=56, layout=layout, dtype=dtype, amplitude=1.0)
    assert_attention(case.compute_errors(), dtype)


@pytest.mark.parametrize(("queries", "dtype"), [(2, torch.float32), (1, torch.bfloat16)], ids=str)
@pytest.mark.parametrize("strengths", [(0.05, 0.5), (0, 0, 0.35, 4)], ids=["thinned", "default"])
def test_output_at_token_one_million_matches_reference(queries, dtype, strengths):
    shape = {"batch": 1, "heads": 1, "kv_heads": 1, "dim": 8, "rotary": 4, "queries": queries, "past": 1_000_000}
    case = ChunkCase(chunks=ops.Chunks(262_144, 131_072, 196_608, *strengths), dtype=dtype, **shape)
    assert error(*case.compute_outputs()) < OUTPUT_BOUNDS[dtype]


def test_plan_is_reusable_across_strides_and_dtypes():
    case = ChunkCase(layout="left", past=9)
    *tensors, plan = case.build_arguments(*case.inputs)
    for inputs in tensors, [x.mT.contiguous().mT for x in tensors], [x.double() for x in tensors]:
        assert error(ops.dual_chunk_attention(*inputs, plan), case.compute_expected(*case.inputs)) < 2e-5


def test_autocast_does_not_round_the_scores():
    with torch.autocast("cpu", torch.bfloat16):
        assert_attention(ChunkCase(layout="holes").compute_errors())


@pytest.mark.parametrize("layout", ["full", "packed"])
def test_training_compiles_as_one_graph_and_can_be_checkpointed(layout):
    case = ChunkCase(layout=layout)

    def checkpointed(*inputs):
        return checkpoint(ops.dual_chunk_attention, *case.build_arguments(*inputs), use_reentrant=False)

    assert_attention(case.compute_errors(checkpointed))
    assert_attention(case.compute_errors(torch.compile(checkpointed, fullgraph=True, backend="aot_eager")))


def decode_step(q, k, v, turns, past):
    order = ops.TokenOrder.of(torch.arange(k.shape[2], device=q.device).unsqueeze(0) <= past, 1, past=past)
    return ops.dual_chunk_attention(q, k, v, ops.ChunkPlan.of(CHUNKS, turns, 1, k.shape[2], order))


def test_one_compiled_graph_decodes_a_whole_static_cache():
    case = ChunkCase(batch=1, queries=40)
    (q, k, v, _), graphs = case.build_arguments(*case.inputs), []
    compiled_step = torch.compile(decode_step, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    outputs = [compiled_step(q[:, :, i : i + 1], k, v, case.cycles_per_token, torch.tensor(i)) for i in range(40)]
    assert error(torch.cat(outputs, 2), case.compute_expected(*case.inputs)) < 2e-5
    assert len(graphs) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_accelerator_decode_needs_no_host_sync(dtype):
    """Meta tensors have no values to read."""
    q, k = (torch.empty(1, heads, tokens, 8, dtype=dtype, device="meta") for heads, tokens in [(4, 1), (2, 40)])
    turns, past = (torch.empty(shape, dtype=torch.long, device="meta") for shape in [(3, 2), ()])
    with mock.patch("torch.autocast"):  # autocast does not support the meta device
        out = decode_step(q, k, k, turns, past)
    assert (out.shape, out.dtype) == (q.shape, dtype)


@pytest.mark.parametrize("layout", ["full", "holes"])
def test_memory_is_linear_in_length(layout):
    def measure_largest_tensor(queries):
        shape = {"batch": 1, "heads": 1, "kv_heads": 1, "queries": queries, "dim": 8, "rotary": 8, "layout": layout}
        case = ChunkCase(chunks=ops.Chunks(1000, 500, 750, 0.05, 0.5, 0.35, 4), **shape)
        with LargestTensorRecorder() as recorder:
            q, k, v, plan = case.build_arguments(*case.inputs)
            # Bypass the custom op, whose inner ops the dispatch mode would not see.
            args = AttentionInputs.from_qkv(q, k, v, None, 1.0), plan.parts, None
            segments.backward(*args, segments.forward(*args), q)
        return recorder.elements

    assert 0 < measure_largest_tensor(8000) <= 2.1 * measure_largest_tensor(4000)


def test_plan_to_moves_every_tensor():
    plan = ChunkCase(layout="left").build_plan(75)
    moved = plan.to("meta")
    assert plan.to("cpu") is plan
    assert all(x.is_meta for x in (moved.shift, *moved.order, *moved.parts) if x is not None)


def test_invalid_inputs_raise():
    for change in {"size": 0}, {"size": 9}, {"reach": 17}, {"size": 2.5}:
        with pytest.raises(ValueError, match="0 < size < reach ≤ native"):
            dataclasses.replace(CHUNKS, **change)
    with pytest.raises(ValueError, match="finite"):
        dataclasses.replace(CHUNKS, thinning=torch.nan)
    with pytest.raises(ValueError, match="sinks"):
        dataclasses.replace(CHUNKS, sinks=-1)
    turns, x = ops.to_turns(torch.ones(3)), torch.zeros(1, 2, 20, 8)
    with pytest.raises(ValueError, match="to_turns"):
        ops.ChunkPlan.of(CHUNKS, torch.ones(3), 20, 20)
    with pytest.raises(ValueError, match="match the lengths of order"):
        ops.ChunkPlan.of(CHUNKS, turns, 20, 20, ops.TokenOrder.of(torch.ones(1, 21)))
    plan = ops.ChunkPlan.of(CHUNKS, turns, 20, 20)
    with pytest.raises(ValueError, match="20 queries and 20 keys"):
        ops.dual_chunk_attention(x[:, :, :3], x, x, plan)
    with pytest.raises(ValueError, match=r"plan\.to"):
        ops.dual_chunk_attention(x, x, x, plan.to("meta"))
    with pytest.raises(ValueError, match="one dtype"):
        ops.dual_chunk_attention(x, x, x.half(), plan)
    with pytest.raises(ValueError, match="pairs ≤ dim"):
        ops.dual_chunk_attention(x[..., :4], x[..., :4], x[..., :4], plan)
