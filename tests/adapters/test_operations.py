"""PEFT operations that would otherwise handle only an adapter's weight matrices."""

import dataclasses

import peft
import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel, PrefixTuningConfig, PromptTuningConfig, get_peft_model
from peft.utils import hotswap
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import hf_rope_ext
from tests import tiny
from tests.adapters.test_adapters import create_lora_config, create_tuned_adapter, load_adapter_in_place
from tests.checkpoints.test_checkpoints import edit_safetensors
from tests.generation.test_generation import build_left_padded_inputs, generate
from tests.measures import error

UNBOUNDED = tiny.STABILIZED | {"drift": None}


def test_enable_adapters_restores_gamma_and_eta(tmp_path):
    expected, model = tiny.logits(create_tuned_adapter(tiny.JORDAN, tmp_path)), load_adapter_in_place(tmp_path)
    model.disable_adapters()
    assert torch.equal(tiny.logits(model), tiny.logits(tiny.load(rope=tiny.JORDAN)))
    model.enable_adapters()
    assert torch.equal(tiny.logits(model), expected)
    assert all(parameter.requires_grad for parameter in hf_rope_ext.jordan_parameters(model))


@pytest.mark.parametrize("rope", [tiny.JORDAN, tiny.YARN], ids=tiny.name_of)
@pytest.mark.parametrize("has_override", [False, True])
def test_adapter_loads_on_offloaded_base(rope, has_override, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # PEFT writes a copy of an offloaded base under the working directory
    expected = tiny.logits(create_tuned_adapter(rope, tmp_path / "adapter", family="llama"))
    placement = {"device_map": "auto", "max_memory": {"cpu": 170_000}, "offload_folder": tmp_path / "offload"}
    base = tiny.load("llama", rope if has_override else None, **placement)
    assert "disk" in base.hf_device_map.values()
    assert error(tiny.logits(PeftModel.from_pretrained(base, tmp_path / "adapter", **placement)), expected) < 2e-5


def test_pissa_conversion_preserves_gamma_and_eta(tmp_path):
    model = get_peft_model(tiny.load(rope=tiny.JORDAN), create_lora_config(init_lora_weights="pissa"))
    model.peft_config["default"].init_lora_weights = True
    model.save_pretrained(tmp_path / "initial")
    expected = tiny.logits(tiny.tune(model))
    model.save_pretrained(tmp_path / "final", path_initial_model_for_weight_conversion=str(tmp_path / "initial"))
    assert error(tiny.logits(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "final")), expected) < 2e-5


def test_weighted_adapter_matches_or_raises(tmp_path):
    with pytest.raises(ValueError, match="would drop"):
        create_tuned_adapter(tiny.JORDAN).add_weighted_adapter(["default"], [1.0], "sum")
    expected = tiny.logits(create_tuned_adapter(tiny.YARN, tmp_path))
    model = AutoPeftModelForCausalLM.from_pretrained(tmp_path)
    model.add_weighted_adapter(["default"], [1.0], "sum")
    model.set_adapter("sum")
    assert error(tiny.logits(model), expected) < 2e-5


def test_upstream_adapter_loads_with_explicit_config_and_no_file(tmp_path):
    expected = tiny.logits(create_tuned_adapter(None, tmp_path))
    (tmp_path / "adapter_config.json").unlink()
    assert torch.equal(
        tiny.logits(PeftModel.from_pretrained(tiny.load(), tmp_path, config=create_lora_config())), expected
    )


def test_fp32_prefix_works_under_autocast():
    model = get_peft_model(
        tiny.load("llama", tiny.YARN), PrefixTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM")
    )
    expected = tiny.logits(model)
    with torch.autocast("cpu", torch.bfloat16):
        assert error(tiny.logits(model), expected) < 12 * torch.finfo(torch.bfloat16).eps


def test_init_weights_preserves_learned_offsets():
    model = tiny.tune(hf_rope_ext.apply(tiny.load(), tiny.JORDAN))
    expected = tiny.logits(model)
    model.init_weights()
    assert torch.equal(tiny.logits(model), expected)


