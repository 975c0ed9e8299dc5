"""Overrides at load time, and config edits at training time, either take effect or raise."""

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel, get_peft_model, get_peft_model_state_dict
from transformers import AutoConfig, AutoModelForCausalLM

import hf_rope_ext
from tests import tiny
from tests.adapters.test_adapters import create_lora_config
from tests.cli.commands import run_cli_json, save_model
from tests.measures import error
from tests.training.runs import create_trainer

AUTO_CLASSES = [AutoModelForCausalLM, AutoPeftModelForCausalLM]
DEFAULT_ROPE = {"rope_type": "default", "rope_theta": tiny.THETA}
UPSTREAM_YARN = DEFAULT_ROPE | {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": tiny.NATIVE}
YARN_2X, YARN_8X = ({"rope_type": "yarn-1M", "factor": factor} for factor in (2, 8))


def save_adapter(base, directory, **options):
    model = tiny.tune(
        get_peft_model(AutoModelForCausalLM.from_pretrained(base, **options), create_lora_config())
    ).eval()
    return save_model(model, directory), tiny.logits(model)


@pytest.mark.parametrize("auto", AUTO_CLASSES)
@pytest.mark.parametrize(
    ("base_rope", "rope", "override"),
    [
        (None, YARN_8X, DEFAULT_ROPE),
        (UPSTREAM_YARN, YARN_8X, UPSTREAM_YARN),
        (UPSTREAM_YARN, tiny.JORDAN, UPSTREAM_YARN),
        (UPSTREAM_YARN, YARN_8X, DEFAULT_ROPE),
        (YARN_2X, YARN_8X, YARN_2X),
        (YARN_2X, YARN_8X, {"factor": 2}),
        (YARN_2X, YARN_8X, DEFAULT_ROPE),
    ],
)
def test_override_conflicts_even_if_equal_to_base_settings(auto, base_rope, rope, override, tmp_path):
    base = save_model(tiny.load("llama", base_rope), tmp_path / "base")
    directory, expected = save_adapter(base, tmp_path / "adapter", rope_scaling=rope)
    with pytest.raises(ValueError, match="conflict"):
        auto.from_pretrained(directory, rope_scaling=override)
    for options in {}, {"rope_scaling": rope}, {"rope_scaling": {"rope_type": rope["rope_type"]}}:
        assert torch.equal(tiny.logits(auto.from_pretrained(directory, **options)), expected)


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    ("base_rope", "assigned"), [(None, DEFAULT_ROPE), (UPSTREAM_YARN, UPSTREAM_YARN), (UPSTREAM_YARN, DEFAULT_ROPE)]
)
def test_assigned_upstream_type_conflicts_with_adapter(key, base_rope, assigned, tmp_path):
    base = save_model(tiny.load("llama", base_rope), tmp_path / "base")
    directory, expected = save_adapter(base, tmp_path / "adapter", rope_scaling=YARN_8X)
    config = AutoConfig.from_pretrained(base)

    def load():
        return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, config=config), directory)

    assert torch.equal(tiny.logits(load()), expected)
    setattr(config, key, dict(assigned))
    with pytest.raises(ValueError, match="conflict"):
        load()


def test_in_place_rope_parameters_edit_conflicts_with_adapter(tmp_path):
    directory, _ = save_adapter(tiny.checkpoint("llama"), tmp_path, rope_scaling=tiny.JORDAN)
    config = AutoConfig.from_pretrained(tiny.checkpoint("llama"), rope_scaling={"rope_type": "jordan"})
    config.rope_parameters["alibi"] = True
    with pytest.raises(ValueError, match="conflict"):
        PeftModel.from_pretrained(tiny.load("llama", config=config), directory)


@pytest.mark.parametrize("auto", AUTO_CLASSES)
@pytest.mark.parametrize("rope", [tiny.JORDAN, YARN_8X, {"rope_type": "dual_chunk"}], ids=tiny.name_of)
def test_max_length_is_restored_or_overridden(auto, rope, tmp_path):
    directory, expected = save_adapter(
        tiny.checkpoint("llama"), tmp_path, rope_scaling=rope, max_position_embeddings=300
    )
    for length, options in (300, {}), (400, {"max_position_embeddings": 400}):
        model = auto.from_pretrained(directory, **options)
        assert model.config.max_position_embeddings == length
        assert torch.equal(tiny.logits(model), expected)


def test_max_length_that_changes_yarn_factors_raises(tmp_path):
    directory, _ = save_adapter(tiny.checkpoint("llama"), tmp_path, rope_scaling=tiny.BARE_YARN)
    with pytest.raises(ValueError, match="max_position_embeddings=256 would change"):
        AutoPeftModelForCausalLM.from_pretrained(directory, max_position_embeddings=256)


@pytest.mark.parametrize(
    ("family", "base_rope", "edit"),
    [
        ("mistral", {"sliding_window": 6}, {"sliding_window": None}),
        ("olmo3", {}, {"sliding_window": 20}),
        ("smollm3", {}, {"no_rope_layers": [1, 1, 1]}),
    ],
)
def test_layer_config_edit_is_required_and_exported(family, base_rope, edit, tmp_path):
    base = save_model(tiny.load(family, **base_rope), tmp_path / "base")
    directory, expected = save_adapter(base, tmp_path / "adapter", rope_scaling=YARN_8X, **edit)
    for auto in AUTO_CLASSES:
        with pytest.raises(ValueError, match=f"trained with {next(iter(edit))}="):
            auto.from_pretrained(directory)
        assert torch.equal(tiny.logits(auto.from_pretrained(directory, **edit)), expected)
    for index, (command, *merge) in enumerate([("convert", "--merge"), ("export", "--merge"), ("export",)]):
        result = run_cli_json(command, directory, tmp_path / str(index), *merge)
        model = AutoModelForCausalLM.from_pretrained(result["adapter"] or result["folder"])
        assert error(tiny.logits(model), expected) < 2e-5


def test_sliding_window_override_takes_effect(tmp_path):
    directory, expected = save_adapter(tiny.checkpoint("mistral"), tmp_path, rope_scaling=YARN_8X)
    windowed = tiny.logits(AutoPeftModelForCausalLM.from_pretrained(directory, sliding_window=6))
    assert error(windowed[:, :6], expected[:, :6]) < 2e-5 < 0.1 < error(windowed, expected)


def test_resume_requires_same_layer_config(tmp_path):
    base = save_model(tiny.load("mistral", sliding_window=6), tmp_path / "base")

    def create_run(**edit):
        model = AutoModelForCausalLM.from_pretrained(base, rope_scaling=YARN_8X, **edit)
        return create_trainer(model, tmp_path, max_steps=1, save_strategy="steps", save_steps=1)

    create_run(sliding_window=None).train()
    with pytest.raises(ValueError, match="trained with sliding_window=None"):
        create_run().train(resume_from_checkpoint=True)


def test_get_state_dict_rejects_stale_settings():
    base = tiny.load("llama")
    model = get_peft_model(base, create_lora_config())
    hf_rope_ext.apply(base.model, YARN_8X)
    with pytest.raises(ValueError, match="rope settings have changed"):
        get_peft_model_state_dict(model)
