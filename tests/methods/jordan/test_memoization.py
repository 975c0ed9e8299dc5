"""The γ and η that are memoized between decode steps must never be stale."""

import copy
import pickle

import peft
import pytest
import torch

import hf_rope_ext
from hf_rope_ext.modeling.context import update_context
from tests import tiny
from tests.measures import error

TOKEN = tiny.tokens(2, 1)


@torch.no_grad()
def start_decoding(model):
    """Return a cache after a prefill and two decode steps."""
    cache = model(tiny.tokens()).past_key_values
    for _ in range(2):
        decode_step(model, cache)
    return cache


@torch.no_grad()
def decode_step(model, cache):
    """As `generate` steps. A plain call would refuse the cache once the weights change."""
    return model(TOKEN, past_key_values=cache, **update_context({}, is_cache_checked=True)).logits


def assert_decode_reflects_change(model, change, prepare=lambda cache: cache):
    """Assert that, after `change`, the next step matches a copy of the model, which has nothing memoized."""
    cache = prepare(start_decoding(model))
    unchanged = decode_step(copy.deepcopy(model), copy.deepcopy(cache))
    change()
    expected = decode_step(copy.deepcopy(model), copy.deepcopy(cache))
    assert error(decode_step(model, cache), expected) < 1e-6 < 1e-3 < error(unchanged, expected)


@pytest.fixture
def model():
    return tiny.load(tiny.HYBRID, tiny.STABILIZED)


@pytest.mark.parametrize("index", [0, 1], ids=["gamma", "eta"])
@pytest.mark.parametrize(
    "edit", [lambda x: x.detach().add_(0.3), lambda x: setattr(x, "data", x.data + 0.3), lambda x: x.data.add_(0.3)]
)
def test_decode_uses_offsets_edited_between_steps(model, edit, index):
    assert_decode_reflects_change(model, lambda: edit(hf_rope_ext.jordan_parameters(model)[index]))


@pytest.mark.parametrize("interruption", ["training", "another cache", "a cropped cache"])
def test_decode_uses_offsets_after_data_edit(interruption):
    model = tiny.load("qwen3", tiny.STABILIZED)

    def change():
        if interruption == "training":
            model(tiny.tokens(), use_cache=False)
        for weight in hf_rope_ext.jordan_parameters(model):
            weight.data.add_(0.3)

    def prepare(cache):
        if interruption == "a cropped cache":
            cache.crop(-1)
        return copy.deepcopy(cache) if interruption == "another cache" else cache

    assert_decode_reflects_change(model, change, prepare)


@pytest.mark.parametrize("switch", [lambda m: m.set_adapter("other"), lambda m: m.base_model.disable_adapter_layers()])
def test_decode_uses_switched_adapter(model, switch):
    config = peft.LoraConfig(target_modules=["v_proj"], task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, config)
    model.add_adapter("other", config)
    for name, weight in model.named_parameters():
        if "default" in name and "offset" in name:
            weight.data += 0.3
    assert_decode_reflects_change(model, lambda: switch(model))


def test_forward_hook_runs_on_every_decode_step(model):
    cache, calls = start_decoding(model), []
    model.model.layers[1].self_attn.jordan.register_forward_hook(lambda *_: calls.append(1))
    decode_step(model, cache), decode_step(model, cache)
    assert len(calls) == 2


def test_model_and_cache_pickle_during_decode(model):
    cache = start_decoding(model)
    copies = pickle.loads(pickle.dumps((model, cache)))
    assert torch.equal(decode_step(*copies), decode_step(model, cache))


def test_decode_continues_outside_inference_mode():
    model = tiny.load("qwen3", tiny.STABILIZED)
    with torch.inference_mode():
        cache = start_decoding(model)
    assert torch.equal(decode_step(model, cache), decode_step(model, start_decoding(model)))


def test_decode_continues_inside_inference_mode():
    model = tiny.load("qwen3", tiny.STABILIZED)
    cache, expected = start_decoding(model), decode_step(model, start_decoding(model))
    with torch.inference_mode():
        assert torch.equal(decode_step(model, cache), expected)
        inference_copy = copy.deepcopy(model)  # its tensors have no version counter
        assert error(decode_step(inference_copy, start_decoding(inference_copy)), expected) < 1e-6
