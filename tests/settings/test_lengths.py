"""Resolution of the native length and `max_position_embeddings`."""

import copy
import itertools
import pickle

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import hf_rope_ext
from tests import tiny
from tests.measures import error

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
SCALED = [
    {"rope_type": "llama3", **LLAMA3},
    {"rope_type": "linear", "factor": 2.0},
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16},
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "attention_factor": 0.9},
]
QWEN_1M = {"chunk_size": 262_144, "local_size": 8192, "original_max_position_embeddings": 262_144}


def load_llama(rope, rope_scaling=None, **changes):
    config = tiny.config("llama", rope_parameters={"rope_theta": 1e3} | rope, **changes)
    if rope_scaling:
        config.rope_scaling = rope_scaling
    return tiny.load("llama", config=config)


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
@pytest.mark.parametrize(("rope", "factor"), [(tiny.BARE_YARN, 6), (tiny.BARE_YARN | {"factor": 8}, 8)], ids=str)
def test_explicit_max_length_is_preserved(family, rope, factor, tmp_path):
    tiny.load(family, rope, max_position_embeddings=384).save_pretrained(tmp_path)
    text = tiny.auto_class(family).from_pretrained(tmp_path).config.get_text_config()
    assert (text.max_position_embeddings, text.rope_parameters["factor"]) == (384, factor)
    assert text.rope_parameters["original_max_position_embeddings"] == tiny.NATIVE


def test_top_level_native_length_matches_upstream_yarn():
    top_level = {"original_max_position_embeddings": 16}
    expected = tiny.logits(load_llama({"rope_type": "yarn", "factor": 4.0}, **top_level))
    assert error(tiny.logits(load_llama({"rope_type": "yarn", "factor": 4.0})), expected) > 0.05
    assert error(tiny.logits(load_llama({}, tiny.BARE_YARN | {"factor": 4}, **top_level)), expected) < 2e-5


def test_dual_chunk_config_sets_native_length():
    config = tiny.config("qwen2", max_position_embeddings=1_010_000, dual_chunk_attention_config=QWEN_1M)
    assert hf_rope_ext.describe(config, tiny.BARE_YARN).settings["factor"] == 4
    chunked = hf_rope_ext.describe(config, {"rope_type": "dual_chunk"}).settings
    assert [chunked[key] for key in ("original_max_position_embeddings", "chunk_size", "reach")] == [
        262_144,
        253_952,
        262_144,
    ]


@pytest.mark.parametrize("rope_type", ["yarn-1M", "self_extend", "dual_chunk"])
def test_dual_chunk_config_without_native_length_never_uses_the_maximum(rope_type):
    config = tiny.config("qwen2", max_position_embeddings=1024, dual_chunk_attention_config={"local_size": 8})
    with pytest.raises(ValueError, match='Add "original_max_position_embeddings"'):
        config.rope_scaling = {"rope_type": rope_type}
    config.dual_chunk_attention_config["chunk_size"] = 48
    config.rope_scaling = {"rope_type": rope_type}
    assert config.rope_parameters["original_max_position_embeddings"] == 48


def test_factor_disables_per_request_and_survives_type_only_override():
    config = tiny.config("llama", rope_scaling=tiny.BARE_YARN)
    assert config.rope_parameters["per_request"]
    for override in {"factor": 4}, tiny.BARE_YARN:
        config.rope_scaling = override
        assert (config.rope_parameters["factor"], config.rope_parameters["per_request"]) == (4, False)


@pytest.mark.parametrize("scaling", SCALED, ids=tiny.name_of)
def test_default_yarn_matches_scaled_checkpoint_at_native_length(scaling, tmp_path):
    expected = tiny.logits(load_llama(scaling))
    assert error(tiny.logits(load_llama({})), expected) > 0.1
    load_llama(scaling, tiny.BARE_YARN).save_pretrained(tmp_path)
    assert error(tiny.logits(AutoModelForCausalLM.from_pretrained(tmp_path)), expected) < 2e-5


@pytest.mark.parametrize("scaling", SCALED[:2], ids=tiny.name_of)
def test_factor_scales_checkpoint_frequencies(scaling):
    """Uses the YaRN paper's ramp, in the logarithm of a rotary pair's cycle count, as Transformers does."""
    reference = load_llama(scaling)
    omega = reference.model.rotary_emb.inv_freq.double()
    ramp = ((tiny.NATIVE * omega / (2 * torch.pi)).log() / torch.tensor(32.0).log()).clamp(0, 1)
    reference.model.rotary_emb.inv_freq = (omega * (ramp + (1 - ramp) / 4)).float()
    reference.model.rotary_emb.attention_scaling = 1 + 0.1 * torch.tensor(4.0).log()
    assert error(tiny.logits(load_llama(scaling, tiny.BARE_YARN | {"factor": 4})), tiny.logits(reference)) < 2e-5


