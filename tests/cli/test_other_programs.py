"""Third-party CLIs under `hf-rope-ext run`. They start slowly, so these tests run only if lm-eval is installed."""

import importlib.util
import json

import pytest
import torch
import torch.nn.functional as F
from peft import AutoPeftModelForCausalLM

import hf_rope_ext
from tests import tiny
from tests.cli.commands import run_cli, run_python
from tests.generation.test_per_request import load_upstream_yarn

pytestmark = pytest.mark.skipif(importlib.util.find_spec("lm_eval") is None, reason="needs lm-eval")

TEXTS = ["The quick brown fox jumps over the lazy dog.", "Pack my box with five dozen liquor jugs."]
TASK = """
task: local_text
dataset_path: json
dataset_kwargs: {data_files: {test: data/train.jsonl}}
test_split: test
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: text
metric_list: [{metric: byte_perplexity}]
"""


@pytest.fixture
def run_program(tmp_path):
    run_cli("convert", tiny.checkpoint("llama"), tmp_path / "model", "--rope", tiny.STABILIZED)
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "train.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))

    def run_program(command):
        environment = {"HF_HOME": str(tmp_path / "cache"), "CUDA_VISIBLE_DEVICES": ""}
        result = run_python("-m", "hf_rope_ext", "run", *command.split(), cwd=tmp_path, environment=environment)
        assert result.returncode == 0, result.stderr

    return run_program


def test_trl_trains_adapter_in_child_process(run_program, tmp_path, monkeypatch):
    run_program(
        "trl sft --model_name_or_path model --dataset_name data --output_dir out --use_peft --lora_target_modules "
        "q_proj --max_steps 2 --use_cpu --bf16 false --report_to none --save_strategy no"
    )
    monkeypatch.chdir(tmp_path)
    model = AutoPeftModelForCausalLM.from_pretrained("out")
    offsets = hf_rope_ext.jordan_parameters(model)
    assert len(offsets) == 4 and all(offset.any() for offset in offsets)
    assert "jordan_stabilized" in (tmp_path / "out" / "README.md").read_text(encoding="utf-8")


def test_lm_eval_measures_converted_model(run_program, tmp_path):
    (tmp_path / "task.yaml").write_text(TASK)
    run_program(
        "-m lm_eval --model_args pretrained=model --tasks local_text --include_path . --device cpu --output_path out"
    )
    results = json.loads(next((tmp_path / "out").rglob("results*.json")).read_text())["results"]["local_text"]

    def compute_byte_perplexity(model):
        sequences = [torch.tensor([tiny.tokenizer().encode("<eos>" + text)]) for text in TEXTS]
        with torch.no_grad():
            total = sum(model(input_ids, labels=input_ids).loss * (input_ids.shape[1] - 1) for input_ids in sequences)
        return float((total / len("".join(TEXTS))).exp())

    assert results["byte_perplexity,none"] == pytest.approx(
        compute_byte_perplexity(tiny.load("llama", tiny.STABILIZED)), 1e-5
    )
    assert results["byte_perplexity,none"] != pytest.approx(compute_byte_perplexity(tiny.load("llama")), 1e-3)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_lm_eval_selects_yarn_factor_per_sequence_at_any_batch_size(batch_size):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    pairs = [((TEXTS[0] * 4)[:length].strip(), " dog") for length in (150, 100, 55, 10)]
    harness = HFLM(tiny.load("llama", tiny.BARE_YARN), tokenizer=tiny.tokenizer(), batch_size=batch_size)
    scores = harness.loglikelihood([Instance("loglikelihood", {}, pair, 0) for pair in pairs])
    for (score, _), pair, factor in zip(scores, pairs, (4, 2, 1, 1), strict=True):
        ids = torch.tensor([tiny.tokenizer().encode("".join(pair))])
        logits = tiny.logits(load_upstream_yarn("llama", factor), ids[:, :-1])[0, -4:]
        assert score == pytest.approx(-float(F.cross_entropy(logits, ids[0, -4:], reduction="sum")), rel=1e-5)
