"""A `max_position_embeddings` that may have been raised in config.json is never used as the native length."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tests import tiny
from tests.cli.commands import run_cli, run_cli_error
from tests.config.test_overrides import copy_and_edit_checkpoint

NATIVE_KEY = "original_max_position_embeddings"
YARN_4 = tiny.BARE_YARN | {"factor": 4}
ROPES = [tiny.BARE_YARN, YARN_4, {"rope_type": "self_extend"}, {"rope_type": "dual_chunk"}]
ROPES += [tiny.JORDAN | {"base_rope_type": base, "factor": 4} for base in ("yarn", "yarn-1M")]
EDITS = {
    "beside": lambda top, text, rope: text.update(rope_scaling=rope),
    "top_level": lambda top, text, rope: top.update(rope_scaling=rope),
    "in_place": lambda top, text, rope: text["rope_parameters"].update(rope),
}


def save_edited_config(config, directory, edit):
    config.save_pretrained(directory)
    saved = json.loads((directory / "config.json").read_text())
    edit(saved, text := saved.get("text_config", saved))
    text["max_position_embeddings"] *= 4
    (directory / "config.json").write_text(json.dumps(saved))
    return directory


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_settings_in_file_require_native_length(family, edit, tmp_path):
    for rope in ROPES:
        save_edited_config(tiny.config(family), tmp_path, lambda *levels, rope=rope: EDITS[edit](*levels, rope))
        with pytest.raises(ValueError, match=f'max_position_embeddings=256 .* Add "{NATIVE_KEY}"'):
            AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("rope", ROPES[:4], ids=str)
def test_stated_native_length_gives_same_logits_as_keyword(rope, tmp_path):
    fields = {"rope_scaling": rope | {NATIVE_KEY: tiny.NATIVE}, "max_position_embeddings": 256}
    directory = copy_and_edit_checkpoint("llama", tmp_path / "edited", lambda top, text: top.update(fields))
    model, ids = AutoModelForCausalLM.from_pretrained(directory), tiny.tokens(1, 200)
    assert torch.equal(tiny.logits(model, ids), tiny.logits(tiny.load("llama", rope), ids))


@pytest.mark.parametrize(
    "fields",
    [
        {NATIVE_KEY: tiny.NATIVE},
        {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e3, "factor": 4.0, NATIVE_KEY: 16}},
        {"rope_scaling": YARN_4 | {"factor": 1}},
        {"rope_scaling": {"rope_type": "dual_chunk"}},
    ],
    ids=str,
)
def test_native_length_recorded_elsewhere_in_file_is_used(fields, tmp_path):
    rope = {"rope_type": "self_extend"}
    save_edited_config(tiny.config("llama", **fields), tmp_path, lambda top, text: top.update(rope_scaling=rope))
    parameters = AutoConfig.from_pretrained(tmp_path).rope_parameters
    assert parameters.get("native_length", parameters[NATIVE_KEY]) == tiny.NATIVE


def test_saved_jordan_settings_extend_by_keyword_but_not_by_ambiguous_edit(tmp_path):
    config, rope = tiny.config("llama", rope_scaling=tiny.JORDAN), {"base_rope_type": "yarn-1M"}
    config.save_pretrained(tmp_path)
    assert AutoConfig.from_pretrained(tmp_path, rope_scaling=rope).rope_parameters[NATIVE_KEY] == tiny.NATIVE
    for key in "rope_scaling", "rope_parameters":
        save_edited_config(config, tmp_path, lambda top, text, key=key: top[key].update(rope))
        with pytest.raises(ValueError, match=f'Add "{NATIVE_KEY}"'):
            AutoConfig.from_pretrained(tmp_path)


def test_raised_maximum_does_not_drop_linear_scaling(tmp_path):
    config = tiny.config("llama", rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 1e3})
    save_edited_config(config, tmp_path, lambda top, text: top.update(rope_scaling=YARN_4 | {NATIVE_KEY: tiny.NATIVE}))
    with pytest.raises(ValueError, match="restore the original max_position_embeddings"):
        AutoConfig.from_pretrained(tmp_path)


def save_edited_checkpoint(family, directory, rope, edit="beside"):
    def edit_config(top, text):
        EDITS[edit](top, text, rope)
        text["max_position_embeddings"] *= 4

    return copy_and_edit_checkpoint(family, directory, edit_config)


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_keyword_resolves_ambiguous_file(family, edit, tmp_path):
    rope, ids = {"rope_type": "dual_chunk"}, tiny.tokens(1, 80)
    directory = save_edited_checkpoint(family, tmp_path / "edited", rope, edit)
    for override, expected_rope in (rope | {NATIVE_KEY: tiny.NATIVE}, rope), ({"rope_type": "default"}, None):
        model = tiny.auto_class(family).from_pretrained(directory, rope_scaling=override)
        assert torch.equal(tiny.logits(model, ids), tiny.logits(tiny.load(family, expected_rope), ids))
        assert "_rope_overrides" not in model.config.to_json_string()
    with pytest.raises(ValueError, match=r"in config\.json"):
        AutoConfig.from_pretrained(directory, rope_scaling={"rope_type": "self_extend"})
    with pytest.raises(ValueError, match=r"in config\.json"):
        type(model.config).from_dict(json.loads((directory / "config.json").read_text()))
    tiny.tokenizer().save_pretrained(directory)
    assert AutoTokenizer.from_pretrained(directory)("a").input_ids


def test_convert_override_resolves_ambiguous_file(tmp_path):
    rope, output_directory = {"rope_type": "dual_chunk"}, tmp_path / "output"
    directory = save_edited_checkpoint("llama", tmp_path / "edited", rope)
    assert "config.json" in run_cli_error("convert", directory, output_directory, "--rope", rope)
    run_cli("convert", directory, output_directory, "--rope", rope | {NATIVE_KEY: tiny.NATIVE})
    assert AutoConfig.from_pretrained(output_directory).rope_parameters[NATIVE_KEY] == tiny.NATIVE


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_keyword_on_edited_file_requires_native_length(family, tmp_path):
    directory = save_edited_checkpoint(family, tmp_path / "edited", tiny.JORDAN)
    with pytest.raises(ValueError, match=f'Add "{NATIVE_KEY}"'):
        AutoConfig.from_pretrained(directory, rope_scaling={"base_rope_type": "yarn-1M"})


def test_default_base_type_replaces_per_request_yarn():
    config, rope = tiny.config("llama", rope_scaling=tiny.BARE_YARN), {"rope_type": "self_extend"}
    with pytest.raises(ValueError, match='add "base_rope_type": "default"'):
        config.rope_scaling = rope
    config.rope_scaling = rope | {"base_rope_type": "default"}
    assert config.rope_parameters == tiny.config("llama", rope_scaling=rope).rope_parameters
