"""Loading γ and η from state dicts, without a config."""

import copy

import peft
import pytest
import torch
from accelerate import init_empty_weights, load_checkpoint_and_dispatch, load_checkpoint_in_model
from transformers import AutoConfig, AutoModelForCausalLM

import hf_rope_ext
from tests import tiny
from tests.adapters.test_adapters import create_lora_config, create_tuned_adapter
from tests.checkpoints.test_checkpoints import stack_jordan_values
from tests.measures import error

# Settings that would reinterpret the offsets, by the key that differs.
CONFLICTING_ROPES = {
    "drift_length": tiny.JORDAN | {"base_rope_type": "yarn-1M"},
    "eta": tiny.JORDAN | {"eta": 0.0},
    "rope_type": tiny.JORDAN | {"rope_type": "jordan_stabilized"},
}


def create_meta_model(rope):
    config = AutoConfig.from_pretrained(tiny.checkpoint("llama"), rope_scaling=rope)
    with init_empty_weights():
        return AutoModelForCausalLM.from_config(config).eval()


def load_state_dict(source_model, rope, directory):
    model = tiny.load("llama", rope)
    model.load_state_dict(source_model.state_dict())
    return model


def load_by_assignment(source_model, rope, directory):
    model = create_meta_model(rope)
    model.load_state_dict(source_model.state_dict(), assign=True)
    return model


def load_per_key(source_model, rope, directory):
    model = tiny.load("llama", rope)
    for key, value in reversed(source_model.state_dict().items()):
        model.load_state_dict({key: value}, strict=False)
    return model


def load_by_copy(source_model, rope, directory):
    model = tiny.load("llama", rope)
    tiny.logits(model)
    for key, value in model.state_dict().items():
        value.copy_(source_model.state_dict()[key])
    return model


def load_and_dispatch(source_model, rope, directory):
    source_model.save_pretrained(directory)
    return load_checkpoint_and_dispatch(create_meta_model(rope), directory, device_map={"": "cpu"})


def load_by_name(source_model, rope, directory):
    source_model.save_pretrained(directory, max_shard_size="20KB")
    load_checkpoint_in_model(model := create_meta_model(rope), directory, device_map={"": "cpu"})
    return model


LOADERS = [load_state_dict, load_by_assignment, load_per_key, load_by_copy, load_and_dispatch, load_by_name]


@pytest.fixture(scope="module")
def tuned():
    return tiny.tune(tiny.load("llama", tiny.JORDAN))


@pytest.mark.parametrize("loader", LOADERS)
def test_learned_offsets_load_unchanged_or_raise(tuned, loader, tmp_path):
    for key, rope in CONFLICTING_ROPES.items():
        for use in tiny.logits, torch.nn.Module.eval, lambda model: model.save_pretrained(tmp_path / "never"):
            with pytest.raises(ValueError, match=f'learned with {{"{key}": .*rope_scaling'):
                use(loader(tuned, rope, tmp_path))
    longer = loader(tuned, CONFLICTING_ROPES["drift_length"] | {"drift_length": tiny.NATIVE}, tmp_path)
    longer.save_pretrained(tmp_path / "longer")
    for model in longer, AutoModelForCausalLM.from_pretrained(tmp_path / "longer"):
        assert torch.equal(stack_jordan_values(model), stack_jordan_values(tuned))


@pytest.mark.parametrize("loader", LOADERS)
def test_zero_offsets_load_and_train_with_any_settings(loader, tmp_path):
    model, expected = (
        loader(tiny.load("llama", tiny.JORDAN), CONFLICTING_ROPES["eta"], tmp_path),
        tiny.load("llama", CONFLICTING_ROPES["eta"]),
    )
    assert torch.equal(tiny.logits(model), tiny.logits(expected))
    expected.load_state_dict(tiny.tune(model).state_dict())
    assert torch.equal(stack_jordan_values(model), stack_jordan_values(expected))


def test_metadata_survives_cast_copy_and_meta_device(tuned):
    emptied = copy.deepcopy(tuned).to("meta").to_empty(device="cpu")
    reconfigured = hf_rope_ext.apply(tiny.load("llama", CONFLICTING_ROPES["eta"]), tiny.JORDAN)
    for model in copy.deepcopy(tuned).type(torch.bfloat16), tiny.tune(emptied), tiny.tune(reconfigured):
        state = {key: value.bfloat16() for key, value in model.state_dict().items() if ".jordan." in key}
        assert not tiny.load("llama", tiny.JORDAN).load_state_dict(state, strict=False).unexpected_keys
        with pytest.raises(ValueError, match="learned with"):
            tiny.load("llama", CONFLICTING_ROPES["eta"]).load_state_dict(state, strict=False)


@pytest.mark.parametrize("decay", [0.95, 0.9999])
def test_metadata_survives_averaging(tuned, decay):
    average = copy.deepcopy(tuned)
    for running_average, new in zip(average.state_dict().values(), tuned.state_dict().values(), strict=True):
        running_average.mul_(decay).add_(new, alpha=1 - decay)
    with pytest.raises(ValueError, match="learned with"):
        tiny.load("llama", CONFLICTING_ROPES["eta"]).load_state_dict(average.state_dict())
    assert error(tiny.logits(average), tiny.logits(tuned)) < 2e-5


