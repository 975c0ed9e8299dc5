"""`eval` with sparse prefill, and its block selection coverage."""

import math

import pytest
import torch

from hf_rope_ext import ops
from hf_rope_ext.attention.backends.block_sparse import BLOCK
from hf_rope_ext.evaluation.coverage import Coverage
from hf_rope_ext.evaluation.plan import Plan
from hf_rope_ext.evaluation.run import evaluate
from hf_rope_ext.sparse_prefill.attention import observe_selections, sparse_attention
from hf_rope_ext.sparse_prefill.plan import SparsePlan
from tests import tiny
from tests.cli.commands import run_cli
from tests.sparse_prefill.segments import create_segment_source
from tests.sparse_prefill.test_attention import create_random_qkv, patch_small_limits
from tests.sparse_prefill.test_model import CHUNKED, EVERY_BLOCK, FEW_BLOCKS


@pytest.fixture(autouse=True)
def use_small_sizes():
    with patch_small_limits():
        yield


def test_sparse_and_dense_runs_score_same_tokens(model_directory, text):
    plan = Plan([200, 1200], ["perplexity", "copy", "needles"], windows=1, depths=1, samples=2, passages=2, scored=50)
    dense, exact, approximate = evaluate(
        model_directory, text, plan, ropes=[CHUNKED], attentions=["dense", EVERY_BLOCK, FEW_BLOCKS]
    )["runs"]
    assert dense["coverage"] is None
    assert exact["coverage"]["blocks_read"] == 1
    assert exact["coverage"]["of_all_weight"] == pytest.approx({"chosen": 1, "mean keys": 1, "random": 1})
    assert approximate["coverage"]["blocks_read"] < 0.7
    assert approximate["coverage"]["too_short"] == ["perplexity and copy at 200", "needles at 200"]
    assert [range_summary["tokens"] for range_summary in exact["perplexity"]["ranges"]] == [50, 50]
    assert exact["perplexity"]["overall"]["ratio"]["value"] == pytest.approx(1, abs=2e-5)
    assert approximate["perplexity"]["overall"]["ratio"]["value"] != pytest.approx(1, abs=1e-3)
    losses = [run["needles"]["lengths"][1]["answer_loss"] for run in (dense, exact, approximate)]
    assert losses[0] == pytest.approx(losses[1], rel=2e-5) != losses[2]


def test_scored_tokens_match_model_loss(model_directory, text):
    (run,) = evaluate(model_directory, text, Plan([30, 36, 60], ["perplexity"], windows=1, scored=10))["runs"]
    (offset,) = run["perplexity"]["window_offsets"]
    ids = torch.tensor([tiny.tokenizer().encode(text[offset : offset + 60])])
    for range_summary, (start, stop) in zip(run["perplexity"]["ranges"], [(20, 30), (30, 36), (50, 60)], strict=True):
        labels = ids[:, :stop].masked_fill(torch.arange(stop) < start, -100)
        loss = tiny.load("llama")(ids[:, :stop], labels=labels).loss.item()
        assert range_summary["perplexity"]["value"] == pytest.approx(math.exp(loss), rel=1e-5)


