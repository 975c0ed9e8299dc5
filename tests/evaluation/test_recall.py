import json
import math
import re

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from hf_rope_ext.evaluation.corpus import Corpus
from hf_rope_ext.evaluation.models import Candidate, list_untuned_types
from hf_rope_ext.evaluation.plan import Plan
from hf_rope_ext.evaluation.recall_windows import build_recall_windows
from hf_rope_ext.evaluation.run import evaluate
from hf_rope_ext.evaluation.scorer import Scorer
from hf_rope_ext.evaluation.tables import print_tables
from tests import tiny
from tests.evaluation.test_evaluate import run_eval_command

NATIVE = 1024
STATEMENT = re.compile(r"The special magic number for (\w+-\w+) is: (\d{7})\.")


def install_oracle(monkeypatch, max_distances, confidences=None):
    """Make loaded models predict by suffix matching, up to a distance that depends on their label."""
    load = Candidate.load

    def load_oracle(candidate):
        model, history, max_distance = load(candidate), bytearray(), max_distances.get(candidate.label, 0)

        def record_tokens(_, args, kwargs):
            history[int(kwargs["position_ids"][0, 0]) :] = kwargs["input_ids"][0].tolist()

        def predict_token(stop):
            for size in 24, 16, 8:
                if (index := history.rfind(history[stop - size : stop], max(0, stop - max_distance), stop - 1)) >= 0:
                    return history[index + size]
            return 0

        def replace_logits(_, args, logits):
            tokens = [predict_token(stop + 1) for stop in range(len(history) - logits.shape[1], len(history))]
            return (confidences or {}).get(candidate.label, 1.0) * F.one_hot(torch.tensor([tokens]), tiny.VOCAB)

        model.model.register_forward_pre_hook(record_tokens, with_kwargs=True)
        model.lm_head.register_forward_hook(replace_logits)
        return model

    monkeypatch.setattr(Candidate, "load", load_oracle)


def get_lengths_by_run(report):
    return {run["rope"]: [row["length"] for row in run["recall"]["lengths"]] for run in report["runs"]}


@pytest.mark.parametrize(("length", "expected_counts"), [(32768, [64, 24, 32]), (4096, [10, 3, 5]), (700, [1, 1, 1])])
def test_window_contains_each_answer_before_its_question(text, length, expected_counts):
    tokenizer = tiny.tokenizer()
    (window,) = build_recall_windows(Corpus(tokenizer, text * 12), length)
    kinds = [item.kind for item in window.items]
    assert [kinds.count(kind) for kind in ("needles", "latest", "copied")] == expected_counts
    assert len(window.ids) == length and window.text_mask.sum() >= 0.48 * length
    assert tokenizer.decode(window.ids[window.text_mask]) in text * 12
    content = tokenizer.decode(window.ids)
    statements = list(STATEMENT.finditer(content, 0, window.question_start))
    for item in window.items:
        start, answer = int(item.answer_indices[0]), tokenizer.decode(window.ids[item.answer_indices])
        assert start > window.question_start
        if item.kind == "copied":
            assert content[item.position + 8 : item.position + 24] == answer
            continue
        key = content[:start].split()[-2]
        matches = [match for match in statements if match[1] == key]
        assert [match[2] == answer for match in matches] == [False] * (item.kind == "latest") + [True]
        assert matches[-1].start() == item.position + 1
        assert item.kind == "needles" or matches[1].start() - matches[0].start() > 0.3 * window.question_start


@pytest.mark.parametrize("scored", [None, 100])
@torch.no_grad()
def test_losses_match_upstream_forward_pass(long_model_directory, text, scored):
    plan = Plan(["1.5x"], windows=1, scored=scored)
    (row,) = evaluate(long_model_directory, text, plan, ropes=["stock"])["runs"][0]["recall"]["lengths"]
    (window,) = build_recall_windows(Corpus(tiny.tokenizer(), text), 1536)
    logits = AutoModelForCausalLM.from_pretrained(long_model_directory)(window.ids[None]).logits[0]
    losses = F.pad(F.cross_entropy(logits[:-1], window.ids[1:], reduction="none"), (1, 0))
    expected_losses = [float(losses[item.answer_indices].sum()) for item in window.items]
    assert [item["loss"] for item in row["items"]] == pytest.approx(expected_losses, rel=1e-4)
    positions = torch.arange(1536)
    is_scored = window.text_mask & (positions >= (window.question_start - scored if scored else 1))
    masks = [mask for mask in (is_scored & (positions < NATIVE), is_scored & (positions >= NATIVE)) if mask.any()]
    expected = [math.exp(losses[mask].mean()) for mask in masks]
    assert [entry["perplexity"]["value"] for entry in row["perplexity"]] == pytest.approx(expected, rel=1e-4)


