"""The `drift` bound on learned γ and η, in plain optimizer loops."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import hf_rope_ext
from tests import tiny

DEFAULT_JORDAN = {"rope_type": "jordan"}


def stack_jordan_values(model):
    """Return a tensor of shape (2 for γ and η, layers, KV heads, blocks)."""
    return torch.stack([torch.stack(pair) for pair in hf_rope_ext.jordan_values(model).values()], 1)


def run_steps(model, optimizer, step_count, loss):
    for _ in range(step_count):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        yield stack_jordan_values(model)


@pytest.fixture(scope="module")
def initialized_model():
    return tiny.load("llama", DEFAULT_JORDAN | {"gamma": 0.001, "eta": -0.01})


@given(offset=st.floats(-(2.0**100), 2.0**100, width=32))
def test_any_offset_stays_within_drift_bound(initialized_model, offset):
    for parameter in hf_rope_ext.jordan_parameters(initialized_model):
        parameter.data.fill_(offset)
    gamma, eta = stack_jordan_values(initialized_model).double()
    assert gamma.min() >= 0
    assert max((gamma - 0.001).abs().max(), (eta + 0.01).abs().max()) <= 0.1 / tiny.NATIVE + 1e-9


@pytest.mark.parametrize("rope_type", ["jordan", "jordan_stabilized"])
@pytest.mark.parametrize(("optimizer_class", "learning_rate"), [(torch.optim.SGD, 100.0), (torch.optim.Adam, 0.3)])
def test_bound_holds_for_any_optimizer_unless_drift_is_null(rope_type, optimizer_class, learning_rate):
    def get_max_magnitudes(**keys):
        model, ids = tiny.load("llama", {"rope_type": rope_type, **keys}), tiny.tokens()
        optimizer = optimizer_class(hf_rope_ext.jordan_parameters(model), lr=learning_rate)
        trajectory = torch.stack(list(run_steps(model, optimizer, 4, lambda: model(ids, labels=ids).loss)))
        return (trajectory.abs().amax((0, 2, 3, 4)) * tiny.NATIVE).tolist()

    gamma, eta = get_max_magnitudes()
    assert 0.01 < gamma <= 0.1 + 1e-8
    assert (eta <= 0.1 + 1e-8) == (rope_type == "jordan")
    assert min(get_max_magnitudes(drift=None)) > 0.2


@pytest.mark.parametrize("length", [128, 8192, 2**20])
def test_values_reach_and_leave_bound_at_lora_learning_rate(length):
    model, ids = tiny.load("llama", DEFAULT_JORDAN, max_position_embeddings=length), tiny.tokens()
    optimizer = torch.optim.AdamW(hf_rope_ext.jordan_parameters(model), lr=2e-4)
    *_, trained_values = run_steps(model, optimizer, 10, lambda: model(ids, labels=ids).loss)
    assert trained_values[1].abs().median() * length > 0.003
    assert trained_values[0].max() * length > 0.003

    def sum_values():
        return sum(each.sum() for layer in model.model.layers for each in layer.self_attn.jordan())

    optimizer = torch.optim.AdamW(hf_rope_ext.jordan_parameters(model), lr=2e-4)
    *_, maximized = run_steps(model, optimizer, 300, lambda: -sum_values())
    assert maximized.min() * length > 0.095
    *_, minimized = run_steps(model, optimizer, 120, sum_values)
    assert minimized.median() * length < 0.05


@pytest.mark.parametrize("lora", [False, True])
def test_context_extension_preserves_tuned_values(lora, tmp_path):
    model = tiny.load("llama", DEFAULT_JORDAN)
    model = tiny.tune(get_peft_model(model, LoraConfig(task_type="CAUSAL_LM")) if lora else model)
    before, extension = stack_jordan_values(model), {"base_rope_type": "yarn-1M", "factor": 8}
    auto = AutoPeftModelForCausalLM if lora else AutoModelForCausalLM
    model.save_pretrained(tmp_path / "short")
    hf_rope_ext.apply(model, extension).save_pretrained(tmp_path / "long")
    others = [auto.from_pretrained(tmp_path / "short", max_position_embeddings=4096)]
    others += [] if lora else [auto.from_pretrained(tmp_path / "short", rope_scaling=extension)]
    for each in model, auto.from_pretrained(tmp_path / "long"), *others:
        assert each.config.max_position_embeddings >= 8 * tiny.NATIVE
        assert torch.equal(stack_jordan_values(each), before)


def test_untuned_bound_follows_max_length():
    model = hf_rope_ext.apply(tiny.load("llama", DEFAULT_JORDAN), {"base_rope_type": "yarn-1M", "factor": 8})
    assert stack_jordan_values(tiny.tune(model)).abs().max() * 8 * tiny.NATIVE == pytest.approx(0.1, abs=0.01)