@pytest.mark.parametrize("chunks", [None, ops.Chunks(256, 128, 192, 0.1, 0.3, 0.5, 4)], ids=["plain", "contrast"])
def test_coverage_equals_fraction_of_dense_attention_mass(chunks):
    """With values that one-hot encode the block index, the dense attention output is the mass of each block."""
    key_count, cycles_per_token = 30 * BLOCK, ops.to_turns(torch.rand(4, generator=torch.Generator().manual_seed(0)))
    q, k, _ = create_random_qkv(64, key_count, heads=2, kv_heads=1, dim=32, dtype=torch.float32)
    v = torch.eye(32)[torch.arange(key_count) // BLOCK][None, None]
    if chunks:
        weights = ops.dual_chunk_attention(q, k, v, ops.ChunkPlan.of(chunks, cycles_per_token, 64, key_count), 0.6)[0]
    else:
        weights = ops.lag_attention(q, k, v, scale=0.6)[0]
    coverage, selections = Coverage(seed=0), []
    with observe_selections(lambda observed: (coverage(observed), selections.extend(observed))):
        sparse_attention(
            q,
            k,
            v,
            SparsePlan(64, key_count, q.device, create_segment_source(chunks, cycles_per_token)),
            0.7,
            scale=0.6,
        )
    # Scored blocks start at a range's second block. Under contrast the last range is the far one.
    far = selections[-1].blocks
    scored, selected = (1 + far.ranking[0, 0, :count] for count in (None, far.counts[0, 0]))
    assert len(selected) < len(scored) / 2
    if chunks:  # the chunk before the query's has two scored blocks, and both are read
        assert int(selections[0].blocks.counts.sum()) == selections[0].blocks.ranking.numel() == 2
        scored, selected = (torch.cat([item, torch.tensor([26, 27])]) for item in (scored, selected))
    summary = coverage.summarize()
    scored_mass, selected_mass = (float(weights[..., item].sum(2).mean()) for item in (scored, selected))
    assert summary["scored_weight"] == pytest.approx(scored_mass, rel=1e-4)
    assert summary["of_scored_weight"]["chosen"] == pytest.approx(selected_mass / scored_mass, rel=1e-4)
    assert summary["of_all_weight"]["chosen"] == pytest.approx(1 - scored_mass + selected_mass, rel=1e-4)


def test_baselines_miss_outlier_key_masked_by_block_mean():
    q, k, v = create_random_qkv(64, 100 * BLOCK, heads=1, kv_heads=1, dim=16, dtype=torch.float32)
    q[..., 0], k[..., 0] = 4, 0
    k[0, 0, 20 * BLOCK : 21 * BLOCK, 0], k[0, 0, 20 * BLOCK, 0] = -1, 16
    with observe_selections(coverage := Coverage(seed=0)):
        sparse_attention(q, k, v, SparsePlan(64, 100 * BLOCK, q.device), 0.01, rank=16)
    fractions = coverage.summarize()["of_scored_weight"]
    assert fractions["chosen"] > 0.99
    assert max(fractions["mean keys"], fractions["random"]) < 0.01


def test_command_prints_coverage_table(model_directory):
    arguments = ["eval", model_directory, "--rope", CHUNKED, "--tasks", "passkey", "--depths", "1", "--samples", "1"]
    for length, expected in ("1k", "mean keys"), ("200", "No text was long enough"):
        output = run_cli(*arguments, "--lengths", length, "--attention", "dense", "--attention", FEW_BLOCKS)
        assert expected in " ".join(output.split())


def test_loaded_model_attention_is_restored(text):
    model, plan = (
        tiny.load("llama", CHUNKED, attn_implementation=FEW_BLOCKS),
        Plan([900], ["passkey"], depths=1, samples=1),
    )
    (sparse,) = evaluate(model, text, plan, tokenizer=tiny.tokenizer())["runs"]
    (dense,) = evaluate(model, text, plan, tokenizer=tiny.tokenizer(), attentions=["dense"])["runs"]
    assert sparse["coverage"]
    assert not dense["coverage"]
    assert model.config._attn_implementation == FEW_BLOCKS


@pytest.mark.parametrize(
    ("rope", "attention", "message"),
    [
        ("stock", "sparse_prefill", "requires rope type self_extend"),
        ("jordan", "sparse_prefill", "damping and shear"),
        ("dual_chunk", "sparse", "dense or sparse_prefill"),
        ("dual_chunk", "sparse_prefill:rank=0", "at least 1"),
    ],
)
def test_unsupported_attention_is_rejected_before_loading(model_directory, text, rope, attention, message, monkeypatch):
    monkeypatch.setattr("hf_rope_ext.evaluation.models.load_model", None)
    with pytest.raises(ValueError, match=message):
        evaluate(model_directory, text, Plan([64]), ropes=[rope], attentions=[attention])