def test_one_wrong_digit_fails_only_its_item(text):
    (window,) = build_recall_windows(Corpus(tiny.tokenizer(), text), 2048)
    predictions = window.ids[window.question_start + 1 :].clone()
    wrong_items = {item.kind: item for item in window.items}
    for item in wrong_items.values():
        predictions[item.answer_indices[-1] - window.question_start - 1] = 0
    scores = [outcome["score"] for outcome in window.score_questions(torch.zeros(len(predictions)), predictions)]
    assert scores == [
        15 / 16 * (item.kind == "copied") if item is wrong_items[item.kind] else 1 for item in window.items
    ]


def test_default_command_recommends_clear_winner(tmp_path, capsys, monkeypatch, long_model_directory, text):
    install_oracle(monkeypatch, {"stock": NATIVE, "yarn-1M": 2 * NATIVE, "dual_chunk": 300}, {"dual_chunk": 3.0})
    (tmp_path / "book.txt").write_text(text * 3)
    status, out, err = run_eval_command(capsys, long_model_directory, "--text", tmp_path, "--json", "--plot", tmp_path)
    assert status == 0 and (tmp_path / "recall.png").exists(), err
    report = json.loads(out)
    assert get_lengths_by_run(report) == {"stock": [1024]} | {name: [2048, 4096] for name in list_untuned_types()}
    native, double, quadruple = report["recommendations"]
    assert (native["verdict"], native["rope_scaling"], native["recall"]["value"]) == ("native", None, 1)
    assert (double["verdict"], double["rope_scaling"]) == ("clear", {"rope_type": "yarn-1M"})
    assert "far below" not in str(double["warnings"]) and "far below the model's 100%" in quadruple["warnings"][-1]
    near, far = report["runs"][1]["recall"]["lengths"][1]["by_distance"]
    assert (near["stop"], near["accuracy"]["value"]) == (NATIVE, 1) and far["accuracy"]["value"] < 0.6
    print_tables(report)
    out = capsys.readouterr().out
    assert "At 2,048 tokens: Use yarn-1M. Recall is 100%" in out and 'rope_scaling={"rope_type": "yarn-1M"}' in out


@pytest.mark.parametrize(("max_distance", "verdict", "rope"), [(4096, "tie", "yarn-1M"), (200, "clear", "yarn-1M")])
def test_recall_and_answer_loss_outrank_perplexity(
    monkeypatch, long_model_directory, text, max_distance, verdict, rope
):
    install_oracle(monkeypatch, {"yarn-1M": 4096, "dual_chunk": max_distance}, {"yarn-1M": 40.0})
    report = evaluate(long_model_directory, text * 2, Plan(["2x"], windows=2), ropes=["yarn-1M", "dual_chunk"])
    (recommendation,) = report["recommendations"]
    assert (recommendation["verdict"], recommendation["rope"]) == (verdict, rope)
    assert bool(re.search("noise.*lower answer loss.*--windows 3", recommendation["summary"])) == (verdict == "tie")
    assert "Its perplexity" in str(recommendation["warnings"])


def test_untuned_types_share_one_pass_within_native_length(monkeypatch, long_model_directory, text):
    lengths, score = [], Scorer.score
    monkeypatch.setattr(Scorer, "score", lambda scorer, ids: lengths.append(len(ids)) or score(scorer, ids))
    ropes = ["yarn-1M", "dual_chunk", {"rope_type": "yarn-1M", "factor": 2}]
    report = evaluate(long_model_directory, text, Plan(["1k", "1x"], windows=1), ropes=ropes)
    assert lengths == [1024, 1024] and [run["recall"]["lengths"][0]["reused"] for run in report["runs"]] == [0, 1, 0]


