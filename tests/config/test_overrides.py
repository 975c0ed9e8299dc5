"""Every way to override the settings gives the same model, also after saving and reloading."""

import copy
import json
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, pipeline

import hf_rope_ext
from tests import tiny


def copy_and_edit_checkpoint(family, directory, edit):
    shutil.copytree(tiny.checkpoint(family), directory)
    config = json.loads((directory / "config.json").read_text())
    edit(config, config.get("text_config", config))
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def load_by_keyword(family, rope, _):
    return tiny.load(family, rope_parameters=rope)


def load_with_theta(family, rope, _):
    return tiny.load(family, rope | {"rope_theta": tiny.THETA})


def load_per_layer_type(family, rope, _):
    return tiny.load(family, {"full_attention": rope})


def load_legacy_spelling(family, rope, _):
    rope = dict(rope)
    return tiny.load(family, {"type": rope.pop("rope_type").upper().replace("-", "_"), **rope})


def load_with_auto_config(family, rope, _):
    return tiny.load(family, config=AutoConfig.from_pretrained(tiny.checkpoint(family), rope_scaling=rope))


def make_config_edit_loader(change):
    def loader(family, rope, _):
        config = AutoConfig.from_pretrained(tiny.checkpoint(family))
        change(config, config.get_text_config(), dict(rope))
        return tiny.load(family, config=config)

    return loader


def make_file_edit_loader(change):
    def loader(family, rope, directory):
        if rope is tiny.YARN:
            rope = rope | {"original_max_position_embeddings": tiny.NATIVE}
        return tiny.auto_class(family).from_pretrained(
            copy_and_edit_checkpoint(family, directory, lambda *c: change(*c, rope))
        )

    return loader


def load_and_apply(family, rope, _):
    return hf_rope_ext.apply(tiny.load(family), rope)


def construct_model(family, rope, _):
    upstream = tiny.load(family)
    model = type(upstream)(tiny.config(family, rope_scaling=rope)).eval()
    model.load_state_dict(upstream.state_dict(), strict=False)
    return model


LOADERS = {
    "keyword": load_by_keyword,
    "with_theta": load_with_theta,
    "per_layer_type": load_per_layer_type,
    "legacy_spelling": load_legacy_spelling,
    "auto_config": load_with_auto_config,
    "applied": load_and_apply,
    "constructed": construct_model,
    "assigned": make_config_edit_loader(lambda top, text, rope: setattr(top, "rope_scaling", rope)),
    "assigned_to_text": make_config_edit_loader(lambda top, text, rope: setattr(text, "rope_parameters", rope)),
    "updated": make_config_edit_loader(lambda top, text, rope: top.update({"rope_scaling": rope})),
    "in_place": make_config_edit_loader(lambda top, text, rope: text.rope_parameters.update(rope)),
    "old_key": make_config_edit_loader(
        lambda top, text, rope: text.rope_parameters.update(type=rope.pop("rope_type"), **rope)
    ),
    "file_beside": make_file_edit_loader(lambda top, text, rope: text.update(rope_scaling=rope)),
    "file_top_level": make_file_edit_loader(lambda top, text, rope: top.update(rope_scaling=rope)),
    "file_in_place": make_file_edit_loader(lambda top, text, rope: text["rope_parameters"].update(rope)),
}


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize(
    ("family", "rope"),
    [("qwen3_5", tiny.YARN), ("qwen3_5", tiny.JORDAN), (tiny.HYBRID, tiny.YARN), ("qwen2_5_vl", tiny.JORDAN)],
    ids=tiny.name_of,
)
def test_all_override_paths_give_same_model(loader, family, rope, tmp_path):
    before = dict(rope)
    expected, model = tiny.load(family, rope), LOADERS[loader](family, rope, tmp_path / "edited")
    assert rope == before
    model.save_pretrained(tmp_path / "saved")
    for candidate in model, tiny.auto_class(family).from_pretrained(tmp_path / "saved"):
        text, upstream = candidate.config.get_text_config(), tiny.config(family).get_text_config().rope_parameters
        assert text.rope_parameters.items() >= (upstream | rope).items()
        assert text.rope_parameters == expected.config.get_text_config().rope_parameters
        assert text.max_position_embeddings == (2**20 if rope is tiny.YARN else tiny.NATIVE)
        assert torch.equal(tiny.logits(candidate), tiny.logits(expected))