def test_pre_scaling_native_length_selects_unscaled_frequencies():
    rope = {"factor": 16.0, "original_max_position_embeddings": 16}
    expected = tiny.logits(load_llama({"rope_type": "yarn"} | rope))
    assert error(tiny.logits(load_llama(SCALED[0], tiny.BARE_YARN | rope)), expected) < 2e-5


def test_scaling_overwritten_in_place_is_rejected(tmp_path):
    load_llama(SCALED[1]).save_pretrained(tmp_path)
    for edit in {"rope_type": "yarn-1M"}, {"type": "yarn-1M"}:
        config = AutoConfig.from_pretrained(tmp_path)
        config.rope_parameters.update(edit)
        with pytest.raises(ValueError, match="scaling would be lost"):
            AutoModelForCausalLM.from_pretrained(tmp_path, config=config)


def test_later_override_keeps_explicit_keys_and_derives_others():
    config = tiny.config("llama", rope_scaling=tiny.YARN)
    config.rope_scaling = {"original_max_position_embeddings": 32}
    assert config.rope_parameters["factor"] == tiny.YARN["factor"]
    config.rope_scaling = {"factor": None}
    assert (config.rope_parameters["factor"], config.rope_parameters["per_request"]) == (2**15, True)
    model = tiny.load("llama", {"rope_type": "jordan", "drift_length": 4096})
    assert hf_rope_ext.apply(model, {"learn": ["gamma"]}).config.rope_parameters["drift_length"] == 4096


def get_rope_and_max_length(config):
    text = config.get_text_config()
    return text.rope_parameters, text.max_position_embeddings


YARNS = [tiny.BARE_YARN | keys for keys in ({}, {"factor": 8}, {"per_request": False})]


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
@pytest.mark.parametrize("rope", [*YARNS, {"rope_type": "dual_chunk"}, tiny.JORDAN], ids=str)
def test_result_is_independent_of_edit_order(family, rope):
    directory, longer = tiny.checkpoint(family), {"max_position_embeddings": 4 * tiny.NATIVE}
    expected = get_rope_and_max_length(AutoConfig.from_pretrained(directory, rope_scaling=rope, **longer))
    assert expected[0].get("original_max_position_embeddings", tiny.NATIVE) == tiny.NATIVE
    assert expected[1] == 4 * tiny.NATIVE
    edits = [*longer.items(), ("rope_scaling", rope)]
    for (first, second), on_text in itertools.product(itertools.permutations(edits), [False, True]):
        config = AutoConfig.from_pretrained(directory)
        setattr(config.get_text_config() if on_text else config, *first)
        config = copy.deepcopy(config)
        setattr(config.get_text_config() if on_text else config, *second)
        assert get_rope_and_max_length(config) == expected
    keywords = {"text_config": longer} if tiny.has_vision(family) else longer
    assert get_rope_and_max_length(AutoConfig.from_pretrained(directory, rope_scaling=rope, **keywords)) == expected
    in_place = AutoConfig.from_pretrained(directory, **keywords)
    in_place.get_text_config().rope_parameters.update(rope)
    for model in tiny.load(family, config=in_place), hf_rope_ext.apply(tiny.load(family, **keywords), rope):
        assert get_rope_and_max_length(model.config) == expected


def test_derived_factor_follows_latest_max_length():
    config = tiny.config("llama", rope_scaling=tiny.BARE_YARN)
    for factor in 4, 16, 2:
        config.max_position_embeddings = factor * tiny.NATIVE
        assert config.rope_parameters["factor"] == factor


def test_max_length_raised_first_matches_upstream_yarn():
    config = AutoConfig.from_pretrained(tiny.checkpoint("llama"))
    config.max_position_embeddings = 4 * tiny.NATIVE
    config.rope_scaling = tiny.BARE_YARN
    yarn = {"rope_type": "yarn", "rope_theta": tiny.THETA, "factor": 4.0, "original_max_position_embeddings": 64}
    ids = tiny.tokens(1, 200)
    assert error(tiny.logits(tiny.load("llama", config=config), ids), tiny.logits(load_llama(yarn), ids)) < 2e-5


def test_edit_history_is_not_stored_in_upstream_config():
    edited, built = tiny.config("llama"), tiny.config("llama", max_position_embeddings=256)
    edited.max_position_embeddings = 256
    assert edited == copy.deepcopy(edited) == built and b"hf_rope_ext" not in pickle.dumps(edited)


