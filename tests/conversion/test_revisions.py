"""Adapters that pin their base model's revision, using a local Hub cache."""

import huggingface_hub.constants
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import hf_rope_ext
from hf_rope_ext.evaluation.plan import Plan
from hf_rope_ext.evaluation.run import evaluate
from tests import tiny
from tests.cli.commands import read_directory, run_cli, save_model


@pytest.fixture
def pinned_adapter(tmp_path, monkeypatch):
    """Return the PEFT model, the adapter directory and the pinned revision's snapshot directory."""
    repository = tmp_path / "hub" / "models--owner--base"
    (repository / "refs").mkdir(parents=True)
    for name, commit, theta in ("main", "a" * 40, 500.0), ("v1", "b" * 40, 900.0):
        model = AutoModelForCausalLM.from_config(tiny.config("llama", rope_parameters={"rope_theta": theta}))
        tiny.tokenizer().save_pretrained(save_model(model, repository / "snapshots" / commit))
        (repository / "refs" / name).write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    base = AutoModelForCausalLM.from_pretrained("owner/base", revision="v1")
    model = tiny.tune(get_peft_model(base, LoraConfig(r=2, task_type="CAUSAL_LM"), revision="v1")).eval()
    return model, save_model(model, tmp_path / "adapter"), repository / "snapshots" / commit


def test_describe_export_and_evaluate_use_pinned_revision(tmp_path, pinned_adapter):
    model, adapter, base = pinned_adapter
    assert hf_rope_ext.describe(adapter).settings["rope_theta"] == 900
    run_cli("export", adapter, tmp_path / "out", "--rope", {"rope_type": "yarn-1M", "factor": 2})
    assert read_directory(tmp_path / "out")["model.safetensors"] == read_directory(base)["model.safetensors"]
    text = "The pinned revision, and no other."
    (run,) = evaluate(adapter, text, Plan([len(text)], ["perplexity"]))["runs"]
    ids = torch.tensor([tiny.tokenizer().encode(text)])
    expected = model(input_ids=ids, labels=ids).loss.exp().item()
    assert run["perplexity"]["overall"]["perplexity"]["value"] == pytest.approx(expected, rel=1e-5)