def test_text_class_reads_top_level_setting_of_vision_checkpoint(tmp_path):
    from transformers import Qwen3_5ForCausalLM

    directory = copy_and_edit_checkpoint(
        "qwen3_5", tmp_path / "edited", lambda top, text: top.update(rope_scaling=tiny.JORDAN)
    )
    expected = tiny.logits(tiny.load("qwen3_5", tiny.JORDAN))
    for model in (
        Qwen3_5ForCausalLM.from_pretrained(directory),
        AutoModelForCausalLM.from_pretrained(directory),
        Qwen3_5ForCausalLM.from_pretrained(tiny.checkpoint("qwen3_5"), rope_scaling=tiny.JORDAN),
        tiny.load("qwen3_5", text_config={"rope_parameters": tiny.JORDAN}),
    ):
        assert torch.equal(tiny.logits(model), expected)


def test_pipeline_applies_rope_scaling():
    generator = pipeline(
        "text-generation",
        tiny.checkpoint("llama"),
        tokenizer=tiny.tokenizer(),
        model_kwargs={"rope_scaling": tiny.JORDAN},
    )
    assert torch.equal(tiny.logits(generator.model), tiny.logits(tiny.load("llama", tiny.JORDAN)))
    assert len(generator("hello", max_new_tokens=3, min_new_tokens=3)[0]["generated_text"]) > 5


def test_raised_max_length_does_not_become_native_length():
    assert tiny.load(rope=tiny.BARE_YARN, max_position_embeddings=2**20).config.rope_parameters["factor"] == 2**14
    config = tiny.config("llama", max_position_embeddings=2**20)
    with pytest.raises(ValueError, match="original_max_position_embeddings"):
        config.rope_scaling = tiny.BARE_YARN


def test_config_file_with_overwritten_settings_is_rejected(tmp_path):
    directory = copy_and_edit_checkpoint(
        "llama", tmp_path / "edited", lambda top, text: top.update(rope_parameters=tiny.YARN)
    )
    with pytest.raises(ValueError, match="no rope_theta"):
        AutoModelForCausalLM.from_pretrained(directory)


@pytest.mark.parametrize("rope", [None, tiny.JORDAN], ids=tiny.name_of)
@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_edit_after_loading_blocks_forward_and_save(family, rope, tmp_path):
    model = tiny.load(family, rope)
    model.config.rope_scaling = tiny.YARN
    for use in model, model.generate, copy.deepcopy(model), lambda _: model.save_pretrained(tmp_path):
        with pytest.raises(ValueError, match=r"hf_rope_ext\.apply"):
            use(tiny.tokens())
    assert not list(tmp_path.iterdir())
    hf_rope_ext.apply(model, tiny.YARN).save_pretrained(tmp_path)
    reloaded = tiny.auto_class(family).from_pretrained(tmp_path)
    assert torch.equal(tiny.logits(reloaded), tiny.logits(model))
    assert torch.equal(tiny.logits(reloaded), tiny.logits(tiny.load(family, tiny.YARN)))


@pytest.mark.parametrize(
    "edit",
    [
        lambda config: config.rope_parameters.update(factor=2),
        lambda config: setattr(config, "rope_scaling", None),
        lambda config: setattr(config, "sliding_window", 8),
        lambda config: setattr(config, "rope_theta", 100.0),
        lambda config: setattr(config, "original_max_position_embeddings", 16),
    ],
)
def test_related_field_edits_after_loading_are_rejected(edit):
    model = tiny.load("mistral", tiny.YARN)
    model.config.use_cache, model.config.max_position_embeddings = False, 4096
    tiny.logits(model)
    edit(model.config)
    with pytest.raises(ValueError, match="edited after loading"):
        tiny.logits(model)


def test_in_place_edit_of_sliding_layer_settings_is_rejected(tmp_path):
    model = tiny.load("olmo3", tiny.YARN)
    tiny.logits(model)
    model.save_pretrained(tmp_path)
    model.config.rope_parameters["sliding_attention"]["rope_theta"] = 50.0
    for use in lambda: tiny.logits(model), lambda: model.save_pretrained(tmp_path):
        with pytest.raises(ValueError, match=r"sliding_attention.* was edited after loading"):
            use()


def test_upstream_rotary_module_built_from_plugin_config_runs():
    upstream_yarn = {"rope_type": "yarn", "rope_theta": tiny.THETA, "factor": 4.0}
    configs = (
        tiny.config("llama", rope_scaling=tiny.BARE_YARN | {"factor": 4}),
        tiny.config("llama", rope_parameters=upstream_yarn),
    )
    rotary_class = type(tiny.load("llama").model.rotary_emb)
    torch.testing.assert_close(*(rotary_class(config)(torch.zeros(1), torch.arange(8)[None]) for config in configs))


