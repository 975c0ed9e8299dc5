import json
import math
import re
import subprocess
import sys
import time

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import hf_rope_ext
from hf_rope_ext.cache.access import CACHE_KEYWORD
from hf_rope_ext.cli import main
from hf_rope_ext.evaluation import corpus
from hf_rope_ext.evaluation.models import Candidate
from hf_rope_ext.evaluation.plan import Plan
from hf_rope_ext.evaluation.plots import plot_perplexity_curve
from hf_rope_ext.evaluation.run import evaluate
from tests import tiny

PLAN = Plan([16, 48], ["perplexity"], windows=2)
YARN = {"rope_type": "yarn-1M", "factor": 2}
JORDAN_ON_YARN = {"rope_type": "jordan", "base_rope_type": "yarn-1M", "factor": 2}


@torch.no_grad()
def compute_expected_perplexity(model, text, run, start=0, stop=48, **inputs):
    ids = torch.tensor(
        [tiny.tokenizer().encode(text[position : position + stop]) for position in run["perplexity"]["window_offsets"]]
    )
    loss = model.eval()(input_ids=ids, labels=ids.masked_fill(torch.arange(stop) < start, -100), **inputs).loss
    return pytest.approx(math.exp(loss), rel=1e-5)


def get_overall_perplexity(run):
    return run["perplexity"]["overall"]["perplexity"]["value"]


def test_rope_settings_are_compared_on_same_tokens(model_directory, text):
    linear = {"rope_type": "linear", "factor": 2.0}
    report = evaluate(model_directory, text, PLAN, ropes=["stock", YARN, linear, "jordan"])
    runs = report["runs"]
    assert [run["rope"] for run in runs] == ["stock", "yarn-1M factor=2", "linear factor=2.0", "jordan"]
    for run, rope in zip(runs, [None, YARN, linear | {"rope_theta": tiny.THETA}, None], strict=True):
        model = tiny.load("llama", rope)
        for range_summary in run["perplexity"]["ranges"] + run["perplexity"]["curve"]:
            estimate = range_summary["perplexity"]
            assert estimate["value"] == compute_expected_perplexity(
                model, text, run, range_summary["start"], range_summary["stop"]
            )
            assert estimate["low"] < estimate["value"] < estimate["high"]
    ratios = [run["perplexity"]["overall"]["ratio"] for run in runs[1:]]
    assert ratios[0]["value"] == pytest.approx(get_overall_perplexity(runs[1]) / get_overall_perplexity(runs[0]))
    # Untuned Jordan equals the upstream model, so the paired interval collapses to 1.
    assert all(bound is None or bound == pytest.approx(1, abs=1e-5) for bound in ratios[2].values())
    plotted = plot_perplexity_curve(report).axes[0].lines[1].get_ydata()
    assert list(plotted) == [range_summary["perplexity"]["value"] for range_summary in runs[1]["perplexity"]["curve"]]


def test_quantized_cache_perplexity_matches_full_forward_pass(model_directory, text):
    runs = evaluate(model_directory, text, PLAN, ropes=[YARN], caches=[16, "8/4", "4"])["runs"]
    assert [run["rope"] for run in runs] == [f"yarn-1M factor=2, cache {bits}" for bits in ("16/16", "8/4", "4/4")]
    model = tiny.load("llama", YARN)
    assert get_overall_perplexity(runs[0]) == compute_expected_perplexity(model, text, runs[0])
    for run, bits in zip(runs[1:], [(8, 4), (4, 4)], strict=True):
        compact = {CACHE_KEYWORD: hf_rope_ext.CompactCache(model.config, *bits)}
        assert (
            get_overall_perplexity(run)
            == compute_expected_perplexity(model, text, run, **compact)
            != get_overall_perplexity(runs[0])
        )


