"""Tests that every entry of `FAMILIES` must pass. HF_ROPE_EXT_CHECKPOINTS=name,... runs them on real weights."""

import os

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import CONFIG_MAPPING

import hf_rope_ext
from hf_rope_ext.config.families import FAMILIES
from hf_rope_ext.conversion import convert, export
from tests import tiny
from tests.formula import formula_logits, rotates, stock_config
from tests.measures import error

TEXT_ONLY = ["qwen3_5_text", "qwen3_5_moe_text", "qwen4_text", "gemma3_text"]
REAL_CHECKPOINTS = [name for name in os.environ.get("HF_ROPE_EXT_CHECKPOINTS", "").split(",") if name]
YARN = {"rope_type": "yarn-1M", "factor": 16.0}
CONSECUTIVE_POSITIONS = torch.arange(40)[None]


@pytest.fixture(params=REAL_CHECKPOINTS or [*(family.name for family in FAMILIES), *TEXT_ONLY])
def family(request):
    if not REAL_CHECKPOINTS and request.param not in CONFIG_MAPPING:
        pytest.skip("This Transformers version does not have the family.")
    return request.param


def has_indexer(family):
    return hasattr(tiny.config(family).get_text_config(), "indexer_budget")


def get_test_rope_settings(family):
    return [YARN] if has_indexer(family) else [tiny.JORDAN, tiny.CHUNKED]


def build_inputs(family):
    has_tiny_vision_tower = tiny.has_vision(family) and not tiny.is_real(family) and family != "gemma3"
    return tiny.image_inputs(family) if has_tiny_vision_tower else {"input_ids": tiny.tokens()}


def test_type_with_default_settings_matches_upstream(family):
    inputs = build_inputs(family)
    expected = tiny.logits(tiny.load(family), **inputs)
    for name in ["yarn-1M", "mrope-sectioned" if has_indexer(family) else "jordan_stabilized"]:
        model = tiny.load(family, {"rope_type": name})
        assert error(tiny.logits(model, **inputs), expected) < 2e-5
    assert error(model(**inputs).logits, expected) < 2e-5


def test_yarn_1m_with_factor_matches_upstream_yarn(family):
    model, inputs = tiny.load(family), build_inputs(family)
    if hf_rope_ext.describe(model).settings["rope_type"] not in ("default", "yarn"):
        pytest.skip("Upstream yarn would discard this checkpoint's own scaling.")
    expected = tiny.logits(tiny.load(family, config=stock_config(family, YARN | {"rope_type": "yarn"})), **inputs)
    assert error(tiny.logits(model, **inputs), expected) > 0.01
    assert error(tiny.logits(hf_rope_ext.apply(model, YARN), **inputs), expected) < 2e-5


@pytest.mark.parametrize("rope", [tiny.JORDAN, tiny.CHUNKED, tiny.GROUPED], ids=tiny.name_of)
def test_logits_match_reference(family, rope):
    if has_indexer(family):
        with pytest.raises(ValueError, match="does not support the sparse-attention indexer"):
            tiny.load(family, rope)
        return
    upstream, model = tiny.logits(tiny.load(family)), tiny.tune(tiny.load(family, rope))
    actual, learned = tiny.logits(model), hf_rope_ext.jordan_values(model)
    expected = formula_logits(family, rope, tiny.tokens(), CONSECUTIVE_POSITIONS, learned=learned)
    assert error(actual, expected) < 2e-5
    assert error(upstream[:, 16:], expected[:, 16:]) > 0.01
    if rope is not tiny.JORDAN:  # this also checks the reference's pair layout against upstream's
        assert error(actual[:, :16], upstream[:, :16]) < 2e-5


