"""What holds for every method that extends a model without tuning."""

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model

import hf_rope_ext
from tests import tiny
from tests.formula import formula_logits, formula_model
from tests.generation.test_generation import assert_same_generation, generate
from tests.measures import error
from tests.modeling.test_accuracy import LLAMA3

POSITIONS = torch.arange(40)[None]
pytestmark = pytest.mark.parametrize("rope", [tiny.CHUNKED, tiny.GROUPED], ids=tiny.name_of)


def test_scaled_base_type_keeps_its_native_length(rope):
    base = {"rope_type": "llama3", **LLAMA3}
    config = tiny.config("llama", rope_parameters=base | {"rope_theta": tiny.THETA})
    assert hf_rope_ext.describe(config, {"rope_type": rope["rope_type"]}).settings["native_length"] == tiny.NATIVE
    config.rope_scaling = rope
    expected = formula_logits("llama", rope, tiny.tokens(), POSITIONS, base=base)
    assert error(tiny.logits(tiny.load("llama", config=config)), expected) < 2e-5


@pytest.mark.parametrize("checkpointing", [False, True])
def test_gradients_match_reference(rope, checkpointing):
    model, ids = tiny.load(rope=rope).train(), tiny.tokens()
    if checkpointing:
        model.gradient_checkpointing_enable()
    model(ids).logits.square().mean().backward()
    reference = formula_model(tiny.HYBRID, rope, POSITIONS)
    reference(ids).logits.square().mean().backward()
    for (name, actual), expected in zip(model.named_parameters(), reference.parameters(), strict=True):
        if "self_attn" in name:
            assert error(actual.grad, expected.grad) < 2e-5, name


@pytest.mark.parametrize("family", [tiny.HYBRID, "llama"])
@pytest.mark.parametrize("token_slice", [slice(13, None), slice(25)], ids=["left", "right"])
def test_padded_sequence_matches_unpadded(rope, family, token_slice):
    model, ids, mask = tiny.load(family, rope), tiny.tokens(), torch.zeros(2, 40, dtype=torch.long)
    mask[0, token_slice] = mask[1] = 1
    assert (
        error(tiny.logits(model, ids, attention_mask=mask)[:1, token_slice], tiny.logits(model, ids[:1, token_slice]))
        < 2e-5
    )


def test_position_ids_must_be_consecutive_beyond_native_length(rope):
    model, ids, mask = tiny.load("llama", rope), tiny.tokens(1), torch.rand(1, 40) > 0.3
    assert error(tiny.logits(model, ids, position_ids=POSITIONS + 10**6), tiny.logits(model, ids)) < 2e-5
    masked_logits = tiny.logits(model, ids, attention_mask=mask, position_ids=mask.cumsum(-1) - 1)
    assert error(masked_logits[mask], tiny.logits(model, ids[mask][None])[0]) < 2e-5
    for inputs in {"attention_mask": mask}, {"position_ids": 2 * POSITIONS}:
        with pytest.raises(ValueError, match="count the unmasked tokens"):
            tiny.logits(model, ids, **inputs)


def test_position_ids_may_skip_only_within_native_length(rope):
    model, ids = tiny.load("llama", rope), tiny.tokens(1, 17)
    inputs = {"position_ids": 2 * POSITIONS[:, :16], "attention_mask": torch.ones(1, 16)}
    assert (
        error(tiny.logits(model, ids[:, :16], **inputs), tiny.logits(tiny.load("llama"), ids[:, :16], **inputs)) < 2e-5
    )
    with pytest.raises(ValueError, match="count the unmasked tokens"):
        tiny.logits(model, ids, position_ids=2 * POSITIONS[:, :17], attention_mask=torch.ones(1, 17))


@pytest.mark.parametrize("family", tiny.VISION)
def test_images_match_upstream_within_native_length_and_raise_beyond(rope, family):
    model, inputs = (
        tiny.load(family, {"rope_type": rope["rope_type"], "original_max_position_embeddings": 26}),
        tiny.image_inputs(),
    )
    assert_same_generation(
        generate(model, max_new_tokens=7, **inputs), generate(tiny.load(family), max_new_tokens=7, **inputs)
    )
    model.register_forward_pre_hook(lambda *_: pytest.fail("The forward pass ran before validation."))
    with pytest.raises(ValueError, match="Images, video"):
        generate(model, max_new_tokens=8, **inputs)


def test_settings_are_saved_with_an_adapter(rope, tmp_path):
    model = tiny.tune(get_peft_model(tiny.load("llama", rope), LoraConfig(task_type="CAUSAL_LM")))
    model.save_pretrained(tmp_path)
    assert torch.equal(tiny.logits(AutoPeftModelForCausalLM.from_pretrained(tmp_path)), tiny.logits(model))


def test_output_attentions_raises(rope):
    with pytest.raises(ValueError, match="output_attentions"):
        tiny.logits(
            tiny.load("llama", {"rope_type": rope["rope_type"]}, attn_implementation="eager"), output_attentions=True
        )
