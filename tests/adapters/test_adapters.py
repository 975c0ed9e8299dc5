import json
import subprocess
import sys

import peft
import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from peft.utils.hotswap import hotswap_adapter
from transformers import AutoModelForCausalLM

import hf_rope_ext
from tests import tiny
from tests.checkpoints.test_checkpoints import edit_safetensors
from tests.measures import error

ZERO_INITIALIZED = {"rope_type": "jordan_stabilized", "length_scale": 16}


def create_lora_config(**options):
    return LoraConfig(**{"target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"} | options)


def create_tuned_adapter(rope, directory=None, config=None, seed=0, family=tiny.HYBRID):
    model = tiny.tune(get_peft_model(tiny.load(family, rope), config or create_lora_config()), seed).eval()
    if directory:
        model.save_pretrained(directory)
    return model


def load_adapter_in_place(directory, base=None):
    model = tiny.load() if base is None else base
    model.load_adapter(str(directory))
    return model


LOADERS = {
    "auto_peft": AutoPeftModelForCausalLM.from_pretrained,
    "auto_model": AutoModelForCausalLM.from_pretrained,
    "peft_model": lambda directory: PeftModel.from_pretrained(tiny.load(), directory),
    "low_memory": lambda directory: PeftModel.from_pretrained(tiny.load(), directory, low_cpu_mem_usage=True),
    "load_adapter": load_adapter_in_place,
}

RELOAD_SCRIPT = """
import pathlib, sys, torch, hf_rope_ext
from tests import tiny
from tests.adapters.test_adapters import LOADERS
for directory in pathlib.Path(sys.argv[1]).iterdir():
    for name, load in LOADERS.items():
        expected = torch.load(directory / "logits.pt")
        assert torch.allclose(tiny.logits(load(directory)), expected, atol=1e-5), (directory, name)
"""


def test_all_types_round_trip_through_every_loader_in_new_process(tmp_path):
    for rope in [
        parameters | {"rope_theta": 1e5} if parameters is tiny.YARN else parameters for parameters in tiny.ALL_TYPES
    ]:
        directory = tmp_path / rope["rope_type"]
        torch.save(
            tiny.logits(create_tuned_adapter(rope, directory, create_lora_config(target_modules="all-linear"))),
            directory / "logits.pt",
        )
    subprocess.run([sys.executable, "-c", RELOAD_SCRIPT, tmp_path], check=True)


@pytest.mark.parametrize("learn", [["gamma", "eta"], ["eta"], []])
def test_adapter_trains_only_parameters_in_learn(learn, tmp_path):
    config = create_lora_config()
    model = create_tuned_adapter(tiny.JORDAN | {"learn": learn}, tmp_path, config)
    names = {name.rpartition(".")[2] for name, p in model.named_parameters() if p.requires_grad and "jordan" in name}
    assert names == {f"{name}_offset" for name in learn}
    assert config.modules_to_save is None
    for load in LOADERS.values():
        assert torch.equal(tiny.logits(load(tmp_path)), tiny.logits(model))


@pytest.mark.parametrize("load", [LOADERS["auto_peft"], LOADERS["auto_model"]])
def test_bf16_load_preserves_gamma_and_eta(load, tmp_path):
    expected = hf_rope_ext.jordan_values(create_tuned_adapter(tiny.JORDAN, tmp_path))
    actual = hf_rope_ext.jordan_values(load(tmp_path, dtype=torch.bfloat16))
    assert all(torch.equal(torch.stack(actual[index]), torch.stack(expected[index])) for index in (1, 2))


def test_disable_restores_base_logits_and_merge_preserves_adapter_logits(tmp_path):
    model = create_tuned_adapter(ZERO_INITIALIZED)
    expected = tiny.logits(model)
    with model.disable_adapter():
        assert error(tiny.logits(model), tiny.logits(tiny.load())) < 2e-5
    assert error(expected, tiny.logits(tiny.load())) > 0.1
    model.merge_and_unload().save_pretrained(tmp_path)
    assert error(tiny.logits(AutoModelForCausalLM.from_pretrained(tmp_path)), expected) < 2e-5