def test_padded_cached_generation_matches_unpadded_uncached(family):
    ids, mask = tiny.tokens(2, 24), torch.ones(2, 24, dtype=torch.long)
    mask[0, :7] = 0
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    options |= {"eos_token_id": None, "use_cache": True} | ({} if has_indexer(family) else {"prefill_chunk_size": 16})
    for rope, cache in zip(get_test_rope_settings(family), ("dynamic", "static"), strict=False):
        model = tiny.tune(tiny.load(family, rope))
        out = model.generate(ids, attention_mask=mask, cache_implementation=cache, disable_compile=True, **options)
        for batch_index, start in enumerate((7, 0)):
            expected = tiny.logits(model, out.sequences[batch_index : batch_index + 1, start:-1], use_cache=False)
            assert error(torch.stack(out.logits, 1)[batch_index], expected[0, -3:]) < 2e-5


def test_packed_documents_are_isolated_or_rejected(family):
    model, ids = tiny.load(family, get_test_rope_settings(family)[0]), tiny.tokens(1)
    packed = {"position_ids": CONSECUTIVE_POSITIONS % 25, "use_cache": False}
    if {"linear_attention", "conv"} & set(getattr(model.config.get_text_config(), "layer_types", None) or ()):
        with pytest.raises(ValueError, match="packs several documents"):
            tiny.logits(model, ids, **packed)
    else:
        assert error(tiny.logits(model, ids, **packed)[:, 25:], tiny.logits(model, ids[:, 25:])) < 2e-5


def test_lora_load_applies_settings_and_unload_restores_them(family, tmp_path):
    lora = LoraConfig(target_modules=r".*self_attn\.(qkv|v)_proj")
    tuned = tiny.tune(get_peft_model(tiny.load(family, get_test_rope_settings(family)[0]), lora))
    tuned.save_pretrained(tmp_path)
    base = tiny.load(family)
    upstream, description = tiny.logits(base), hf_rope_ext.describe(base)
    loaded = PeftModel.from_pretrained(base, tmp_path)
    assert error(tiny.logits(loaded), tiny.logits(tuned)) < 1e-6 < error(upstream, tiny.logits(tuned))
    assert torch.equal(tiny.logits(loaded.unload()), upstream)
    assert hf_rope_ext.describe(base) == description


def test_checkpoint_survives_save_convert_and_export(family, tmp_path):
    def load_saved_model(name):
        return type(model).from_pretrained(tmp_path / name)

    model = tiny.tune(tiny.load(family, get_test_rope_settings(family)[0]))
    model.save_pretrained(tmp_path / "saved")
    base = YARN if has_indexer(family) else {"rope_type": "jordan", "base_rope_type": "yarn-1M", "factor": 16.0}
    convert(tmp_path / "saved", tmp_path / "converted", base)
    assert error(tiny.logits(load_saved_model("converted")), tiny.logits(hf_rope_ext.apply(model, base))) < 1e-6

    options = {"drop_jordan": not has_indexer(family)}
    if model.config.model_type == "phi3" or "checkpoint_scaling" in hf_rope_ext.describe(model).settings:
        with pytest.raises(ValueError, match="Cannot export"):
            export(tmp_path / "converted", tmp_path / "exported", **options)
        return
    export(tmp_path / "converted", tmp_path / "exported", **options)
    assert hf_rope_ext.describe(tmp_path / "exported").settings["rope_type"] == "yarn"
    assert error(tiny.logits(load_saved_model("exported")), tiny.logits(tiny.load(family, YARN))) < 2e-5


@torch.no_grad()
def test_describe_reports_rotary_layers_and_cache_size(family):
    upstream = tiny.load(family)
    description = hf_rope_ext.describe(upstream, get_test_rope_settings(family)[0])
    layers = (getattr(layer, "self_attn", None) for layer in upstream.get_decoder().layers)
    assert description.rotating_layers == tuple(each.layer_idx for each in layers if each and rotates(each))
    cache = upstream(input_ids=tiny.tokens(1, 5), use_cache=True).past_key_values
    keys = (getattr(layer, "keys", None) for layer in cache.layers)
    assert description.memory(5).kv_cache == 2 * sum(each.nbytes for each in keys if each is not None)
    assert hf_rope_ext.describe(upstream).weight_bytes == 4 * upstream.num_parameters()
