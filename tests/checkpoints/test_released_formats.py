"""What commits e1622ab, 28092ee and d37f0b7 (formats 1, 2 and 3) wrote, with the logits that they computed."""

import json
from pathlib import Path

import pytest
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import hf_rope_ext
from tests import tiny
from tests.measures import error

TESTS = Path(__file__).parents[1]
SAVED = {
    directory: load_file(TESTS / directory / "logits.safetensors") for directory in ("format1", "format2", "format3")
}
CASES = [(directory, name) for directory, saved in SAVED.items() for name in saved if name != "input_ids"]


def get_error(model, directory, name):
    return error(tiny.logits(model, SAVED[directory]["input_ids"]), SAVED[directory][name])


@pytest.mark.parametrize(("directory", "name"), CASES)
def test_saved_model_loads_with_the_same_logits_and_saves_again(directory, name, tmp_path, monkeypatch):
    monkeypatch.chdir(TESTS / directory)  # the adapters name their base by a relative path
    base = AutoModelForCausalLM.from_pretrained("llama-base" if name.startswith("llama") else "base")
    assert get_error(base, directory, name) > 0.02
    is_adapter = name.endswith("adapter")
    for auto in [AutoModelForCausalLM, AutoPeftModelForCausalLM] if is_adapter else [AutoModelForCausalLM]:
        model, out = auto.from_pretrained(TESTS / directory / name), tmp_path / auto.__name__
        model.save_pretrained(out)
        for each in model, auto.from_pretrained(out):
            assert get_error(each, directory, name) < 2e-6
        saved = json.loads((out / ("adapter_config.json" if is_adapter else "config.json")).read_text())
        assert saved.get("hf_rope_ext", saved)["rope_parameters"]["format_version"] == 3


# As their write.py gave them.
SCRIPTS = {
    "format1/yarn-adapter": {"rope_type": "yarn-1M"},
    "format1/jordan-adapter": {"rope_type": "jordan", "eta": 0.05, "length_scale": 32},
    "format1/stabilized-adapter": {"rope_type": "jordan_stabilized", "length_scale": 16, "base_rope_type": "yarn-1M"},
    "format2/dual_chunk-adapter": {"rope_type": "dual_chunk"},
}


@pytest.mark.parametrize("path", SCRIPTS)
def test_adapter_loads_on_a_base_with_its_original_rope_scaling(path, monkeypatch):
    def base():
        return AutoModelForCausalLM.from_pretrained("base", rope_scaling=SCRIPTS[path])

    directory, name = path.split("/")
    monkeypatch.chdir(TESTS / directory)
    in_place = get_peft_model(base(), LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"))
    in_place.load_adapter(name, "default")
    named = AutoModelForCausalLM.from_pretrained(name, rope_scaling=SCRIPTS[path])
    for model in PeftModel.from_pretrained(base(), name), in_place, named:
        assert get_error(model, directory, name) < 2e-6


@pytest.mark.parametrize("directory", ["format1", "format2"])
def test_state_dict_without_metadata_loads_strictly(directory):
    path = TESTS / directory / "jordan-checkpoint"
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(path))
    model.load_state_dict(load_file(path / "model.safetensors"))
    assert get_error(model.eval(), directory, path.name) < 2e-6


def test_format_1s_unbounded_gamma_is_never_reinterpreted():
    path = TESTS / "format1/stabilized-checkpoint"
    model = AutoModelForCausalLM.from_pretrained(path, rope_scaling={"learn": ["eta"]})
    assert hf_rope_ext.jordan_values(model)[1][0].max() > 0.01
    assert get_error(model, "format1", path.name) < 2e-6
    with pytest.raises(ValueError, match="learned with drift=None"):
        AutoModelForCausalLM.from_pretrained(path, rope_scaling={"drift": 0.1})