@pytest.mark.parametrize("loader", ["peft_model", "load_adapter"])
def test_set_adapter_switches_gamma_and_eta(loader, tmp_path):
    first, second = (
        tiny.logits(create_tuned_adapter(ZERO_INITIALIZED, tmp_path / str(seed), seed=seed)) for seed in (1, 2)
    )
    model = LOADERS[loader](tmp_path / "1")
    model.load_adapter(str(tmp_path / "2"), adapter_name="b")  # a substring of "base_layer"
    for name, expected in ("b", second), ("default", first):
        model.set_adapter(name)
        assert torch.equal(tiny.logits(model), expected)


def test_conflict_reports_both_settings_and_leaves_model_unchanged(tmp_path):
    expected = tiny.logits(create_tuned_adapter(tiny.JORDAN, tmp_path / "jordan"))
    create_tuned_adapter(tiny.YARN, tmp_path / "yarn")
    create_tuned_adapter(None, tmp_path / "stock")
    conflict_pattern = r'(?s)adapter: .*"yarn-1M".*other: .*"jordan"'
    with pytest.raises(ValueError, match=conflict_pattern):
        PeftModel.from_pretrained(tiny.load(rope=tiny.JORDAN), tmp_path / "yarn")
    with pytest.raises(ValueError, match=conflict_pattern):
        AutoModelForCausalLM.from_pretrained(tmp_path / "yarn", rope_scaling=tiny.JORDAN)
    linear = tiny.config(tiny.HYBRID).rope_parameters | {"rope_type": "linear", "factor": 2.0}
    with pytest.raises(ValueError, match=r'(?s)"jordan".*"linear"'):
        PeftModel.from_pretrained(tiny.load(rope=linear), tmp_path / "jordan")
    for loader in "peft_model", "load_adapter":
        model = LOADERS[loader](tmp_path / "jordan")
        with pytest.raises(ValueError, match=conflict_pattern):
            model.load_adapter(str(tmp_path / "yarn"), adapter_name="other")
        with pytest.raises(ValueError, match="the stock encoding"):
            model.load_adapter(str(tmp_path / "stock"), adapter_name="other")
        assert list(model.peft_config) == ["default"]
        assert torch.equal(tiny.logits(model), expected)
    with pytest.raises(ValueError, match="Hotswapping"):
        hotswap_adapter(LOADERS["peft_model"](tmp_path / "jordan"), tmp_path / "jordan", "default")


def test_upstream_adapter_loads_on_overridden_base(tmp_path):
    expected = tiny.logits(hf_rope_ext.apply(create_tuned_adapter(None, tmp_path).merge_and_unload(), tiny.JORDAN))
    for model in (
        PeftModel.from_pretrained(tiny.load(rope=tiny.JORDAN), tmp_path),
        load_adapter_in_place(tmp_path, tiny.load(rope=tiny.JORDAN)),
    ):
        assert error(tiny.logits(model), expected) < 2e-5


def test_adapter_on_tuned_checkpoint_round_trips(tmp_path):
    tiny.tune(tiny.load(rope=tiny.JORDAN)).save_pretrained(tmp_path / "base")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base", rope_scaling={"base_rope_type": "yarn-1M"})
    base_logits = tiny.logits(base)
    model = tiny.tune(get_peft_model(base, create_lora_config()), seed=1)
    model.save_pretrained(tmp_path / "adapter")
    reloaded = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert torch.equal(tiny.logits(reloaded), tiny.logits(model))
    with reloaded.disable_adapter():
        assert torch.equal(tiny.logits(reloaded), base_logits)