@pytest.mark.parametrize(
    ("character_count", "max_cache_length", "expected_lengths", "note"),
    [
        (1500, 9999, [1024, 1500], "the text has only 1,500"),
        (800, 9999, [800], "no rope types were compared"),
        (5000, 1100, [1024], "Skipped 2,048 tokens: 2,048 tokens need"),
    ],
)
def test_default_lengths_fit_text_and_memory(
    monkeypatch, long_model_directory, text, character_count, max_cache_length, expected_lengths, note
):
    free_bytes = Candidate(long_model_directory, "stock", "cpu", "auto").description.memory(max_cache_length).total
    monkeypatch.setattr("hf_rope_ext.evaluation.models.get_max_memory", lambda: {"cpu": free_bytes})
    report = evaluate(long_model_directory, (text * 2)[:character_count], Plan(windows=1), device="cpu")
    assert report["plan"]["lengths"] == expected_lengths and note in " ".join(report["notes"])


def test_plugin_checkpoint_and_loaded_model_are_evaluated_unmodified(tmp_path, text):
    model = tiny.tune(tiny.load("llama", tiny.JORDAN))
    model.save_pretrained(tmp_path)
    saved, loaded = (
        evaluate(source, text, Plan(["10x"], windows=1), tokenizer=tiny.tokenizer()) for source in (tmp_path, model)
    )
    assert get_lengths_by_run(saved) == get_lengths_by_run(loaded) == {"jordan (learned γ, η)": [640]}
    losses = [report["runs"][0]["recall"]["lengths"][0]["answer_loss"]["value"] for report in (saved, loaded)]
    assert losses[0] == pytest.approx(losses[1]) and saved["recommendations"][0]["verdict"] == "single"


def test_refused_type_is_skipped_with_note(text):
    report = evaluate(tiny.checkpoint("qwen4"), text, Plan([520], windows=1), tokenizer=tiny.tokenizer())
    assert get_lengths_by_run(report) == {"yarn-1M": [520]} and "Skipped dual_chunk: " in " ".join(report["notes"])


def test_quantized_cache_uses_plugin_type_as_reference(long_model_directory, text):
    report = evaluate(long_model_directory, text, Plan(["1x"], windows=1), caches=[8])
    assert get_lengths_by_run(report) == {"yarn-1M, cache 8/8": [1024]}
    assert report["recommendations"][0]["rope_scaling"] == {"rope_type": "yarn-1M"}


def test_every_task_is_split_at_native_length(capsys, monkeypatch, long_model_directory, text):
    install_oracle(monkeypatch, {"stock": NATIVE})
    report = evaluate(long_model_directory, text, Plan(["2k"], ["perplexity", "copy", "needles"], windows=1, samples=2))
    (run,) = report["runs"]
    for ranges in run["perplexity"]["ranges"], run["copy"]["ranges"], run["needles"]["lengths"][0]["by_distance"]:
        assert [(entry["start"], entry["stop"]) for entry in ranges] == [(0, 1024), (1024, 2048)]
    assert [entry["accuracy"]["value"] for entry in run["copy"]["ranges"]] == [1, 0]
    print_tables(report)
    assert "1,024 to 2,048 back" in capsys.readouterr().out


def test_tables_combine_recall_questions_and_passkey(capsys, long_model_directory, text):
    plan = Plan(tasks=["recall", "passkey"], windows=1, depths=1, samples=1)
    print_tables(evaluate(long_model_directory, text[:1200], plan, questions=[("Who ran?", "dog")]))
    out = capsys.readouterr().out
    assert "Questions at " in out and "Passkey" in out and "Recall at 1,024 tokens" in out and "add questions" in out


@pytest.mark.parametrize("bits", [8, 4])
def test_quantized_weights_match_prequantized_checkpoint(tmp_path, model_directory, text, bits):
    pytest.importorskip("torchao" if bits == 8 else "bitsandbytes")
    plan = Plan([48], ["perplexity"], windows=1)
    Candidate(model_directory, "stock", "cpu", "auto", bits).load().save_pretrained(tmp_path)
    full, on_load, stored = (
        evaluate(source, text, plan, ropes=["yarn-1M"], weights=weights, tokenizer=tiny.tokenizer())["runs"][0][
            "perplexity"
        ]["overall"]["perplexity"]["value"]
        for source, weights in [(model_directory, 16), (model_directory, bits), (tmp_path, 16)]
    )
    assert on_load == pytest.approx(stored, rel=1e-4) != full and on_load == pytest.approx(full, rel=0.5)
    with pytest.raises(ValueError, match="already quantized"):
        evaluate(tmp_path, text, plan, weights=bits)