def test_average_of_different_settings_raises(tuned):
    other = tiny.tune(tiny.load("llama", CONFLICTING_ROPES["rope_type"]))
    averaged_state = {key: (value + other.state_dict()[key]) / 2 for key, value in tuned.state_dict().items()}
    with pytest.raises(ValueError, match="corrupt"):
        tiny.load("llama", tiny.JORDAN).load_state_dict(averaged_state)


def drop_metadata(state):
    return {key: value for key, value in state.items() if not key.endswith(".meaning")}


@pytest.mark.parametrize("strict", [True, False])
def test_offsets_without_metadata_raise(tuned, strict):
    model = tiny.load("llama", tiny.JORDAN, max_position_embeddings=4096)
    with pytest.raises(ValueError, match=r"state_dict\(\), not named_parameters\(\)"):
        model.load_state_dict(dict(tuned.named_parameters()), strict=strict)
    assert not stack_jordan_values(model).sub(stack_jordan_values(tiny.load("llama", tiny.JORDAN))).any()


def test_single_offset_without_metadata_raises_before_use():
    rope = tiny.JORDAN | {"learn": ["gamma"]}
    source_model, model = tiny.tune(tiny.load("llama", rope)), tiny.load("llama", rope)
    model.load_state_dict(parameters := dict(source_model.named_parameters()), strict=False)
    for use in tiny.logits, hf_rope_ext.jordan_values, torch.nn.Module.train:
        with pytest.raises(ValueError, match="entries of its own state dict"):
            use(model)
    model.load_state_dict(model.state_dict() | parameters)
    assert torch.equal(tiny.logits(model.eval()), tiny.logits(source_model))


def test_metadata_may_be_loaded_after_offsets(tuned):
    model = tiny.load("llama", tiny.JORDAN)
    for key, value in tuned.state_dict().items():
        model.load_state_dict({key: value}, strict=False)
    assert torch.equal(tiny.logits(model), tiny.logits(tuned))


def test_other_loaders_reject_offsets_without_metadata(tuned, tmp_path):
    model, state = tiny.load("llama", CONFLICTING_ROPES["drift_length"]), drop_metadata(tuned.state_dict())
    adapter = peft.get_peft_model(tiny.load(rope=CONFLICTING_ROPES["drift_length"]), create_lora_config())
    adapter_state = drop_metadata(peft.get_peft_model_state_dict(create_tuned_adapter(tiny.JORDAN)))
    for load in (
        lambda: type(model).from_pretrained(None, config=model.config, state_dict=dict(state)),
        lambda: model.save_pretrained(tmp_path, state_dict=dict(state)),
        lambda: peft.set_peft_model_state_dict(adapter, adapter_state),
    ):
        with pytest.raises(ValueError, match="not the `meaning` buffer"):
            load()
    tuned.save_pretrained(tmp_path, state_dict=state)
    assert torch.equal(tiny.logits(AutoModelForCausalLM.from_pretrained(tmp_path)), tiny.logits(tuned))


@pytest.mark.parametrize("corrupt", [lambda x: x * 0.9, lambda x: x.to(torch.float8_e4m3fn), torch.zeros_like])
def test_corrupt_metadata_raises(tuned, corrupt):
    state = {key: corrupt(value) if "meaning" in key else value for key, value in tuned.state_dict().items()}
    with pytest.raises(ValueError, match="corrupt"):
        tiny.load("llama", CONFLICTING_ROPES["drift_length"]).load_state_dict(state)


def test_state_copied_through_data_is_validated(tuned):
    model = tiny.load("llama", CONFLICTING_ROPES["drift_length"])
    tiny.logits(model)
    for key, value in model.state_dict().items():
        value.data.copy_(tuned.state_dict()[key])
    with pytest.raises(ValueError, match="learned with"):
        tiny.logits(model)


def test_copy_created_in_inference_mode_runs(tuned):
    expected = tiny.logits(tuned)
    with torch.inference_mode():
        assert torch.equal(tiny.logits(copy.deepcopy(tuned)), expected)


def test_save_rejects_state_dict_with_other_settings(tuned, tmp_path):
    with pytest.raises(ValueError, match="learned with"):
        tiny.load("llama", CONFLICTING_ROPES["eta"]).save_pretrained(tmp_path, state_dict=tuned.state_dict())


def test_adapter_state_dict_includes_metadata():
    state = peft.get_peft_model_state_dict(create_tuned_adapter(tiny.JORDAN))
    with pytest.raises(ValueError, match='"drift_length": 64'):
        peft.set_peft_model_state_dict(
            peft.get_peft_model(tiny.load(rope=CONFLICTING_ROPES["drift_length"]), create_lora_config()), state
        )


@pytest.mark.parametrize("length", [0, False, "", -1])
def test_drift_length_must_be_positive(length):
    with pytest.raises(ValueError, match="drift_length"):
        tiny.config("llama", rope_scaling=tiny.JORDAN | {"drift_length": length})