@pytest.mark.parametrize("depth", [0, 1])
@pytest.mark.parametrize(
    ("rope", "config"),
    [
        (tiny.JORDAN, create_lora_config()),
        (tiny.YARN, create_lora_config()),
        (tiny.YARN, PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM")),
    ],
    ids=["jordan", "yarn", "prompt"],
)
def test_apply_on_submodule_updates_saved_adapter(rope, config, depth, tmp_path):
    base = tiny.load("llama")
    model = get_peft_model(base, config)
    hf_rope_ext.apply([base, base.model][depth], rope)
    expected = tiny.logits(tiny.tune(model))
    model.save_pretrained(tmp_path)
    assert torch.equal(tiny.logits(AutoPeftModelForCausalLM.from_pretrained(tmp_path)), expected)


def test_learned_then_frozen_offsets_are_saved_with_adapter(tmp_path):
    model = get_peft_model(
        hf_rope_ext.apply(tiny.tune(tiny.load(rope=tiny.JORDAN)), {"learn": []}), create_lora_config()
    )
    model.save_pretrained(tmp_path)
    assert torch.equal(tiny.logits(AutoPeftModelForCausalLM.from_pretrained(tmp_path)), tiny.logits(model))


def test_offsets_changed_since_checkpoint_are_saved_or_rejected(tmp_path):
    tiny.tune(tiny.load("llama", tiny.JORDAN)).save_pretrained(tmp_path / "base")
    prompt = PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM")

    def load_base(change):
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        hf_rope_ext.jordan_parameters(model)[-1].data += change
        return hf_rope_ext.apply(model, {"learn": []})

    get_peft_model(load_base(0), prompt)
    with pytest.raises(ValueError, match="save the model and load it again"):
        get_peft_model(load_base(0.1), prompt)
    model = get_peft_model(load_base(0.1), create_lora_config())
    model.save_pretrained(tmp_path / "adapter")
    assert torch.equal(tiny.logits(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")), tiny.logits(model))


def test_explicit_peft_config_does_not_bypass_saved_settings(tmp_path):
    expected, model = tiny.logits(create_tuned_adapter(tiny.YARN, tmp_path)), tiny.load(rope=tiny.YARN)
    with pytest.raises(ValueError, match="yarn-1M"):
        tiny.load().load_adapter(str(tmp_path), peft_config=create_lora_config())
    model.load_adapter(str(tmp_path), peft_config=create_lora_config())
    assert torch.equal(tiny.logits(model), expected)


def test_unload_rejects_merged_adapter():
    model = create_tuned_adapter(tiny.JORDAN)
    expected = tiny.logits(model)
    model.merge_adapter()
    with pytest.raises(ValueError, match="merge_and_unload"):
        model.unload()
    model.unmerge_adapter()
    assert error(tiny.logits(model.merge_and_unload()), expected) < 2e-5


def load_two_adapters(directory):
    expected = {
        name: tiny.logits(create_tuned_adapter(UNBOUNDED, directory / name, seed=seed))
        for seed, name in enumerate(("one", "two"))
    }
    model = PeftModel.from_pretrained(tiny.load(), directory / "one", "one")
    model.load_adapter(directory / "two", "two")
    return model, expected


def test_merged_adapter_offsets_override_active_adapter(tmp_path):
    model, expected = load_two_adapters(tmp_path)
    model.merge_adapter(["two"])
    assert error(tiny.logits(model), expected["two"]) < 2e-5
    with pytest.raises(ValueError, match="drop its γ and η"):
        model.merge_and_unload()
    model.merge_adapter(["one"])
    with pytest.raises(ValueError, match="Merge one at a time"):
        tiny.logits(model)
    model.unmerge_adapter()
    assert error(tiny.logits(model), expected["one"]) < 2e-5


def test_mixed_batch_uses_one_adapter_per_sequence(tmp_path):
    model, expected = load_two_adapters(tmp_path)
    mixed = tiny.logits(model, adapter_names=["two", "__base__"])
    assert error(mixed[0], expected["two"][0]) < 2e-5
    assert error(mixed[1], tiny.logits(tiny.load(rope=UNBOUNDED))[1]) < 2e-5
    assert torch.equal(tiny.logits(model), expected["one"])
    inputs = build_left_padded_inputs(9, 20)
    batch_logits = generate(model, **inputs, adapter_names=["two", "one"])[1]
    assert error(batch_logits[1], generate(model, **inputs)[1][1]) < 2e-5


def load_corrupt_adapter(base, directory):
    def drop_lora_tensor(tensors):
        del tensors[next(key for key in tensors if "lora_" in key)]

    edit_safetensors(directory / "adapter_model.safetensors", drop_lora_tensor)
    for load in base.load_adapter, lambda path: PeftModel.from_pretrained(base, path):
        with pytest.raises(ValueError, match="no tensors for"):
            load(str(directory))


REMOVALS = {
    "unload": lambda base, directory: PeftModel.from_pretrained(base, directory).unload(),
    "delete": lambda base, directory: PeftModel.from_pretrained(base, directory).delete_adapter("default"),
    "delete_in_transformers": lambda base, directory: load_adapter_in_place(directory, base).delete_adapter("default"),
    "failed_load": load_corrupt_adapter,
}


@pytest.mark.parametrize("rope", [tiny.JORDAN, tiny.YARN], ids=tiny.name_of)
@pytest.mark.parametrize("removal", REMOVALS)
def test_adapter_removal_restores_base_settings(rope, removal, tmp_path):
    create_tuned_adapter(rope, tmp_path / "adapter")
    base, upstream = tiny.load(), tiny.load()
    REMOVALS[removal](base, tmp_path / "adapter")
    assert torch.equal(tiny.logits(base), tiny.logits(upstream))
    assert base.config.to_dict() == upstream.config.to_dict()
    get_peft_model(base, create_lora_config()).save_pretrained(tmp_path / "next")
    assert "hf_rope_ext" not in (tmp_path / "next/adapter_config.json").read_text()


def test_settings_persist_for_merged_or_remaining_adapter(tmp_path):
    model, expected = load_two_adapters(tmp_path)
    model.delete_adapter("one")
    assert torch.equal(tiny.logits(model), expected["two"])
    merged = get_peft_model(model.merge_and_unload(), create_lora_config()).unload()
    assert error(tiny.logits(merged), expected["two"]) < 2e-5


@pytest.mark.parametrize("rope", [tiny.JORDAN, tiny.YARN], ids=tiny.name_of)
def test_saving_original_peft_config_includes_settings(rope, tmp_path):
    config = create_lora_config()
    model = create_tuned_adapter(rope, config=config)
    config.save_pretrained(tmp_path)
    save_file(peft.get_peft_model_state_dict(model), tmp_path / "adapter_model.safetensors")
    assert torch.equal(tiny.logits(AutoPeftModelForCausalLM.from_pretrained(tmp_path)), tiny.logits(model))
    upstream = create_tuned_adapter(None, tmp_path / "stock", config)
    assert torch.equal(tiny.logits(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "stock")), tiny.logits(upstream))
    with pytest.raises(ValueError, match="models with different rope settings"):
        config.save_pretrained(tmp_path)


def test_attention_in_modules_to_save_round_trips_or_raises(tmp_path):
    config = create_lora_config(target_modules=["up_proj"], modules_to_save=["self_attn"])
    with pytest.raises(ValueError, match="List its projections"):
        create_tuned_adapter(tiny.JORDAN, config=config)
    expected = tiny.logits(create_tuned_adapter(tiny.YARN, tmp_path, config))
    model = AutoPeftModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(tiny.logits(model), expected)
    model.delete_adapter("default")
    assert torch.equal(tiny.logits(model.base_model.model), tiny.logits(tiny.load()))


def test_edited_frozen_offsets_are_saved(tmp_path):
    model = create_tuned_adapter(UNBOUNDED | {"learn": []})
    model.base_model.model.model.layers[1].self_attn.jordan.eta_offset += 0.1
    with pytest.raises(ValueError, match="save_pretrained, which includes the change"):
        peft.get_peft_model_state_dict(model)
    model.save_pretrained(tmp_path)
    assert error(tiny.logits(create_tuned_adapter(UNBOUNDED | {"learn": []})), tiny.logits(model)) > 0.1
    assert torch.equal(tiny.logits(AutoPeftModelForCausalLM.from_pretrained(tmp_path)), tiny.logits(model))


def test_set_state_dict_validates_offsets_through_every_import_path():
    model = create_tuned_adapter(tiny.JORDAN)
    state = {k: v * torch.nan if "gamma" in k else v for k, v in peft.get_peft_model_state_dict(model).items()}
    for module in peft, peft.utils, peft.utils.save_and_load:
        with pytest.raises(ValueError, match="not finite"):
            module.set_peft_model_state_dict(model, state)


def test_hotswap_rejects_conflicts_and_accepts_upstream_configs():
    upstream, scaled = (create_tuned_adapter(rope).peft_config["default"] for rope in (None, tiny.YARN))
    hotswap.check_hotswap_configs_compatible(config0=upstream, config1=upstream)
    with pytest.raises(ValueError, match="conflict"):
        hotswap.check_hotswap_configs_compatible(config0=upstream, config1=scaled)


@pytest.mark.parametrize("rope", [UNBOUNDED, tiny.YARN], ids=tiny.name_of)
def test_rebuilt_or_converted_config_preserves_settings(rope, tmp_path):
    model = create_tuned_adapter(rope, tmp_path / "replaced", family="llama")
    dataclasses.replace(peft.LoraConfig.from_pretrained(tmp_path / "replaced"), lora_dropout=0.1).save_pretrained(
        tmp_path / "replaced"
    )
    model.save_pretrained(tmp_path / "rebuilt")
    peft.get_peft_config(model.peft_config["default"].to_dict()).save_pretrained(tmp_path / "rebuilt")
    peft.save_as_lora(tmp_path / "converted", model, rank=8)
    for name in "replaced", "rebuilt", "converted":
        assert (
            error(tiny.logits(PeftModel.from_pretrained(tiny.load("llama"), tmp_path / name)), tiny.logits(model))
            < 2e-5
        )


def test_adapter_from_existing_config_copies_offsets():
    model = create_tuned_adapter(UNBOUNDED)
    expected = hf_rope_ext.jordan_values(model)[1]
    model.add_adapter("copy", model.peft_config["default"])
    model.set_adapter("copy")
    assert torch.equal(torch.stack(hf_rope_ext.jordan_values(model)[1]), torch.stack(expected))


def test_tuner_with_custom_unload_unwraps_offsets(tmp_path):
    config = peft.LNTuningConfig(target_modules=["input_layernorm"], task_type="CAUSAL_LM")
    expected = tiny.logits(create_tuned_adapter(UNBOUNDED, tmp_path / "adapter", config, family="llama"))
    unloaded = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter").unload()
    assert torch.equal(tiny.logits(unloaded), tiny.logits(tiny.load("llama")))
    AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter").merge_and_unload().save_pretrained(tmp_path / "all")
    assert torch.equal(tiny.logits(AutoModelForCausalLM.from_pretrained(tmp_path / "all")), expected)


@pytest.mark.parametrize("mixed", [False, True])
def test_rejected_apply_leaves_model_unchanged(mixed):
    config = create_lora_config() if mixed else PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM")
    model = get_peft_model(tiny.load("llama"), config, mixed=mixed)
    expected = tiny.logits(model)
    with pytest.raises(ValueError, match="store γ and η"):
        hf_rope_ext.apply(model, tiny.JORDAN)
    assert torch.equal(tiny.logits(model), expected)
    assert not any(
        hasattr(peft_config, "hf_rope_ext") and peft_config.hf_rope_ext for peft_config in model.peft_config.values()
    )


def test_arrow_and_shadow_reject_jordan():
    for config in create_lora_config(arrow_config=peft.ArrowConfig()), peft.ShadowConfig(task_type="CAUSAL_LM"):
        with pytest.raises(ValueError, match="γ and η"):
            get_peft_model(tiny.load("llama", tiny.JORDAN), config)