def test_each_length_is_scored_with_its_yarn_factor(model_directory, text):
    automatic_yarn = {"rope_type": "yarn-1M", "original_max_position_embeddings": 16}
    upstream_yarn = automatic_yarn | {"rope_type": "yarn", "factor": 3.0}
    plan = Plan([16, 24, 32, 48], ["perplexity"], windows=2)
    runs = evaluate(model_directory, text, plan, ropes=["stock", automatic_yarn, YARN, upstream_yarn])["runs"]
    factors = [[range_summary["factor"] for range_summary in run["perplexity"]["ranges"]] for run in runs]
    assert factors == [[None] * 4, [1, 2, 2, 4], [2] * 4, [3] * 4]
    for range_summary in runs[1]["perplexity"]["ranges"]:
        model = tiny.load("llama", upstream_yarn | {"factor": range_summary["factor"], "rope_theta": tiny.THETA})
        assert range_summary["perplexity"]["value"] == compute_expected_perplexity(
            model, text, runs[1], range_summary["start"], range_summary["stop"]
        )


def test_haystack_uses_reported_yarn_factor(model_directory):
    automatic_yarn = {"rope_type": "yarn-1M", "original_max_position_embeddings": 160}
    plan = Plan([160, 200], ["passkey"], depths=1, samples=1)
    runs = evaluate(model_directory, plan=plan, ropes=[automatic_yarn, "stock", automatic_yarn | {"factor": 2}])["runs"]
    automatic, upstream, fixed = (run["passkey"]["lengths"] for run in runs)
    assert [row["factor"] for row in automatic] == [1, 2]
    assert [row["answer_loss"] for row in automatic] == pytest.approx(
        [upstream[0]["answer_loss"], fixed[1]["answer_loss"]]
    )
    assert upstream[1]["loss_difference"]["low"] is None  # one question has no variance


def test_peak_memory_is_measured_per_run(text):
    model, buffers = tiny.load("llama"), []

    def allocate_buffer(*_):
        buffers.append(torch.ones(1 << 28, dtype=torch.uint8))
        time.sleep(0.2)  # memory is sampled
        buffers.clear()

    plan = Plan([48], ["perplexity"], windows=1)
    with model.lm_head.register_forward_hook(allocate_buffer):
        (with_buffer,) = evaluate(model, text, plan, tokenizer=tiny.tokenizer())["runs"]
    (without_buffer,) = evaluate(model, text, plan, tokenizer=tiny.tokenizer())["runs"]
    assert (
        with_buffer["peak_bytes"] - without_buffer["peak_bytes"] == pytest.approx(1 << 28, rel=0.2)
        and with_buffer["seconds"] >= 0.2
    )


@pytest.mark.parametrize("rope", ["stock", "dual_chunk"])
def test_model_without_rope_is_rejected(tmp_path, text, rope):
    tiny.config("granitemoehybrid", position_embedding_type="nope").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="has no RoPE"):
        evaluate(tmp_path, text, PLAN, ropes=[rope])


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
@pytest.mark.parametrize("lora", [False, True])
def test_tuned_model_keeps_learned_parameters(tmp_path, text, family, lora):
    model = tiny.load(family, tiny.JORDAN)
    model = tiny.tune(peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])) if lora else model)
    model.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    tokenizer = None if family == "llama" else tiny.tokenizer()  # AutoTokenizer would rebuild it as Qwen's
    saved, extended = evaluate(tmp_path, text, PLAN, ropes=["stock", JORDAN_ON_YARN], tokenizer=tokenizer)["runs"]
    assert get_overall_perplexity(saved) == compute_expected_perplexity(model, text, saved)
    assert get_overall_perplexity(extended) == compute_expected_perplexity(
        hf_rope_ext.apply(model, JORDAN_ON_YARN), text, extended
    )
    with pytest.raises(ValueError, match="base_rope_type"):
        evaluate(tmp_path, text, PLAN, ropes=[YARN])