@pytest.mark.parametrize("rope", [tiny.BARE_YARN, {"rope_type": "dual_chunk"}], ids=tiny.name_of)
def test_native_length_can_be_assigned_after_settings(rope):
    config = tiny.config("llama", rope_scaling=rope)
    config.original_max_position_embeddings = 16
    assert get_rope_and_max_length(config) == get_rope_and_max_length(
        tiny.config("llama", rope_scaling=rope, original_max_position_embeddings=16)
    )
    assert config.rope_parameters["original_max_position_embeddings"] == 16


def test_max_length_raised_under_jordan_does_not_become_native():
    model = hf_rope_ext.apply(
        tiny.load("llama", tiny.JORDAN, max_position_embeddings=256), {"base_rope_type": "yarn-1M"}
    )
    assert model.config.rope_parameters["original_max_position_embeddings"] == tiny.NATIVE


def test_factor_below_checkpoint_factor_is_rejected():
    """OLMo 3 is published with these settings."""
    yarn = {"rope_type": "yarn", "rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 8192}
    layers = {"full_attention": yarn, "sliding_attention": {"rope_type": "default", "rope_theta": 5e5}}
    config, factor_4 = tiny.config("olmo3", max_position_embeddings=65536, rope_parameters=layers), {"factor": 4}
    converted = copy.deepcopy(config)
    converted.rope_scaling = tiny.BARE_YARN
    for candidate, rope in (config, tiny.BARE_YARN), (config, tiny.JORDAN), (converted, {}):
        with pytest.raises(ValueError, match=r"shorten its context.*use factor=32\."):
            hf_rope_ext.describe(candidate, rope | factor_4)
    assert hf_rope_ext.describe(config, tiny.BARE_YARN | {"factor": 32}).max_positions == 4 * 65536
    shorter = tiny.BARE_YARN | factor_4 | {"original_max_position_embeddings": 8192}
    assert hf_rope_ext.describe(config, shorter).max_positions == 32768
    assert (
        hf_rope_ext.describe(config, tiny.BARE_YARN | {"factor": 32, "per_request": True}).settings["min_factor"] == 8
    )


@pytest.mark.parametrize(
    ("family", "maximum", "theta", "native"),
    [
        ("qwen3", 40_960, 1e6, 32_768),
        ("qwen3_moe", 40_960, 1e6, 32_768),
        ("qwen3_moe", 262_144, 1e7, 262_144),
        ("lfm2", 128_000, 1e6, 32_768),
        ("lfm2_moe", 128_000, 1e6, 32_768),
        ("lfm2_moe", 128_000, 5e6, 128_000),
        ("llama", 40_960, 1e6, 40_960),
    ],
)
def test_overstated_config_uses_model_card_length(family, maximum, theta, native):
    config = tiny.config(family, max_position_embeddings=maximum, rope_parameters={"rope_theta": theta})
    for rope in tiny.BARE_YARN, {"rope_type": "dual_chunk"}:
        assert hf_rope_ext.describe(config, rope).settings["original_max_position_embeddings"] == native
    assert hf_rope_ext.describe(config, tiny.JORDAN).max_positions == maximum


def test_saved_settings_keep_their_native_length():
    config = tiny.config("qwen3", max_position_embeddings=40_960, rope_parameters={"rope_theta": 1e6})
    saved = {"rope_type": "yarn-1M", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 40_960}
    for version in 1, 2:
        assert hf_rope_ext.describe(config, saved | {"format_version": version}).settings.items() >= saved.items()


def test_dual_chunk_on_yarn_uses_extended_length_as_native():
    config = tiny.config("llama", max_position_embeddings=1000, rope_parameters=SCALED[2] | {"rope_theta": 1e3})
    assert hf_rope_ext.describe(config, {"rope_type": "dual_chunk"}).settings["native_length"] == 4 * 16


def test_dual_chunk_local_size_defaults_to_vllm_value():
    chunk_config = {"chunk_size": 8192, "original_max_position_embeddings": 8192}
    config = tiny.config("qwen2", max_position_embeddings=65536, dual_chunk_attention_config=chunk_config)
    assert hf_rope_ext.describe(config, {"rope_type": "dual_chunk"}).settings["chunk_size"] == 8192 - 1024


def test_too_small_chunk_size_is_rejected():
    config = tiny.config("llama", max_position_embeddings=8192)
    with pytest.raises(ValueError, match=r"chunk_size=1: .*at least 32"):
        config.rope_scaling = {"rope_type": "dual_chunk", "chunk_size": 1}
