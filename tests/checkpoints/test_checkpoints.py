import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import hf_rope_ext
from tests import tiny
from tests.measures import error

GAMMA_KEY = "model.layers.1.self_attn.jordan.gamma_offset"


@pytest.fixture
def tuned(tmp_path):
    model = tiny.tune(tiny.load(rope=tiny.STABILIZED))
    model.save_pretrained(tmp_path)
    return model


def stack_jordan_values(model):
    return torch.stack([torch.stack(pair) for pair in hf_rope_ext.jordan_values(model).values()])


def edit_safetensors(file, change):
    tensors = {key: value.clone() for key, value in load_file(file).items()}
    change(tensors)
    save_file(tensors, file, metadata={"format": "pt"})


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "qwen3_5_moe_text", "qwen2_5_vl"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_settings_and_offsets_round_trip_exactly(family, dtype, tmp_path):
    model = tiny.tune(tiny.load(family, tiny.STABILIZED | {"learn": ["eta"]}, dtype=dtype))
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    reloaded, loading_info = tiny.auto_class(family).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(loading_info.values())
    assert reloaded.dtype == dtype
    assert reloaded.config.get_text_config().rope_parameters["format_version"] == 3
    assert torch.equal(stack_jordan_values(reloaded), stack_jordan_values(model))
    assert torch.equal(tiny.logits(reloaded), tiny.logits(model))
    assert {file.suffix for file in tmp_path.iterdir()} == {".json", ".safetensors"}


def test_upstream_checkpoint_loads_initial_values_without_missing_keys():
    model, loading_info = tiny.load(rope=tiny.JORDAN, output_loading_info=True)
    assert not any(loading_info.values())
    assert torch.equal(stack_jordan_values(model), torch.tensor([0.02, 0.1])[:, None, None].expand(2, 2, 2, 4))


def test_tuned_vision_checkpoint_loads_on_text_class(tmp_path):
    model = tiny.tune(tiny.load("qwen3_5", tiny.JORDAN))
    model.save_pretrained(tmp_path)
    assert torch.equal(tiny.logits(AutoModelForCausalLM.from_pretrained(tmp_path)), tiny.logits(model))


@pytest.mark.parametrize(
    ("rope", "message"),
    [
        (tiny.YARN, '"base_rope_type": "yarn-1M"'),
        ({"rope_type": "mrope-sectioned"}, "would drop"),
        ({"rope_type": "jordan"}, "learned with rope_type='jordan_stabilized'"),
        ({"rope_type": "jordan_stabilized", "length_scale": 32}, "learned with length_scale=16"),
        ({"scaled": True}, "learned with scaled=False"),
        ({"partial_rotary_factor": 0.125, "mrope_section": [2, 1, 1]}, "partial_rotary_factor"),
    ],
    ids=str,
)
def test_override_that_drops_or_reinterprets_offsets_raises(tuned, tmp_path, rope, message):
    expected = tiny.logits(tuned)
    with pytest.raises(ValueError, match=message):
        AutoModelForCausalLM.from_pretrained(tmp_path, rope_scaling=rope)
    with pytest.raises(ValueError, match=message):
        hf_rope_ext.apply(tuned, rope)
    assert torch.equal(tiny.logits(tuned), expected)


@pytest.mark.parametrize("rope", [None, tiny.YARN, tiny.JORDAN], ids=tiny.name_of)
def test_config_argument_that_drops_or_reinterprets_offsets_raises(tuned, tmp_path, rope):
    with pytest.raises(ValueError, match="γ and η"):
        AutoModelForCausalLM.from_pretrained(tmp_path, config=tiny.config(tiny.HYBRID, rope_scaling=rope))


def test_base_rope_type_change_preserves_offsets(tuned, tmp_path):
    rope = {"rope_type": "jordan_stabilized", "base_rope_type": "yarn-1M", "factor": 64, "learn": []}
    before = stack_jordan_values(tuned)
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path, rope_scaling=rope)
    assert error(tiny.logits(reloaded), tiny.logits(tuned)) > 0.1
    assert torch.equal(tiny.logits(reloaded), tiny.logits(hf_rope_ext.apply(tuned, rope)))
    assert torch.equal(stack_jordan_values(reloaded), before)


def test_untuned_checkpoint_accepts_another_type(tmp_path):
    tiny.load(rope=tiny.JORDAN).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, rope_scaling=tiny.YARN)
    assert torch.equal(tiny.logits(model), tiny.logits(tiny.load(rope=tiny.YARN)))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda tensors: tensors.pop(GAMMA_KEY), "is missing"),
        (lambda tensors: [tensors.pop(key) for key in list(tensors) if "jordan" in key], "is missing"),
        (lambda tensors: tensors.update({GAMMA_KEY: torch.ones(2, 3)}), r"has shape \(2, 3\)"),
        (lambda tensors: tensors[GAMMA_KEY].fill_(torch.nan), "not finite"),
    ],
)
def test_corrupt_tensors_raise(tuned, tmp_path, corrupt, message):
    edit_safetensors(tmp_path / "model.safetensors", corrupt)
    with pytest.raises(ValueError, match=message):
        AutoModelForCausalLM.from_pretrained(tmp_path, ignore_mismatched_sizes=True)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda config: config["rope_parameters"].update(format_version=4), "Upgrade"),
        (lambda config: config["rope_parameters"].update(length_scale=99), "learned with length_scale"),
        (lambda config: config["rope_parameters"].update(rope_type="default"), "would drop"),
        (lambda config: config.pop("rope_parameters"), "does not record the settings"),
    ],
)
def test_corrupt_config_raises(tuned, tmp_path, corrupt, message):
    config = json.loads((tmp_path / "config.json").read_text())
    corrupt(config)
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        AutoModelForCausalLM.from_pretrained(tmp_path)


OFFLOAD_DEVICE_MAP = {"model.layers.1": "disk", "model.layers.2": "cpu", "model.layers.0": "disk"}
OFFLOAD_DEVICE_MAP |= dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")


@pytest.mark.parametrize("rope", [tiny.JORDAN, tiny.YARN], ids=tiny.name_of)
def test_upstream_checkpoint_supports_disk_offload(rope, tmp_path):
    expected = tiny.logits(tiny.load(rope=rope))
    for model in (
        tiny.load(rope=rope, device_map=OFFLOAD_DEVICE_MAP),
        hf_rope_ext.apply(tiny.load(device_map=OFFLOAD_DEVICE_MAP), rope),
    ):
        assert model.model.layers[1].self_attn.q_proj.weight.is_meta
        assert error(tiny.logits(model), expected) < 2e-5
        model.save_pretrained(tmp_path)
        assert torch.equal(tiny.logits(AutoModelForCausalLM.from_pretrained(tmp_path)), expected)


def test_tuned_checkpoint_supports_offload(tuned, tmp_path):
    from accelerate import cpu_offload

    on_disk = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=OFFLOAD_DEVICE_MAP)
    for model in on_disk, cpu_offload(AutoModelForCausalLM.from_pretrained(tmp_path), torch.device("cpu")):
        assert torch.equal(stack_jordan_values(model), stack_jordan_values(tuned))
        assert error(tiny.logits(model), tiny.logits(tuned)) < 2e-5
