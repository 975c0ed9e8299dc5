"""A reader, `generate` and a forward call refuse a cache that the model, as it is now, did not fill."""

import copy
import threading
from unittest import mock

import pytest
import torch
from peft import LoraConfig, PeftModel, PrefixTuningConfig, PromptTuningConfig, get_peft_model
from torch._subclasses import FakeTensorMode
from transformers import AutoModelForCausalLM, DynamicCache

from hf_rope_ext import Reader
from hf_rope_ext.modeling import weights_version
from hf_rope_ext.prefix_cache import fingerprint
from tests import tiny
from tests.measures import error
from tests.prefix_cache.completions import FIRST_PROMPT, PREFIX, assert_completion_matches

FULL = torch.cat([PREFIX, FIRST_PROMPT], 1)


def create_lora_config(**options):
    return LoraConfig(**{"target_modules": ["k_proj"], "init_lora_weights": False, "task_type": "CAUSAL_LM"} | options)


def load_lora_model(name="default", rope=tiny.CHUNKED):
    return get_peft_model(tiny.load("llama", rope), create_lora_config(), name).eval()


def fill_cache(model):
    tiny.logits(model, PREFIX, past_key_values=(cache := DynamicCache(config=model.config)))
    return cache


def get_projection(model, name="k_proj"):
    return getattr(model.get_decoder().layers[1].self_attn, name)


def run_fused_step(model):
    weight = get_projection(model).lora_B["default"].weight
    weight.grad = torch.ones_like(weight)
    torch.optim.AdamW([weight], fused=True).step()


def replace_parameter(model):
    projection = get_projection(model, "q_proj")
    weight = projection.weight.detach().clone()
    weight[0, 1] += 1  # not a sampled value
    projection.weight = torch.nn.Parameter(weight)


def run_sparse_fused_step(model):
    weight = get_projection(model, "q_proj").weight
    weight.grad = torch.zeros_like(weight)
    weight.grad[0, 1] = 1  # not a sampled value
    torch.optim.AdamW([weight], weight_decay=0, fused=True).step()


def switch_adapter(model):
    model.add_adapter("other", create_lora_config())
    model.set_adapter("other")


