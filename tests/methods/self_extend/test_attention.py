"""`self_extend`'s segments, against the dense formula in fp64."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_rope_ext import ops
from hf_rope_ext.methods.self_extend.encoding import SelfExtendEncoding
from hf_rope_ext.methods.self_extend.settings import SelfExtendSettings
from hf_rope_ext.modeling.encoding import Frequencies
from hf_rope_ext.settings.records import Schedule
from hf_rope_ext.settings.resolved import Settings
from hf_rope_ext.sparse_prefill.attention import sparse_attention
from hf_rope_ext.sparse_prefill.plan import SparsePlan
from tests.attention.cases import Case
from tests.attention.test_attention import LAYOUTS, patch_small_tiles
from tests.measures import error
from tests.methods.dual_chunk.test_attention import patch_tiled_backend
from tests.methods.self_extend.reference import compute_reference_logits
from tests.quantization.test_kv import patch_kv_split_size
from tests.sparse_prefill.test_attention import patch_small_limits
from tests.triton.checks import assert_attention


@dataclasses.dataclass
class GroupedCase(Case):
    gamma: None = None
    method: SelfExtendSettings = SelfExtendSettings(16, 3, 12, 30, 0.5, 2)  # noqa: RUF009
    unused_slots: int = 0  # of a static cache

    def __post_init__(self):
        super().__post_init__()
        resolved = Settings("self_extend", 1e4, 1.0, self.rotary // 2, None, Schedule("default"), self.method, {}, 1)
        self.encoding = SelfExtendEncoding(resolved, [Frequencies(self.inv_freq, 1.1)], self.heads)
        self.key_count = self.queries + self.past

    def build_metadata(self):
        order = None
        if self.layout != "full" or self.unused_slots:
            starts = None if self.starts is None else self.starts[:, self.past :]
            mask = F.pad(self.mask, (0, self.unused_slots))
            order = ops.TokenOrder.of(mask, self.queries, starts=starts, past=self.past).to(self.device)
        positions = (self.mask.cumsum(-1) + self.offset).to(self.device)
        metadata = self.encoding.build_metadata(positions[:, self.past :], self.key_count + self.unused_slots, order)
        return metadata, self.encoding.compute_rotation(positions)

    def compute_actual(self, q, k, v, *parameters):
        metadata, key_rotation = self.build_metadata()
        k, v = (F.pad(x, (0, 0, 0, self.unused_slots)) for x in (ops.rotate(k, key_rotation), v))
        return metadata.attend(ops.rotate(q, metadata.rotation), k, v, 0.3, None, self.get_sink_logits(parameters))

    def compute_expected(self, q, k, v, *parameters):
        documents = None if self.starts is None else self.starts.cumsum(-1)
        rope, sink_logits = self.method.to_dict("default"), self.get_sink_logits(parameters)
        logits = compute_reference_logits(q, k, self.inv_freq, rope, self.mask, documents, 1.1, 0.3, sink_logits)
        return self.attend_logits(logits, v, parameters)


@st.composite
def draw_method(draw):
    window = draw(st.integers(1, 8))
    distance = window + draw(st.integers(1, 20))
    native = distance + draw(st.integers(0, 12))
    contrast, sinks = draw(st.sampled_from([0.7, 0.0])), draw(st.sampled_from([2, 0, 15]))
    return SelfExtendSettings(native, window, distance, draw(st.integers(1, 80)), contrast, sinks)


@st.composite
def draw_case(draw):
    layout = draw(st.sampled_from(LAYOUTS))
    return GroupedCase(
        method=draw(draw_method()),
        queries=draw(st.integers(1, 70) | st.just(1)),
        past=0 if layout == "packed" else draw(st.integers(0, 70)),  # a cache is never continued with packed documents
        unused_slots=draw(st.sampled_from([0, 23])),
        heads=draw(st.sampled_from([2, 6])),
        dim=16,
        rotary=draw(st.sampled_from([6, 16])),
        layout=layout,
        offset=draw(st.sampled_from([0, 1_000_000])),
        sinks=draw(st.booleans()),
    )


@settings(max_examples=100)
@given(draw_case(), st.sampled_from([1000, 11]))
def test_output_and_gradients_match_reference(case, split_size):
    with patch_kv_split_size(split_size):
        assert_attention(case.compute_errors())
        assert error(*case.compute_outputs()) < 2e-5


@settings(max_examples=15)
@given(draw_case())
def test_tiled_backend_matches_reference(case):
    with patch_tiled_backend(), patch_small_tiles():
        assert_attention(case.compute_errors())


@given(draw_case())
def test_segment_bounds_ascend_as_the_kernels_assume(case):
    if segments := case.build_metadata()[0].segments:
        assert (segments.first.diff() >= 0).all() and (segments.last.diff() >= 0).all()


@pytest.mark.parametrize(("query_count", "segment_count"), [(1, 2), (8192, 2), (200_000, 4)])
def test_prefill_chunk_has_one_segment_for_each_group_size_that_it_uses(query_count, segment_count):
    case = GroupedCase(method=SelfExtendSettings(262_144, 32_768, 196_608, 1 << 20, 0.7, 4))
    assert len(case.encoding.build_segments(query_count, 1 << 20).first) == segment_count
    assert case.encoding.build_segments(query_count, 262_144) is None


@pytest.mark.parametrize("contrast_start", [200, 5000])
@torch.no_grad()
def test_sparse_prefill_that_selects_every_block_matches_reference(contrast_start):
    method = SelfExtendSettings(640, 40, 240, contrast_start, 0.5, 2)  # G changes at 840, and the queries cross both
    case = GroupedCase(method=method, batch=1, queries=300, past=600, dim=16, rotary=8)
    (q, k, v), (metadata, key_rotation) = case.inputs, case.build_metadata()
    with patch_small_limits():
        plan = SparsePlan(case.queries, case.key_count, q.device, case.encoding)
        out = sparse_attention(ops.rotate(q, metadata.rotation), ops.rotate(k, key_rotation), v, plan, 0.0, scale=0.3)
    assert error(out, case.compute_expected(q, k, v)) < 2e-5