def test_config_can_be_edited_between_model_builds():
    config = tiny.config("llama")
    upstream = AutoModelForCausalLM.from_config(config)
    expected = tiny.logits(upstream)
    config.rope_scaling = tiny.YARN
    plugin_model = AutoModelForCausalLM.from_config(config)
    plugin_model.load_state_dict(upstream.state_dict())
    assert torch.equal(tiny.logits(upstream), expected) and not torch.allclose(
        tiny.logits(plugin_model), expected, atol=0.1
    )


@pytest.mark.parametrize("rope", [tiny.JORDAN, tiny.YARN], ids=tiny.name_of)
def test_duplicated_transformers_4_settings_load(rope, tmp_path):
    def duplicate_settings(top, text):
        old = {"type": "default", "rope_type": "default", "mrope_section": text.pop("rope_parameters")["mrope_section"]}
        for level in top, text:
            level.update(rope_scaling=old, rope_theta=tiny.THETA, max_position_embeddings=tiny.NATIVE)

    auto = tiny.auto_class("qwen2_5_vl")
    model = auto.from_pretrained(
        copy_and_edit_checkpoint("qwen2_5_vl", tmp_path / "old", duplicate_settings), rope_scaling=rope
    )
    assert torch.equal(tiny.logits(model), tiny.logits(tiny.load("qwen2_5_vl", rope)))
    tiny.tune(model).save_pretrained(tmp_path / "saved")
    assert torch.equal(tiny.logits(auto.from_pretrained(tmp_path / "saved")), tiny.logits(model))
    # Format 1 left the stale copy in the file.
    config = json.loads((tmp_path / "saved/config.json").read_text())
    config["rope_parameters"] = tiny.config("qwen2_5_vl").text_config.rope_parameters
    (tmp_path / "saved/config.json").write_text(json.dumps(config))
    assert torch.equal(tiny.logits(auto.from_pretrained(tmp_path / "saved")), tiny.logits(model))


def test_config_file_with_byte_order_mark_loads(tmp_path):
    file = (
        copy_and_edit_checkpoint("llama", tmp_path / "edited", lambda top, text: top.update(rope_scaling=tiny.JORDAN))
        / "config.json"
    )
    file.write_text(file.read_text(), encoding="utf-8-sig")
    expected = tiny.logits(tiny.load("llama", tiny.JORDAN))
    assert torch.equal(tiny.logits(AutoModelForCausalLM.from_pretrained(file.parent)), expected)


def test_in_place_edit_is_resolved_on_save(tmp_path):
    config = tiny.config("llama")
    config.rope_parameters.update(type="yarn-1M")
    config.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert (saved["rope_parameters"]["rope_type"], saved["max_position_embeddings"]) == ("yarn-1M", 2**20)


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_saved_config_has_import_guard_for_transformers_4(family, tmp_path):
    def edit_and_reload(edit):
        tiny.config(family, rope_scaling=tiny.YARN | {"factor": 2}).save_pretrained(tmp_path)
        saved = json.loads((tmp_path / "config.json").read_text())
        assert saved.get("text_config", saved)["rope_scaling"]["rope_type"] == "yarn-1M"
        edit(saved.get("text_config", saved))
        (tmp_path / "config.json").write_text(json.dumps(saved))
        return AutoConfig.from_pretrained(tmp_path).get_text_config()

    assert edit_and_reload(lambda text: text.update(max_position_embeddings=100)).max_position_embeddings == 100
    assert edit_and_reload(lambda text: text["rope_scaling"].update(factor=8)).rope_parameters["factor"] == 8
    assert (
        edit_and_reload(lambda text: text["rope_scaling"].update(rope_type="jordan")).rope_parameters["rope_type"]
        == "jordan"
    )


@pytest.mark.parametrize("misplaced", [{"rope_theta": 50.0}, {"partial_rotary_factor": 0.5}], ids=str)
def test_key_outside_rope_scaling_is_rejected(misplaced, tmp_path):
    tiny.config("qwen3_5", rope_scaling=tiny.YARN).save_pretrained(tmp_path)
    for directory, overrides in (
        (tmp_path, misplaced),
        (tiny.checkpoint("qwen3_5"), misplaced | {"rope_scaling": tiny.YARN}),
    ):
        for keywords in overrides, {"text_config": overrides}:
            with pytest.raises(ValueError, match="Move it into rope_scaling"):
                AutoConfig.from_pretrained(directory, **keywords)
