import pytest
import torch
import torch.nn.functional as F

from hf_rope_ext.evaluation import scorer
from hf_rope_ext.evaluation.perplexity import token_losses
from hf_rope_ext.evaluation.scorer import Scorer
from tests import tiny

PER_REQUEST = {"rope_type": "yarn-1M", "factor": 4, "per_request": True}
CASES = [
    *((family, None) for family in tiny.FAMILIES),
    *((family, rope) for family in ("llama", "qwen3_5") for rope in tiny.ALL_TYPES),
]


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    monkeypatch.setattr(scorer, "_CPU_CHUNK_SIZE", 16)


def compute_reference_losses(model, ids):
    return F.cross_entropy(tiny.logits(model, ids[None])[0, :-1], ids[1:], reduction="none")


@pytest.mark.parametrize(("family", "rope"), CASES, ids=tiny.name_of)
def test_token_losses_match_model_loss(family, rope):
    model, ids = tiny.load(family, rope), tiny.tokens(1, 49)
    losses = token_losses(model, ids[0])
    with torch.no_grad():
        expected = model(input_ids=ids, labels=ids)
    assert losses.mean().item() == pytest.approx(expected.loss.item(), abs=1e-5)
    torch.testing.assert_close(losses, compute_reference_losses(model, ids[0]), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("length", "factor"), [(64, 1), (65, 2), (129, 4)])
def test_per_request_factor_depends_on_total_length(length, factor):
    ids = tiny.tokens(1, length)[0]
    expected = compute_reference_losses(tiny.load("llama", {"rope_type": "yarn-1M", "factor": factor}), ids)
    torch.testing.assert_close(token_losses(tiny.load("llama", PER_REQUEST), ids), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "rope"),
    [("llama", None), ("llama", PER_REQUEST), ("qwen3_next", None), ("qwen3_5", tiny.STABILIZED)],
    ids=tiny.name_of,
)
def test_rollback_isolates_questions(family, rope):
    model, (haystack, *questions) = tiny.load(family, rope), tiny.tokens(1, 100)[0].split([60, 20, 20])
    sequence = Scorer(model, 80)
    sequence.prefill(haystack)
    for question in questions:
        with sequence.rollback_on_exit():
            losses, predictions = sequence.score(question)
        full_ids = torch.cat([haystack, question])
        torch.testing.assert_close(losses, compute_reference_losses(model, full_ids)[60:], atol=1e-4, rtol=0)
        assert torch.equal(predictions, tiny.logits(model, full_ids[None])[0, 60:-1].argmax(-1))


def test_rollback_restores_sliding_window_cache():
    config = tiny.config("qwen2", use_sliding_window=True, sliding_window=8, max_window_layers=1)
    model, ids = tiny.auto_class("qwen2").from_config(config).eval(), tiny.tokens(1, 40)[0]
    sequence = Scorer(model, 40)
    sequence.prefill(ids[:30])
    with sequence.rollback_on_exit():
        sequence.prefill(ids[:10])
    torch.testing.assert_close(
        sequence.score(ids[30:])[0], compute_reference_losses(model, ids)[30:], atol=1e-4, rtol=0
    )


def test_logits_stay_within_memory_budget(monkeypatch):
    monkeypatch.setattr("hf_rope_ext.prefix_cache.cache._CPU_ELEMENTS", 10 * tiny.VOCAB)
    model, logit_counts = tiny.load("llama", tiny.YARN), []
    model.lm_head.register_forward_hook(lambda _, __, logits: logit_counts.append(logits.shape[1]))
    token_losses(model, tiny.tokens(1, 45)[0])
    assert logit_counts == [10, 10, 10, 10, 5]


def test_non_finite_loss_raises():
    model = tiny.load("llama")
    model.lm_head.weight.data[3] = torch.nan
    with pytest.raises(ValueError, match="not finite"):
        token_losses(model, tiny.tokens(1)[0])