CHANGES = {
    "one value": lambda model: get_projection(model, "q_proj").weight.detach()[0, 1].add_(1),
    "data edit": lambda model: get_projection(model, "q_proj").weight.data.mul_(2),
    "data edit of one norm value": lambda model: model.get_decoder().layers[0].input_layernorm.weight.data[5].add_(1),
    "replaced parameter": replace_parameter,
    "fused step": run_fused_step,
    "fused step of one value": run_sparse_fused_step,
    "cast": lambda model: model.to(torch.bfloat16),
    "scale": lambda model: get_projection(model).set_scale("default", 2),
    "merge": lambda model: model.merge_adapter(),
    "switch": switch_adapter,
    "one disabled layer": lambda model: get_projection(model).enable_adapters(False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_model_is_rejected_before_any_layer_runs(change):
    model = load_lora_model()
    reader, cache = Reader(model).read(PREFIX), fill_cache(model)
    CHANGES[change](model)
    model.get_decoder().layers[0].register_forward_pre_hook(lambda *_: pytest.fail("a layer ran"))
    with pytest.raises(ValueError, match="new Reader"):
        reader.generate(FIRST_PROMPT, max_new_tokens=1)
    with pytest.raises(ValueError, match="new cache"):
        model.generate(input_ids=FULL, past_key_values=cache, max_new_tokens=1)
    for ids in FIRST_PROMPT, FIRST_PROMPT[:, :1]:
        with pytest.raises(ValueError, match="new cache"):
            tiny.logits(model, ids, past_key_values=cache)


def test_equal_weights_an_inactive_adapter_and_an_emptied_cache_are_accepted():
    model = tiny.load("llama", tiny.JORDAN)
    cache, expected = fill_cache(model), tiny.logits(model, FULL)[:, -9:]
    actual = tiny.logits(copy.deepcopy(model), FIRST_PROMPT, past_key_values=copy.deepcopy(cache))
    assert error(actual, expected) < 2e-5
    model = get_peft_model(model, create_lora_config()).eval()
    with model.disable_adapter():
        assert error(tiny.logits(model, FIRST_PROMPT, past_key_values=cache), expected) < 2e-5
    cache.crop(-FULL.shape[1])
    assert error(tiny.logits(model, FULL, past_key_values=cache), tiny.logits(model, FULL)) < 2e-5


def test_step_of_parameters_without_gradients_is_accepted():
    model = tiny.load("llama", tiny.CHUNKED)
    cache = fill_cache(model)
    torch.optim.AdamW(model.parameters(), fused=True).step()
    assert error(tiny.logits(model, FIRST_PROMPT, past_key_values=cache), tiny.logits(model, FULL)[:, -9:]) < 2e-5


def test_compiled_optimizer_step_is_rejected():
    torch.compiler.reset()
    model = tiny.load("llama", tiny.CHUNKED)
    cache, weight = fill_cache(model), get_projection(model, "q_proj").weight
    weight.grad = torch.zeros_like(weight)
    weight.grad[0, 1] = 1  # not a sampled value
    torch.compile(torch.optim.AdamW([weight], weight_decay=0).step, backend="aot_eager")()
    with pytest.raises(ValueError, match="other weights"):
        tiny.logits(model, FIRST_PROMPT, past_key_values=cache)


def test_save_rejects_unsampled_data_edit(tmp_path):
    model = tiny.load("llama", tiny.CHUNKED)
    reader = Reader(model).read(PREFIX)
    get_projection(model, "q_proj").weight.data[0, 1] += 1
    reader.read(FIRST_PROMPT)
    with pytest.raises(ValueError, match="other weights"):
        reader.save(tmp_path)
    assert not any(tmp_path.iterdir())


def test_reader_accepts_state_dict_of_equal_weights(tmp_path):
    model = tiny.load("llama", tiny.CHUNKED)
    reader = Reader(model).read(PREFIX)
    reader.save(tmp_path)
    for current_reader in reader, Reader.load(model, tmp_path):
        model.load_state_dict(copy.deepcopy(model.state_dict()))
        assert_completion_matches(current_reader, PREFIX, FIRST_PROMPT)
        with mock.patch.object(fingerprint, "compute_checksum", side_effect=AssertionError):
            assert_completion_matches(current_reader, PREFIX, FIRST_PROMPT)
        current_reader.save(tmp_path)


def test_func_grad_matches_autograd_in_eval_mode():
    model, name = tiny.load("llama", tiny.YARN), "model.norm.weight"
    parameters = {key: value.detach() for key, value in model.named_parameters()}
    actual = torch.func.grad(lambda values: torch.func.functional_call(model, values, PREFIX).logits.sum())(parameters)
    model(PREFIX).logits.sum().backward()
    assert error(actual[name], model.get_parameter(name).grad) < 2e-5


def test_forward_runs_under_fake_tensor_mode():
    config = tiny.config("llama", rope_scaling=tiny.YARN)
    with FakeTensorMode(allow_non_fake_inputs=True):
        logits = AutoModelForCausalLM.from_config(config).eval()(torch.ones(1, 8, dtype=torch.long)).logits
    assert logits.shape == (1, 8, config.vocab_size)


@pytest.mark.parametrize("change", ["other model", "switch", "fused step of one value"])
def test_change_between_single_token_calls_is_rejected(change):
    model = load_lora_model()
    cache = fill_cache(model)
    tiny.logits(model, FIRST_PROMPT[:, :1], past_key_values=cache)
    if change == "other model":
        model, cache = tiny.load("llama", tiny.CHUNKED), copy.deepcopy(cache)
    else:
        CHANGES[change](model)
    with pytest.raises(ValueError, match="new cache"):
        tiny.logits(model, FIRST_PROMPT[:, 1:2], past_key_values=cache)


def test_training_pass_compares_adapters_and_accepts_weight_updates():
    model = load_lora_model()
    eval_cache, training_cache = fill_cache(model), model.train()(PREFIX, use_cache=True).past_key_values
    with model.disable_adapter():
        with pytest.raises(ValueError, match="active adapters"):
            model(FIRST_PROMPT, past_key_values=eval_cache)
        with pytest.raises(ValueError, match="active adapters"):
            tiny.logits(model, FIRST_PROMPT, past_key_values=training_cache)
    run_fused_step(model)
    for cache in eval_cache, training_cache:
        assert model(FIRST_PROMPT, past_key_values=cache).logits.isfinite().all()


def test_alora_continues_the_base_models_cache():
    config = create_lora_config(alora_invocation_tokens=FIRST_PROMPT[0, 2:5].tolist())
    model = get_peft_model(tiny.load("llama", tiny.CHUNKED), config).eval()
    with model.disable_adapter():
        cache = fill_cache(model)
    assert error(tiny.logits(model, FIRST_PROMPT, past_key_values=cache), tiny.logits(model, FULL)[:, -9:]) < 2e-5


@pytest.mark.parametrize("rope", [tiny.BARE_YARN, tiny.YARN], ids=["per_request", "fixed"])
@pytest.mark.parametrize("config_class", [PrefixTuningConfig, PromptTuningConfig])
def test_learned_prompt_generates_as_its_forward_pass_predicts(config_class, rope):
    model = get_peft_model(tiny.load("llama", rope), config_class(task_type="CAUSAL_LM", num_virtual_tokens=3)).eval()
    output = model.generate(input_ids=PREFIX, max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    assert error(torch.stack(output.logits, 1), tiny.logits(model, output.sequences[:, :-1])[:, -3:]) < 2e-5


def test_adapter_names_are_not_layer_indices(tmp_path):
    model = load_lora_model("0")
    reader = Reader(model).read(PREFIX)
    model.add_adapter("1", create_lora_config(target_modules=["k_proj", "v_proj"]))
    assert_completion_matches(reader, PREFIX, FIRST_PROMPT)
    reader.save(tmp_path)
    get_projection(model).lora_B["0"].weight.data += 1
    for use in lambda: reader.generate(FIRST_PROMPT), lambda: Reader.load(model, tmp_path):
        with pytest.raises(ValueError, match="other weights"):
            use()


def test_edit_of_an_offloaded_weight_is_detected(tmp_path):
    device_map = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb"], "cpu")
    device_map |= {"model.layers.1": "disk", "lm_head": "cpu"}
    model = tiny.load("llama", tiny.CHUNKED, device_map=device_map, offload_folder=tmp_path)
    reader, projection = Reader(model).read(PREFIX), get_projection(model)
    assert_completion_matches(reader, PREFIX, FIRST_PROMPT)
    projection._hf_hook.weights_map = {"weight": 2 * projection._hf_hook.weights_map["weight"]}
    with pytest.raises(ValueError, match="other weights"):
        reader.generate(FIRST_PROMPT)


def test_quantized_weights_may_be_repacked_at_first_use():
    model = tiny.load("llama", tiny.CHUNKED)
    projection = get_projection(model)
    projection.register_buffer("packed", torch.zeros(8, dtype=torch.uint8))
    projection.register_forward_pre_hook(lambda module, _: setattr(module, "packed", torch.ones(8, dtype=torch.uint8)))
    cache = fill_cache(model)
    assert error(tiny.logits(model, FIRST_PROMPT, past_key_values=cache), tiny.logits(model, FULL)[:, -9:]) < 2e-5
    projection.packed += 1
    with pytest.raises(ValueError, match="other weights"):
        tiny.logits(model, FIRST_PROMPT, past_key_values=cache)


@pytest.mark.parametrize("rope", [None, tiny.CHUNKED], ids=tiny.name_of)
@pytest.mark.parametrize("method", ["read", "generate"])
def test_adapter_disabled_by_another_thread_during_a_call_is_an_error(method, rope):
    model = load_lora_model(rope=rope)
    reader, context = Reader(model).read(PREFIX), model.disable_adapter()

    def run_in_thread(function, *args):
        thread = threading.Thread(target=function, args=args)
        thread.start()
        thread.join()

    with (
        get_projection(model).register_forward_pre_hook(lambda *_: run_in_thread(context.__enter__)),
        get_projection(model).register_forward_hook(lambda *_: run_in_thread(context.__exit__, None, None, None)),
        pytest.raises(RuntimeError, match="changed during this call"),
    ):
        reader.read(FIRST_PROMPT) if method == "read" else reader.generate(FIRST_PROMPT, max_new_tokens=1)
    assert_completion_matches(reader, PREFIX, FIRST_PROMPT)


def test_cache_of_an_unloaded_adapters_encoding_is_rejected(tmp_path):
    load_lora_model().save_pretrained(tmp_path)
    model = PeftModel.from_pretrained(tiny.load("llama"), tmp_path)
    cache, model = fill_cache(model), model.unload()
    with pytest.raises(ValueError, match=r"other rope settings.*dual_chunk.*new cache"):
        model.generate(FULL, past_key_values=cache, max_new_tokens=1)
    with pytest.raises(ValueError, match="other rope settings"):
        tiny.logits(model, FIRST_PROMPT, past_key_values=cache)
    cache.crop(-PREFIX.shape[1])
    expected = model.generate(FULL, max_new_tokens=2)
    assert torch.equal(model.generate(FULL, past_key_values=cache, max_new_tokens=2), expected)


def test_questions_compute_no_checksum_and_decode_steps_no_version():
    model = tiny.load("llama", tiny.CHUNKED)
    reader = Reader(model).read(PREFIX[:, :5])
    with mock.patch.object(fingerprint, "compute_checksum", side_effect=AssertionError):
        assert_completion_matches(reader.read(PREFIX[:, 5:]), PREFIX, FIRST_PROMPT)
    with mock.patch.object(weights_version, "_hash_samples", wraps=weights_version._hash_samples) as hash_samples:
        cache = DynamicCache(config=model.config)
        model.generate(
            PREFIX, past_key_values=cache, max_new_tokens=6, prefill_chunk_size=8, prompt_lookup_num_tokens=2
        )
        assert hash_samples.call_count == 1
        for token in FIRST_PROMPT.split(1, 1):
            tiny.logits(model, token, past_key_values=cache)
        assert hash_samples.call_count == 2
