"""Adaption prompts rotate their own queries, and are refused before any training."""

import peft
import pytest
import torch

import hf_rope_ext
from tests import tiny


def add_adaption_prompt(model):
    return peft.get_peft_model(model, peft.AdaptionPromptConfig(adapter_len=2, adapter_layers=1, task_type="CAUSAL_LM"))


@pytest.mark.parametrize("rope", tiny.ALL_TYPES, ids=tiny.name_of)
def test_adaption_prompt_is_rejected_and_model_is_unchanged(rope):
    model = tiny.load("llama", rope)
    expected = tiny.logits(model)
    with pytest.raises(ValueError, match=r"Adaption prompts .* Use LoRA"):
        add_adaption_prompt(model)
    assert torch.equal(tiny.logits(model), expected)
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_upstream_model_keeps_its_adaption_prompt_and_rejects_plugin_types(tmp_path):
    tiny.load("llama", tiny.CHUNKED)  # activates the hooks
    add_adaption_prompt(tiny.load("llama")).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"Adaption prompts .* Use LoRA"):
        peft.PeftModel.from_pretrained(tiny.load("llama", tiny.CHUNKED), tmp_path)
    model = peft.PeftModel.from_pretrained(tiny.load("llama"), tmp_path)
    expected = tiny.logits(model, use_cache=False)
    with pytest.raises(ValueError, match=r"adaption prompt.* LoRA"):
        hf_rope_ext.apply(model, tiny.CHUNKED)
    assert torch.equal(tiny.logits(model, use_cache=False), expected)