def test_upstream_adapter_accepts_override_and_uses_base_tokenizer(tmp_path, model_directory, text):
    base = tiny.auto_class("llama").from_pretrained(model_directory)
    model = tiny.tune(peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"])))
    model.save_pretrained(tmp_path)
    (run,) = evaluate(tmp_path, text, PLAN, ropes=[YARN])["runs"]
    assert get_overall_perplexity(run) == compute_expected_perplexity(hf_rope_ext.apply(model, YARN), text, run)


@pytest.mark.parametrize("rope", [None, tiny.JORDAN], ids=tiny.name_of)
def test_adapter_loads_with_its_training_model_class(tmp_path, text, rope):
    options = {"rope_scaling": rope} if rope else {}
    base = AutoModelForCausalLM.from_pretrained(tiny.checkpoint("qwen3_5"), **options)
    model = tiny.tune(peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"])))
    model.save_pretrained(tmp_path)
    (run,) = evaluate(tmp_path, text, PLAN, tokenizer=tiny.tokenizer())["runs"]
    assert get_overall_perplexity(run) == compute_expected_perplexity(model, text, run)


def test_adapter_resizes_embeddings_and_mismatched_adapter_is_rejected(tmp_path, model_directory, text):
    base = AutoModelForCausalLM.from_pretrained(model_directory)
    base.resize_token_embeddings(tiny.VOCAB + 8)
    model = tiny.tune(peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"])))
    model.save_pretrained(tmp_path)
    (run,) = evaluate(tmp_path, text, PLAN)["runs"]
    assert get_overall_perplexity(run) == compute_expected_perplexity(model, text, run)
    peft.LoraConfig(target_modules=["q_proj", "k_proj"], base_model_name_or_path=model_directory).save_pretrained(
        tmp_path
    )
    with pytest.raises(ValueError, match="does not fit"):
        evaluate(tmp_path, text, PLAN)


def test_checkpoints_are_compared_and_jordan_is_ablated(tmp_path, capsys, model_directory, text):
    model, tuned = tiny.tune(tiny.load("llama", tiny.JORDAN)), tmp_path / "_a$x^$b[red]"
    model.save_pretrained(tuned)
    tiny.tokenizer().save_pretrained(tuned)
    (tmp_path / "book.txt").write_text(text)
    arguments = ["--text", tmp_path / "book.txt", "--lengths", 48, "--tasks", "perplexity", "--drop-jordan", "--json"]
    status, out, err = run_eval_command(capsys, model_directory, tuned, *arguments, "--plot", tmp_path)
    assert status == 0, err
    upstream, learned, ablated = runs = json.loads(out)["runs"]
    labels = ["llama: stock", f"{tuned.name}: jordan (learned γ, η)", f"{tuned.name}: jordan (γ = η = 0)"]
    assert [run["rope"] for run in runs] == labels
    assert [item.get_text() for item in plot_perplexity_curve(json.loads(out)).legends[0].texts] == labels
    assert get_overall_perplexity(learned) == compute_expected_perplexity(model, text, learned)
    assert (
        get_overall_perplexity(ablated)
        == pytest.approx(get_overall_perplexity(upstream), rel=1e-5)
        != get_overall_perplexity(learned)
    )

    extended_tokenizer = tiny.tokenizer()
    extended_tokenizer.add_tokens(["new"])
    extended_tokenizer.save_pretrained(tuned)
    assert "different vocabularies" in run_eval_command(capsys, model_directory, tuned, *arguments)[2]


def test_long_text_is_tokenized_only_as_needed(monkeypatch, model_directory, text):
    monkeypatch.setattr(corpus, "_INITIAL_CHARACTER_COUNT", 30)
    assert evaluate(model_directory, text, PLAN)["text"]["tokens"] == 120  # the first doubling that holds 2 × 48


def test_prompt_learning_adapter_is_rejected(tmp_path, model_directory, text):
    config = peft.PromptTuningConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=2, base_model_name_or_path=model_directory
    )
    config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="Prompt-learning"):
        evaluate(tmp_path, text, PLAN)


def test_training_model_is_evaluated_without_dropout_and_restored(text):
    model = tiny.load("llama", YARN, attention_dropout=0.5).train()
    (run,) = evaluate(model, text, PLAN, tokenizer=tiny.tokenizer())["runs"]
    assert all(module.training for module in model.modules())
    assert get_overall_perplexity(run) == compute_expected_perplexity(model, text, run)
    with pytest.raises(ValueError, match="evaluated unmodified"):
        evaluate(model, text, PLAN, tokenizer=tiny.tokenizer(), ropes=["jordan"])


def run_eval_command(capsys, *arguments):
    with pytest.raises(SystemExit) as exit_info:
        main(["eval", *map(str, arguments)])
    return exit_info.value.code, *capsys.readouterr()


def test_command_prints_tables_or_json_and_writes_plots(tmp_path, capsys, model_directory, text):
    (tmp_path / "book.txt").write_text(text, encoding="utf-8-sig")
    arguments = [
        model_directory,
        "--text",
        tmp_path / "book.txt",
        "--lengths",
        "0.5k,256",
        "--depths",
        2,
        "--samples",
        1,
    ]
    arguments += ["--tasks", "perplexity,copy,passkey,needles", "--rope", "stock", "--rope", json.dumps(YARN)]
    status, out, err = run_eval_command(capsys, *arguments, "--json", "--plot", tmp_path / "plots")
    report = json.loads(out)
    assert status == 0 and "needles, yarn-1M factor=2" in err
    assert report["plan"]["lengths"] == [256, 512]
    assert sorted(file.name for file in (tmp_path / "plots").iterdir()) == [
        "copy.png",
        "needles.png",
        "passkey.png",
        "perplexity.png",
    ]
    status, out, _ = run_eval_command(capsys, *arguments)
    assert status == 0 and all(f"{get_overall_perplexity(run):,.2f} (" in out for run in report["runs"])
    assert out.count("0/2 (0% to 66%)") == 8 and "Tokens copied over 4 × 512" in out
    assert out.count("YaRN factor 2") == 8 and out.count("GiB") == 2 and not re.search(r"\((\S+) to \1\)", out)
    assert all(f"{row['loss_difference']['value']:+.2f} (" in out for row in report["runs"][1]["needles"]["lengths"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--text", "./missing.txt"], "no text file"),
        (["--lengths", "8k"], "8,192 are needed"),
        (["--windows", 1000], "1000 × 32 tokens"),
        (["--lengths", "2000M"], "GiB of KV cache"),
        (["--lengths", "8,000"], "no separators"),
        (["--lengths", "4"], "at least 16"),
        (["--tasks", "passkey"], "prompt with 1 keys needs at least"),
        (["--tasks", "ppl"], "perplexity, copy, passkey, needles"),
        (["--tasks", "copy"], "needs at least 96 tokens"),
        (["--samples", 10**9], "at most 10,000 questions"),
        (["--tasks", "passkey", "--lengths", "128k", "--samples", 2000], "above the limit"),
        (["--chat"], "only to passkey and needles"),
        (["--chat", "--tasks", "passkey"], "no chat template"),
        (["--drop-jordan"], "no model has a Jordan rope type"),
        (["--samples", 0], "samples must be at least 1"),
        (["--rope", "{'factor': 2"], "not valid JSON"),
        (["--rope", "stock", "--rope", "jordon"], "Did you mean 'jordan'"),
        (["--rope", "stok"], "stok"),
        (["--rope", "linear"], "factor"),
        (["--rope", '{"rope_type": "dynamic", "factor": 2.0}'], "cannot be prefilled in chunks"),
        (["--cache", "16/8"], "Use 16, 8, 4, 8/4 or 4/8"),
        (["--cache", 8], "requires an hf-rope-ext rope type, got stock"),
        (["--device", "gpu"], "device='gpu' is not available"),
        (["--dtype", "int8"], "dtype must be"),
    ],
)
def test_invalid_input_prints_one_line_before_weights_load(
    tmp_path, capsys, monkeypatch, model_directory, text, arguments, message
):
    monkeypatch.setattr(Candidate, "load", lambda _: pytest.fail("loaded weights"))
    (tmp_path / "book.txt").write_text(text)
    default_arguments = ["--text", tmp_path / "book.txt", "--lengths", 32, "--tasks", "perplexity"]
    status, out, err = run_eval_command(capsys, model_directory, *default_arguments, *arguments)
    assert (status, out, err.count("\n")) == (1, "", 1) and message in err


def test_checkpoint_without_tokenizer_is_rejected(text):
    with pytest.raises(ValueError, match="tokenizer"):
        evaluate(tiny.checkpoint("qwen3"), text, PLAN)


def test_command_and_text_modules_do_not_import_torch():
    code = "import sys, hf_rope_ext.cli.eval, hf_rope_ext.evaluation.text; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_missing_extra_is_named_in_error(capsys, monkeypatch, model_directory):
    monkeypatch.setitem(sys.modules, "scipy", None)
    for name in "run", "retrieval", "intervals":
        monkeypatch.delitem(sys.modules, f"hf_rope_ext.evaluation.{name}")
    status, _, err = run_eval_command(capsys, model_directory, "--tasks", "passkey")
    assert status == 1 and "scipy is not installed" in err and "pip install '.[eval]'" in err
