"""Runs the examples on tiny models."""

import functools
import json
import re
import runpy
import shutil
from pathlib import Path

import pytest
import trl
from transformers import AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from tests import tiny


@pytest.fixture
def run_example(monkeypatch, capsys, tmp_path):
    def run_example(name, pattern, **options):
        monkeypatch.syspath_prepend("examples")
        runpy.run_path(f"examples/{name}.py")["main"](rope="jordan_stabilized", text=None, out=str(tmp_path), **options)
        output = capsys.readouterr().out
        return output, [
            float(number) for match in re.findall(pattern, output) for number in re.findall(r"\d+\.\d+", match)
        ]

    return run_example


@pytest.fixture
def model(tmp_path):
    directory = shutil.copytree(tiny.checkpoint("llama"), tmp_path / "base")
    tiny.tokenizer().save_pretrained(directory)
    return str(directory)


@pytest.mark.parametrize("name", ["quickstart", "hybrid"])
def test_example_matches_upstream_then_improves_and_reloads(name, run_example, model):
    options = {"model": model, "length": 24, "long": 100} if name == "quickstart" else {}
    output, (upstream, plugin, tuned, reloaded) = run_example(name, r"Held-out.*|Fine-tuned.*", steps=3, **options)
    assert plugin == pytest.approx(upstream, rel=1e-4)
    assert reloaded == tuned < plugin
    assert ("Perplexity from token 64 to 100: stock" in output) == (name == "quickstart")
    assert ("1 of 4 rotate: 3" if name == "hybrid" else "2 of 2 rotate") in output


def test_long_rows_example_does_not_truncate(run_example, model, monkeypatch):
    """SFTTrainer truncates sequences to 1,024 tokens by default."""
    lengths, forward = [], LlamaDecoderLayer.forward

    def record_length(layer, hidden_states, *args, **kwargs):
        lengths.append(hidden_states.shape[1])
        return forward(layer, hidden_states, *args, **kwargs)

    monkeypatch.setattr(LlamaDecoderLayer, "forward", record_length)
    run_example("long_rows", "loss", model=model, steps=1, length=1100)
    assert set(lengths) == {1100}


def test_fine_tuning_guide_recipe_does_not_truncate(model, tmp_path, monkeypatch, capsys):
    guide = Path("docs/fine-tuning.md").read_text(encoding="utf-8")
    recipe, output = re.search(r"```python\n(.*?)```.*?```text\n(.*?)```", guide, re.DOTALL).groups()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(trl, "SFTConfig", functools.partial(trl.SFTConfig, use_cpu=True, bf16=False, report_to=[]))
    Path("long.jsonl").write_text(json.dumps({"text": "A long row. " * 100}))
    exec(recipe.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model)), scope := {})
    assert capsys.readouterr().out.endswith("\n" + output)
    trainer = scope["trainer"]
    assert trainer.state.log_history[-1]["num_tokens"] == 1201 * trainer.state.global_step  # including EOS
    assert AutoModelForCausalLM.from_pretrained("adapter").config.rope_parameters["factor"] == 4


def test_lora_example_improves_and_reloads(run_example, model):
    _, (before, after, reloaded) = run_example("lora", r"Held-out.*reloaded", model=model, steps=3, length=24)
    assert reloaded == after < before
