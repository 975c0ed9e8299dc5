"""A method that this file defines and registers, through the features that users call.

It halves every position, by rotating queries and cached keys inside attention. So the reference is upstream
Transformers with `position_ids // 2`.
"""

from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import hf_rope_ext
from hf_rope_ext.attention.segments import KVSegments
from hf_rope_ext.cache.access import CACHE_KEYWORD
from hf_rope_ext.conversion import export
from hf_rope_ext.modeling.encoding import AttentionMetadata, PositionEncoding
from hf_rope_ext.rotary.angles import Rotation, compute_phases
from hf_rope_ext.settings import registry
from hf_rope_ext.settings.method import ExportBlocker, MethodSettings
from tests import tiny
from tests.measures import error

HALVED = {"rope_type": "halved"}


@dataclass(frozen=True)
class HalvedSettings(MethodSettings):
    rope_types, keys, encoding_class = ("halved",), (), f"{__name__}:HalvedEncoding"

    @classmethod
    def parse(cls, raw, schedule, pair_count, max_length, model):
        return cls()

    def to_dict(self, base_type):
        return {}

    def explain(self):
        return ["Positions are halved."]

    def get_export_blocker(self, drop_learned):
        return ExportBlocker("halved positions", "keep the plugin")


class HalvedEncoding(PositionEncoding):
    def build_metadata(self, positions, key_count, order=None, factor_index=0):
        """Segment 0 is the query's own key, and segment 1 all earlier keys."""
        keys = torch.arange(key_count)[None] if order is None else order.keys
        queries = keys[:, key_count - positions.shape[-1] :] if order is None else order.queries
        cycles = self.get_cycles_per_token(positions.device)
        rotation = Rotation.of(compute_phases(queries // 2 - queries, cycles))
        segments = KVSegments(
            keys,
            torch.stack([queries.clamp_min(0), 0 * queries]),
            torch.stack([queries, queries - 1]),
            *(table.expand(2, -1, -1, -1) for table in rotation),
            key_shifts=(keys // 2 - keys)[None],
            cycles_per_token=cycles,
        )
        return AttentionMetadata(self.compute_rotation(positions), order, segments)


@pytest.fixture(autouse=True)
def register_halved():
    with (
        mock.patch.dict(registry._CANONICAL_NAMES),
        mock.patch.dict(
            ROPE_INIT_FUNCTIONS, halved=ROPE_INIT_FUNCTIONS["dual_chunk"]
        ),  # done at import, for the others
    ):
        registry.register_method(HalvedSettings)
        yield
        registry.METHODS.remove(HalvedSettings)
        registry.ROPE_TYPES.remove("halved")


def run_reference(model, ids):
    return model(
        ids, position_ids=torch.arange(ids.shape[1])[None] // 2, attention_mask=torch.ones_like(ids), labels=ids
    )


@pytest.mark.parametrize("family", ["llama", tiny.HYBRID])
def test_logits_and_gradients_match_upstream(family):
    model, upstream, ids = tiny.load(family, HALVED), tiny.load(family), tiny.tokens()
    actual, expected = model(ids, labels=ids), run_reference(upstream, ids)
    assert error(actual.logits, expected.logits) < 2e-5 < 0.02 < error(tiny.logits(upstream), expected.logits)
    (actual.loss + expected.loss).backward()
    for parameter, reference in zip(model.parameters(), upstream.parameters(), strict=True):
        assert error(parameter.grad, reference.grad) < 2e-4


def test_reader_completion_matches_upstream():
    ids, options = tiny.tokens(1), {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    output = hf_rope_ext.Reader(tiny.load(rope=HALVED)).read(ids[:, :30]).generate(ids[:, 30:], **options)
    expected = run_reference(tiny.load(), torch.cat([ids[:, :30], output.sequences[:, :-1]], 1)).logits[0, -4:]
    assert error(torch.cat(output.logits), expected) < 2e-5


def test_cache_holds_upstream_keys_and_can_be_quantized():
    model, ids = tiny.load("llama", HALVED), tiny.tokens()
    with torch.no_grad():
        keys = [each(ids).past_key_values.layers[0].keys for each in (model, tiny.load("llama"))]
    assert error(*keys) < 2e-5
    assert (
        error(tiny.logits(model, **{CACHE_KEYWORD: hf_rope_ext.CompactCache(model.config)}), tiny.logits(model)) < 0.05
    )


def test_settings_are_saved_described_and_not_exported(tmp_path):
    model = tiny.load("llama", HALVED)
    model.save_pretrained(tmp_path / "model")
    assert torch.equal(tiny.logits(AutoModelForCausalLM.from_pretrained(tmp_path / "model")), tiny.logits(model))
    assert "Positions are halved." in hf_rope_ext.describe(tmp_path / "model").notes
    with pytest.raises(ValueError, match="Cannot export halved positions"):
        export(tmp_path / "model", tmp_path / "export")
    model = tiny.tune(get_peft_model(model, LoraConfig(task_type="CAUSAL_LM")))
    model.save_pretrained(tmp_path / "adapter")
    assert torch.equal(
        tiny.logits(PeftModel.from_pretrained(tiny.load("llama"), tmp_path / "adapter")), tiny.logits(model)
    )


def test_single_segment_rotates_queries_and_keys():
    model, ids = tiny.load("llama", HALVED), tiny.tokens()
    build_metadata = HalvedEncoding.build_metadata

    def build_single_segment(*args, **kwargs):
        metadata = build_metadata(*args, **kwargs)
        first, last, cos, sin = metadata.segments[1:5]
        metadata.segments = metadata.segments._replace(first=first[1:], last=last[:1], cos=cos[1:], sin=sin[1:])
        return metadata

    with mock.patch.object(HalvedEncoding, "build_metadata", build_single_segment):
        assert error(tiny.logits(model, ids), run_reference(tiny.load("llama"), ids).logits) < 2e-5
