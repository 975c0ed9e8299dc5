import math

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM, GemmaConfig, GPT2Config

import hf_rope_ext
from tests import tiny


def build_config(*overrides, family=tiny.HYBRID, **changes):
    config = tiny.config(family, **changes)
    for override in overrides:
        config.rope_scaling = override
    return config


@pytest.mark.parametrize(
    ("rope", "message"),
    [
        ({"rope_type": "yarn-1M", "factr": 4}, "factr=4.*Did you mean 'factor'"),
        ({"rope_type": "jordan_stabilised"}, "Did you mean 'jordan_stabilized'"),
        ({"rope_typ": "jordan"}, 'under "rope_type"'),
        ({"rope_type": "default", "base_rope_type": "yarn-1M"}, 'under "rope_type"'),
        ("jordan", "must be a dict"),
        ({"rope_type": "jordan", "type": "yarn-1M"}, "contradicts"),
        ({"rope_type": "yarn-1M", "factor": 0.5}, "factor=0.5.*at least 1"),
        ({"rope_type": "yarn-1M", "factor": "4"}, "without quotes"),
        ({"rope_type": "yarn-1M", "gamma": 0.1}, "base_rope_type='yarn-1M'"),
        ({"rope_type": "yarn-1M", "mscale": 1.0}, "YaRN ignores it"),
        ({"rope_type": "yarn-1M", "beta_fast": 0.5}, "beta_slow"),
        ({"rope_type": "yarn-1M", "per_request": True, "attention_factor": 1.2}, "per_request derives"),
        ({"rope_type": "jordan", "factor": 4}, "set base_rope_type"),
        ({"rope_type": "jordan", "base_rope_type": "dynamic", "factor": 2}, "change mid-sequence"),
        ({"rope_type": "jordan", "base_rope_type": "yarn"}, "also needs factor"),
        ({"rope_type": "jordan", "gamma": -0.1}, "gamma=-0.1.*at least 0"),
        ({"rope_type": "jordan", "eta": math.nan}, "eta=nan.*finite"),
        ({"rope_type": "jordan", "eta": [0.1, 0.2]}, "a list of 4"),
        ({"rope_type": "jordan", "scaled": "false"}, "true or false"),
        ({"rope_type": "jordan", "learn": "gamma"}, "expected a list"),
        ({"rope_type": "jordan", "length_scale": 0}, "length_scale=0"),
        ({"rope_type": "jordan", "partial_rotary_factor": 6 / 64}, "multiple of 4"),
        ({"rope_type": "jordan", "format_version": 4}, "Upgrade hf-rope-ext"),
        ({"rope_type": "jordan", "drift": 0}, "drift=0"),
        ({"rope_type": "yarn-1M", "factor": 1e38}, "factor=1e.38.*at most"),
        ({"rope_type": "yarn-1M", "factor": 4, "attention_factor": 1e20}, "attention_factor=1e.20.*at most"),
        ({"rope_type": "dual_chunk", "chunk_size": 48}, "chunk_size < reach ≤ 64"),
        ({"rope_type": "dual_chunk", "gamma": 0.1}, "use jordan.*does not combine with dual_chunk"),
        ({"rope_type": "dual_chunk", "base_rope_type": "yarn-1M"}, "one set of frequencies"),
        ({"rope_type": "jordan", "reach": 32}, "use dual_chunk"),
        ({"rope_type": "mrope-sectioned", "mrope_section": [3, 3, 3]}, "sum to 8"),
        ({"rope_type": "mrope-sectioned", "mrope_section": [2, 3, 3]}, r"would give \[3, 3, 2\]"),
        ({"full_attention": tiny.YARN, "linear_attention": tiny.YARN}, "only full_attention"),
    ],
    ids=str,
)
def test_invalid_settings_error_names_key_and_remedy(rope, message):
    with pytest.raises(ValueError, match=message):
        AutoConfig.from_pretrained(tiny.checkpoint(tiny.HYBRID), rope_scaling=rope)
    config = build_config(tiny.STABILIZED)
    before = config.to_dict()
    with pytest.raises(ValueError, match="rope_scaling"):
        config.rope_scaling = rope
    assert config.to_dict() == before


ARBITRARY_VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=3), st.lists, max_leaves=4
)
KEYS = ["gamma", "learn", "factor", "base_rope_type", "mrope_section", "rope_theta", "partial_rotary_factor", "type"]


@given(st.sampled_from(tiny.ALL_TYPES), st.sampled_from(KEYS), ARBITRARY_VALUES)
def test_arbitrary_value_is_accepted_or_raises_value_error(rope, key, value):
    try:
        config = build_config(rope | {key: value})
    except ValueError as exception:
        assert "rope_scaling" in str(exception)
    else:
        assert config.rope_parameters["rope_type"] == rope["rope_type"]


OVERRIDES = [*tiny.ALL_TYPES, tiny.JORDAN | {"base_rope_type": "yarn", "factor": 2}, tiny.BARE_YARN]


@given(st.lists(st.sampled_from(OVERRIDES), min_size=1, max_size=4))
def test_resolution_is_idempotent(overrides):
    assume(tiny.BARE_YARN not in overrides or not (tiny.CHUNKED in overrides or tiny.GROUPED in overrides))
    once = build_config(*overrides)
    for again in build_config(*overrides, overrides[-1]), build_config(*overrides, dict(once.rope_parameters)):
        assert again.to_dict() == once.to_dict()
    assert type(once).from_dict(once.to_dict()).to_dict() == once.to_dict()
    assert once.rope_parameters["rope_theta"] == tiny.THETA


def test_checkpoint_type_becomes_base_type():
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 32}
    jordan = build_config(tiny.JORDAN, family="llama", rope_parameters=dict(yarn)).rope_parameters
    assert (jordan["base_rope_type"], jordan["factor"]) == ("yarn", 2)
    assert (
        build_config(tiny.BARE_YARN, family="llama", rope_parameters=dict(yarn)).rope_parameters["factor"] == 2**20 / 32
    )
    assert build_config(tiny.YARN, tiny.JORDAN).rope_parameters["base_rope_type"] == "yarn-1M"


def test_reverting_to_upstream_type_keeps_layout():
    config = build_config(tiny.YARN, {"rope_type": "default"})
    assert config.to_dict() == tiny.config(tiny.HYBRID).to_dict()


def test_partial_factor_ignored_upstream_stays_ignored():
    assert (
        build_config(tiny.JORDAN, family="llama", partial_rotary_factor=0.5).rope_parameters["partial_rotary_factor"]
        == 1
    )


def test_unsupported_family_is_rejected_by_name(tmp_path):
    GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="'gpt2' family"):
        AutoModelForCausalLM.from_pretrained(tmp_path, rope_scaling=tiny.JORDAN)
    with pytest.raises(ValueError, match="'gemma' family"):
        GemmaConfig(rope_parameters=tiny.YARN)
    config = GemmaConfig(hidden_size=16, num_attention_heads=8, num_hidden_layers=1, intermediate_size=8)
    model = AutoModelForCausalLM.from_config(config)
    with pytest.raises(ValueError, match="'gemma' family"):
        hf_rope_ext.apply(model, tiny.YARN)
    config.rope_parameters = dict(tiny.YARN)
    with pytest.raises(ValueError, match="'gemma' family"):
        AutoModelForCausalLM.from_config(config)