def test_late_apply_with_shared_lora_config_round_trips(tmp_path):
    config = create_lora_config()
    late = tiny.tune(hf_rope_ext.apply(get_peft_model(tiny.load(), config), tiny.JORDAN))
    other = create_tuned_adapter(tiny.YARN, config=config)
    for name, model in ("late", late), ("other", other):
        model.save_pretrained(tmp_path / name)
        assert torch.equal(tiny.logits(AutoPeftModelForCausalLM.from_pretrained(tmp_path / name)), tiny.logits(model))


def test_transformers_add_adapter_round_trips(tmp_path):
    model = tiny.load(rope=tiny.JORDAN)
    model.add_adapter(create_lora_config())
    tiny.tune(model).save_pretrained(tmp_path)
    assert torch.equal(tiny.logits(AutoModelForCausalLM.from_pretrained(tmp_path)), tiny.logits(model))


@pytest.mark.parametrize(
    ("rope", "config"),
    [
        (tiny.JORDAN, create_lora_config(use_dora=True)),
        (tiny.JORDAN, peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[], task_type="CAUSAL_LM")),
        (tiny.JORDAN | {"learn": []}, peft.PrefixTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM")),
        (tiny.YARN, peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM")),
    ],
    ids=["dora", "ia3", "prefix", "prompt"],
)
def test_other_peft_methods_round_trip(rope, config, tmp_path):
    expected = tiny.logits(create_tuned_adapter(rope, tmp_path, config, family="llama"))
    assert error(tiny.logits(AutoPeftModelForCausalLM.from_pretrained(tmp_path)), expected) < 2e-5


def test_prefix_tuning_matches_upstream_and_rejects_learned_offsets():
    def create_prefix_model(rope):
        model = tiny.load("llama", rope)
        torch.manual_seed(0)
        return get_peft_model(model, peft.PrefixTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"))

    assert (
        error(
            tiny.logits(create_prefix_model(ZERO_INITIALIZED | {"learn": []})), tiny.logits(create_prefix_model(None))
        )
        < 2e-5
    )
    with pytest.raises(ValueError, match="cannot train or store"):
        create_prefix_model(ZERO_INITIALIZED)


@pytest.mark.parametrize("loader", ["auto_peft", "auto_model"])
def test_vision_adapter_on_text_class_loads_or_raises(loader, tmp_path):
    expected = tiny.logits(create_tuned_adapter(tiny.JORDAN, tmp_path, family="qwen3_5"))
    try:
        model = LOADERS[loader](tmp_path)
    except ValueError as exception:
        assert "vision-language class" in str(exception)
    else:
        assert torch.equal(tiny.logits(model), expected)
    assert torch.equal(tiny.logits(PeftModel.from_pretrained(tiny.load("qwen3_5"), tmp_path)), expected)


def strip_settings(config):
    del config["hf_rope_ext"]
    config["peft_type"] = "LORA"


def get_gamma_key(tensors):
    return next(key for key in tensors if "gamma" in key)


@pytest.mark.parametrize("loader", ["auto_peft", "auto_model"])
@pytest.mark.parametrize(
    ("edit_config", "edit_tensors", "message"),
    [
        (lambda config: config.pop("hf_rope_ext"), len, "missing or corrupt"),
        (strip_settings, len, "no rope settings"),
        (lambda config: config["hf_rope_ext"]["rope_parameters"].update(format_version=4), len, "Upgrade"),
        (len, lambda tensors: tensors.pop(get_gamma_key(tensors)), "is missing"),
        (len, lambda tensors: [tensors.pop(key) for key in list(tensors) if "jordan" in key], "is missing"),
        (len, lambda tensors: tensors.update({get_gamma_key(tensors): torch.ones(3)}), "has shape"),
    ],
)
def test_corrupt_adapter_raises(loader, edit_config, edit_tensors, message, tmp_path):
    create_tuned_adapter(tiny.JORDAN, tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    edit_config(config)
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    edit_safetensors(tmp_path / "adapter_model.safetensors", edit_tensors)
    with pytest.raises(ValueError, match=message):
        LOADERS[loader](tmp_path)
