"""Family-specific behaviour: sliding windows, per-layer-type RoPE, layers without RoPE and upstream workarounds."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import hf_rope_ext
from hf_rope_ext.conversion import export
from tests import tiny
from tests.formula import formula_model, stock_config
from tests.measures import error

YARN_4 = {"rope_type": "yarn-1M", "factor": 4.0}
UPSTREAM_YARN_4 = YARN_4 | {"rope_type": "yarn"}
SLIDING_ROPE = {"rope_type": "default", "rope_theta": 100.0}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 16, "long_factor": [2.0] * 16}


def generate_greedy(model, ids, max_new_tokens=4, **options):
    options |= {"output_logits": True, "return_dict_in_generate": True}
    return model.generate(ids, max_new_tokens=max_new_tokens, do_sample=False, **options)


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping=50"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("granitemoehybrid", {"position_embedding_type": "nope"}, "no RoPE.*position_embedding_type"),
        ("olmo_hybrid", {"rope_parameters": {"rope_theta": None}}, "no RoPE.*rope_theta"),
        ("olmo3", {"layer_types": ["sliding_attention"] * 3}, "no RoPE.*no full-attention layer"),
        ("smollm3", {"no_rope_layers": [0, 0, 0]}, "no RoPE"),
        ("phi3", {"rope_parameters": LONGROPE}, "longrope"),
    ],
)
@pytest.mark.parametrize("rope", [tiny.JORDAN | {"rope_theta": 1e4}, tiny.BARE_YARN], ids=tiny.name_of)
def test_unsupported_config_error_names_the_setting(family, changes, reason, rope, tmp_path):
    tiny.config(family, **changes).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=reason):
        AutoConfig.from_pretrained(tmp_path, rope_scaling=rope)


@pytest.mark.parametrize(
    ("family", "reason"),
    [("gemma4", "proportional RoPE"), ("gemma4_text", "proportional RoPE"), ("gemma2", "soft-capping")],
)
def test_unsupported_family_error_gives_the_reason(family, reason, tmp_path):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=reason):
        AutoConfig.from_pretrained(tmp_path, rope_scaling=tiny.JORDAN)


def test_wrapper_uses_family_of_text_config(tmp_path):
    default_rope = {"rope_type": "default", "rope_theta": 1e9}
    AutoModelForImageTextToText.from_config(
        tiny.config("mistral3", model_type="mistral", rope_parameters=default_rope, sliding_window=None)
    ).save_pretrained(tmp_path)
    inputs, config = tiny.image_inputs("mistral3"), AutoConfig.from_pretrained(tmp_path)
    config.text_config.rope_parameters |= UPSTREAM_YARN_4 | {"original_max_position_embeddings": tiny.NATIVE}
    expected = tiny.logits(tiny.load(str(tmp_path), config=config), **inputs)
    assigned = AutoConfig.from_pretrained(tmp_path)
    assigned.rope_scaling = YARN_4
    for options in {"rope_scaling": YARN_4}, {"text_config": {"rope_scaling": YARN_4}}, {"config": assigned}:
        assert error(tiny.logits(tiny.load(str(tmp_path), **options), **inputs), expected) < 2e-5

    AutoConfig.for_model("mistral3", text_config={"model_type": "gemma2"}).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="'gemma2' family"):
        AutoConfig.from_pretrained(tmp_path, rope_scaling=YARN_4)


def test_ministral_query_scale_is_kept_by_every_entry_point(tmp_path):
    expected = tiny.logits(
        tiny.load("ministral3", config=stock_config("ministral3", UPSTREAM_YARN_4 | {"factor": 8.0}))
    )
    unscaled_config = stock_config("ministral3", UPSTREAM_YARN_4 | {"factor": 8.0, "llama_4_scaling_beta": 0.0})
    assert error(tiny.logits(tiny.load("ministral3", config=unscaled_config)), expected) > 0.01

    rope, config = YARN_4 | {"factor": 8.0}, tiny.config("ministral3")
    config.rope_scaling = {"rope_type": "jordan"}
    config.rope_scaling = rope
    tiny.load("ministral3", rope).save_pretrained(tmp_path / "saved")
    get_peft_model(tiny.load("ministral3", rope), LoraConfig(target_modules=["v_proj"])).save_pretrained(
        tmp_path / "lora"
    )
    export(tmp_path / "saved", tmp_path / "exported")
    for model in (
        tiny.load("ministral3", config=config),
        hf_rope_ext.apply(tiny.load("ministral3", tiny.CHUNKED), rope),
        PeftModel.from_pretrained(tiny.load("ministral3"), tmp_path / "lora"),
        *(AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("saved", "exported")),
    ):
        assert error(tiny.logits(model), expected) < 2e-5
    with pytest.raises(ValueError, match="scales its queries"):
        tiny.load("ministral3", {"rope_type": "jordan", "base_rope_type": "default"})
    with pytest.raises(ValueError, match="no such key"):
        tiny.load("llama", YARN_4 | {"llama_4_scaling_beta": 0.1})


@pytest.mark.parametrize(("family", "factor", "native"), [("ministral3", 16, 16384), ("gpt_oss", 32, 4096)])
def test_yarn_checkpoint_is_extended_from_its_own_factor(family, factor, native):
    config = AutoConfig.for_model(family, num_hidden_layers=2)  # Transformers' defaults are the published settings
    checkpoint_parameters = {
        key: value for key, value in config.rope_parameters.items() if "type" not in key and key != "factor"
    }
    checkpoint_parameters.pop("max_position_embeddings", None)
    yarn_settings = hf_rope_ext.describe(config, tiny.BARE_YARN).settings
    assert yarn_settings.items() >= (checkpoint_parameters | {"min_factor": factor, "factor": 2**20 / native}).items()
    dual_chunk_settings = hf_rope_ext.describe(config, {"rope_type": "dual_chunk"}).settings
    assert (
        dual_chunk_settings.items()
        >= (checkpoint_parameters | {"factor": factor, "native_length": factor * native}).items()
    )


@pytest.mark.parametrize("rope", [tiny.JORDAN, tiny.CHUNKED], ids=tiny.name_of)
def test_sink_gradients_match_reference(rope):
    models = tiny.load("gpt_oss", rope), formula_model("gpt_oss", rope, torch.arange(40)[None])
    for model in models:
        model(tiny.tokens()).logits.square().mean().backward()
    for name in "sinks", "q_proj.weight", "k_proj.weight":
        for plugin, reference in zip(*(model.model.layers for model in models), strict=True):
            assert error(plugin.self_attn.get_parameter(name).grad, reference.self_attn.get_parameter(name).grad) < 1e-4


@pytest.mark.parametrize("family", ["olmo3", "gemma3"])
def test_sliding_layer_rope_is_kept_by_every_entry_point(family, tmp_path):
    expected = tiny.load(family, YARN_4).config.get_text_config().rope_parameters
    assert expected["sliding_attention"] == SLIDING_ROPE
    assert expected["full_attention"].items() >= (YARN_4 | {"rope_theta": tiny.THETA}).items()
    nested, assigned = {"full_attention": YARN_4 | {"rope_theta": tiny.THETA}, "sliding_attention": SLIDING_ROPE}, []
    for rope in YARN_4, nested:
        assigned.append(tiny.config(family))
        assigned[-1].get_text_config().rope_parameters = rope
    applied = hf_rope_ext.apply(tiny.load(family, tiny.JORDAN), YARN_4).config
    applied.save_pretrained(tmp_path)
    for config in *assigned, applied, tiny.config(family, rope_parameters=nested), AutoConfig.from_pretrained(tmp_path):
        assert config.get_text_config().rope_parameters == expected

    for sliding in YARN_4, SLIDING_ROPE | {"rope_theta": 5.0}:
        with pytest.raises(ValueError, match="keep their own RoPE"):
            tiny.load(family, nested | {"sliding_attention": sliding})
    for edit in {"sliding_attention": YARN_4}, YARN_4:
        config = tiny.config(family)
        config.get_text_config().rope_parameters.update(edit)
        with pytest.raises(ValueError, match="keep their own RoPE"):
            tiny.load(family, config=config)


def test_gemma_legacy_config_keeps_linear_scaling(tmp_path):
    checkpoint_directory = shutil.copytree(tiny.checkpoint("gemma3"), tmp_path / "published")
    saved = json.loads((checkpoint_directory / "config.json").read_text())
    del saved["text_config"]["rope_parameters"]
    saved["text_config"] |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 100.0}
    (checkpoint_directory / "config.json").write_text(json.dumps(saved))
    expected = tiny.logits(AutoModelForCausalLM.from_pretrained(checkpoint_directory))
    for name in "yarn-1M", "jordan", "dual_chunk":
        model = AutoModelForCausalLM.from_pretrained(checkpoint_directory, rope_scaling={"rope_type": name})
        assert error(tiny.logits(model), expected) < 2e-5
    export(checkpoint_directory, tmp_path / "exported", {"rope_type": "jordan"})
    assert torch.equal(tiny.logits(AutoModelForCausalLM.from_pretrained(tmp_path / "exported")), expected)
    with pytest.raises(ValueError, match="Cannot export"):
        export(checkpoint_directory, tmp_path / "extended", YARN_4)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_gemma_images_support_yarn_and_reject_jordan(cache, monkeypatch):
    monkeypatch.setattr("hf_rope_ext.modeling.chunking._CPU_CHUNK_SIZE", 7)  # it would split the image
    inputs = tiny.image_inputs("gemma3") | {"cache_implementation": cache, "disable_compile": True}
    ids = inputs.pop("input_ids")
    models = tiny.load("gemma3", config=stock_config("gemma3", UPSTREAM_YARN_4)), tiny.load("gemma3", YARN_4)
    expected, actual = (torch.stack(generate_greedy(model, ids, **inputs).logits) for model in models)
    assert error(actual, expected) < 2e-5
    with pytest.raises(ValueError, match="tokens of an image"):
        generate_greedy(tiny.load("gemma3", tiny.JORDAN), ids, **inputs)


@pytest.mark.parametrize("family", ["phi3", "gemma3", "lfm2", "qwen4"])
@pytest.mark.parametrize("length", [62, 70])
def test_long_request_on_reused_cache_gets_larger_factor(family, length):
    if family not in CONFIG_MAPPING:
        pytest.skip("This Transformers version does not have the family.")
    model, ids = tiny.load(family, tiny.BARE_YARN), tiny.tokens(1, length)
    short_output = generate_greedy(model, ids[:, :20], 1)
    out = generate_greedy(model, ids, 6, prefill_chunk_size=32, past_key_values=short_output.past_key_values)
    upstream = tiny.load(family, config=stock_config(family, UPSTREAM_YARN_4 | {"factor": 2.0}))
    assert error(torch.stack(out.logits[3:], 1), tiny.logits(upstream, out.sequences[:, :-1])[:, -3:]) < 2e-5


def test_phi_constructor_error_gives_the_workaround():
    with pytest.raises(ValueError, match=r"assign config\.rope_parameters"):
        tiny.config("phi3", rope_parameters=YARN_4)
    config = tiny.config("phi3")
    config.rope_parameters = YARN_4
    assert torch.equal(tiny.logits(tiny.load("phi3", config=config)), tiny.logits(tiny.load("phi3", YARN_4)))


@torch.no_grad()
def test_adjacent_pairs_stay_adjacent_in_the_cache():
    upstream, plugin = (tiny.load("glm4", rope)(tiny.tokens()).past_key_values for rope in (None, tiny.JORDAN))
    assert error(plugin.layers[0].keys, upstream.layers[0].keys) < 2e-5
