import numpy as np
import pytest

from hf_rope_ext.evaluation.plan import split_at_native_length
from hf_rope_ext.evaluation.recall import summarize_outcomes
from hf_rope_ext.evaluation.recall_windows import ITEM_KINDS
from hf_rope_ext.evaluation.recommendation import create_recommendations, format_recommendation

NATIVE, ITEM_COUNT = 1000, 60
NOISE = np.resize([0.5, -0.5], ITEM_COUNT) - 0.01


def create_run(rope, correct_counts, length=2 * NATIVE, answer_loss=0.0, text_loss=0.0, **fields):
    """Return a run that recalls the `correct_counts[i]` nearest items of window i."""
    items = [
        {"window": window, "kind": ITEM_KINDS[index % 3], "depth": 0.5, "distance": index * length // ITEM_COUNT}
        | {"score": float(index < correct_count), "loss": 2 + np.resize(answer_loss, ITEM_COUNT)[index]}
        for window, correct_count in enumerate(correct_counts)
        for index in range(ITEM_COUNT)
    ]
    ranges, losses = split_at_native_length(length, NATIVE), 2 + np.resize(text_loss, 8)
    perplexity = {"start": ranges[-1][0], "perplexity": {"value": np.exp(losses.mean())}, "block_losses": losses}
    row = {
        "length": length,
        "windows": len(correct_counts),
        "reused": False,
        "items": items,
        "perplexity": [perplexity],
    }
    return {
        "model": "model",
        "rope": rope,
        "rope_scaling": {"rope_type": rope},
        "settings": {"rope_type": rope},
        "stock_length": NATIVE,
        "cache": "16/16",
        "attention": "dense",
        "recall": {"lengths": [row | summarize_outcomes(items, None, ranges)]},
    } | fields


def get_last_recommendation(*runs, text_token_count=10**6):
    return create_recommendations(runs, NATIVE, text_token_count)[-1]


def test_zero_recall_beyond_native_length_warns():
    runs = create_run("yarn-1M", [30]), create_run("dual_chunk", [5])
    recommendation = get_last_recommendation(create_run("stock", [33], NATIVE), *runs)
    assert "At 1,000 or more tokens back, yarn-1M recalls 0% (n = 30)" in recommendation["summary"]
    assert "Its 0% at 1,000 or more tokens back is far below the model's 55%" in recommendation["warnings"][0]
    assert "under 10% at 1,000 or more tokens back" in get_last_recommendation(*runs)["warnings"][0]


@pytest.mark.parametrize("length", [NATIVE, 2 * NATIVE])
def test_low_recall_of_every_setting_warns(length):
    recommendation = get_last_recommendation(create_run("yarn-1M", [2], length), create_run("dual_chunk", [0], length))
    assert "Every setting's recall is under 10%" in recommendation["warnings"][0]


@pytest.mark.parametrize(
    ("correct_count", "options", "expected_rope", "expected_reason"),
    [
        (39, {"answer_loss": -1, "text_loss": 0.1}, "yarn-1M", "significantly lower answer loss"),
        (39, {"answer_loss": NOISE, "text_loss": -0.1}, "yarn-1M", "significantly lower perplexity beyond 1,000"),
        (39, {"answer_loss": NOISE, "text_loss": NOISE}, "self_extend", "has the highest recall"),
        (41, {}, "yarn-1M", "has the highest recall"),
        (40, {}, "self_extend", "is the default at equal recall"),
    ],
)
def test_tie_break_uses_only_significant_differences(correct_count, options, expected_rope, expected_reason):
    runs = create_run("yarn-1M", [correct_count], **options), create_run("self_extend", [40])
    recommendation = get_last_recommendation(*runs)
    assert (recommendation["verdict"], recommendation["rope"]) == ("tie", expected_rope)
    assert expected_reason in recommendation["summary"]


def test_tie_break_ignores_perplexity_within_native_length():
    runs = create_run("yarn-1M", [39], NATIVE, text_loss=-0.1), create_run("dual_chunk", [40], NATIVE)
    assert get_last_recommendation(*runs)["rope"] == "dual_chunk"


@pytest.mark.parametrize(
    ("text_token_count", "expected_advice"),
    [(10**6, "--windows 8."), (7000, "--windows 3."), (5000, "--windows 8 with a text of at least 16,000 tokens.")],
)
def test_window_advice_fits_text(text_token_count, expected_advice):
    runs = create_run("yarn-1M", [40, 40]), create_run("dual_chunk", [40, 40])
    assert get_last_recommendation(*runs, text_token_count=text_token_count)["summary"].endswith(expected_advice)


@pytest.mark.parametrize(("counts", "expected_verdict"), [([60], "clear"), ([60, 21], "clear"), ([60, 19], "tie")])
def test_clear_verdict_requires_higher_recall_in_every_window(counts, expected_verdict):
    recommendation = get_last_recommendation(
        create_run("yarn-1M", counts), create_run("dual_chunk", [20] * len(counts))
    )
    assert recommendation["verdict"] == expected_verdict
    assert ("in this one window" in recommendation["summary"]) == (len(counts) == 1)


def test_output_includes_non_default_cache_and_attention():
    default, custom = (
        format_recommendation(get_last_recommendation(create_run("yarn-1M", [60], **fields)))
        for fields in ({}, {"cache": "8/4", "attention": "sparse_prefill"})
    )
    assert custom.removeprefix(default).splitlines()[1:] == [
        '  attn_implementation="sparse_prefill"',
        "  cache = hf_rope_ext.CompactCache(model.config, key_bits=8, value_bits=4)",
    ]
