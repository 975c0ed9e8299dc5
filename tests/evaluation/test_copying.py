import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from hf_rope_ext.evaluation.corpus import Corpus
from hf_rope_ext.evaluation.model_under_test import ModelUnderTest
from hf_rope_ext.evaluation.plan import Plan
from hf_rope_ext.evaluation.plots import plot_copy_curve
from hf_rope_ext.evaluation.run import evaluate
from hf_rope_ext.evaluation.windows import WindowTasks
from tests import tiny
from tests.evaluation.test_retrieval import CopyModel


@pytest.fixture(scope="module")
def corpus(text):
    return Corpus(tiny.tokenizer(), text)


@given(st.integers(1, 6), st.integers(0, 500), st.integers(0, 99))
def test_each_passage_occurs_once_in_text_and_once_at_end(corpus, passage_count, extra_length, seed):
    length = 96 * passage_count + extra_length
    windows = WindowTasks(corpus, Plan([length], ["copy"], windows=2, passages=passage_count, seed=seed))
    distances = []
    for offset, ids in zip(windows.offsets, windows.ids, strict=True):
        window, end = bytes(ids.tolist()), length - 24 * passage_count
        occurrences = sorted(
            (window.index(window[position : position + 24]), position) for position in range(end, length, 24)
        )
        passage_positions = {position + step for position, _ in occurrences for step in range(24)}
        assert [position * passage_count // end for position, _ in occurrences] == list(range(passage_count)) and len(
            passage_positions
        ) == 24 * passage_count
        text_positions = [position for position in range(end) if position not in passage_positions]
        assert (
            torch.equal(ids[text_positions], corpus.ids[offset:][text_positions]) and ids.min() > 1
        )  # no special token
        assert windows.copy_task.text_mask.nonzero().flatten().tolist() == text_positions
        distances += [repeat - position for position, repeat in occurrences]
    assert windows.copy_task.summarize(torch.ones(2, length - 1))["distances"] == distances


def test_copy_accuracy_matches_model_max_distance(corpus):
    plan = Plan([500, 1000, 2000], ["copy"], windows=1, passages=8)
    result = WindowTasks(corpus, plan).measure(ModelUnderTest(CopyModel(max_distance=1008, context=8)))["copy"]
    assert result["copied"] == [16 * (distance <= 1000) for distance in result["distances"]]
    assert [range_summary["accuracy"]["value"] for range_summary in result["ranges"]] == [1, 1, 0]
    assert sum(range_summary["passages"] for range_summary in result["curve"]) == result["overall"]["passages"] == 8

    run = {"rope": "stock", "settings": {}, "max_positions": 1000, "copy": result}
    line = plot_copy_curve({"model": "copier", "plan": vars(plan), "runs": [run]}).axes[0].lines[0]
    assert list(line.get_ydata()) == [distance < 1000 for distance in line.get_xdata()]


def test_copy_difference_is_paired_with_baseline(corpus):
    windows = WindowTasks(corpus, Plan([1000, 2000], ["copy"], windows=1, passages=8))
    baseline, comparison = (
        windows.measure(ModelUnderTest(CopyModel(max_distance, context=8)))["copy"] for max_distance in (1008, 2000)
    )
    assert "difference" not in baseline["overall"]
    near, far = (range_summary["difference"] for range_summary in comparison["ranges"])
    assert near["low"] < near["value"] == 0 < near["high"] and far["low"] < far["value"] == far["high"] == 1
    assert comparison["overall"]["difference"]["value"] == sum(item > 1000 for item in baseline["distances"]) / 8


def test_perplexity_and_copy_share_one_forward_pass(corpus, text):
    model, plan, logit_counts = tiny.load("llama"), Plan([200], ["copy", "perplexity"], windows=1, passages=2), []
    windows = WindowTasks(corpus, plan)
    losses = F.cross_entropy(tiny.logits(model, windows.ids)[0, :-1], windows.ids[0, 1:], reduction="none")
    model.lm_head.register_forward_hook(lambda _, __, logits: logit_counts.append(logits.shape[1]))
    (run,) = evaluate(model, text, plan, tokenizer=tiny.tokenizer())["runs"]
    assert sum(logit_counts) == 200 and run["copy"]["overall"]["passages"] == 2
    overall = run["perplexity"]["overall"]
    assert overall["tokens"] == 199 - 4 * 24
    assert overall["perplexity"]["value"] == pytest.approx(
        losses[windows.copy_task.text_mask[1:]].mean().exp().item(), rel=1e-5
    )
