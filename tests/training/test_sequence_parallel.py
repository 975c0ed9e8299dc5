"""Compares sequence parallelism on gloo ranks over loopback with one process."""

import shutil
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

import hf_rope_ext
from hf_rope_ext.modeling.sequence_shard import SequenceShard
from hf_rope_ext.training.sharded_layers import enable_sequence_sharding
from tests import tiny
from tests.measures import error
from tests.training import split_runs
from tests.training.ranks import launch

TIMING_SUFFIXES = ("runtime", "per_second", "preparation_time")


def launch_workers(rank_count, directory):
    options = ["--config_file", "examples/sequence_parallel.yaml", "--mixed_precision", "no"]
    options += ["--parallelism_config_cp_size", str(rank_count)]
    launch(options, directory, rank_count=rank_count, module="tests.training.split_runs")
    results = [torch.load(directory / f"rank{rank}.pt") for rank in range(rank_count)]
    return results[0] | {"directory": directory, "peak": max(result["peak"] for result in results)}


@pytest.fixture(scope="module")
def two_rank_results(tmp_path_factory):
    return launch_workers(2, tmp_path_factory.mktemp("two"))


@pytest.fixture(scope="module")
def four_rank_results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("four")
    tiny.tokenizer().save_pretrained(shutil.copytree(tiny.checkpoint("qwen3_5"), directory / "base"))
    (directory / "text.txt").write_text("A row too long for one card is cut into runs of tokens. " * 4)
    return launch_workers(4, directory)


def assert_runs_match(actual, expected, ignored=()):
    """Compare logs, and gradients at the first step, the only one with identical weights."""
    gradients, expected_gradients = actual["gradients"][0], expected["gradients"][0]
    assert gradients.keys() == expected_gradients.keys()
    errors = {name: error(gradients[name], value) for name, value in expected_gradients.items()}
    print(f"Largest gradient error: {max(errors.values()):.1e}")
    assert {name: value for name, value in errors.items() if not value < 1e-5} == {}
    for log, expected_log in zip(actual["logs"], expected["logs"], strict=True):
        expected_log = {
            key: value for key, value in expected_log.items() if not key.endswith((*TIMING_SUFFIXES, *ignored))
        }
        assert {key: log[key] for key in expected_log} == pytest.approx(expected_log, rel=1e-5)


def assert_checkpoints_match(directory, expected, options):
    untrained = split_runs.build_trainer(expected, **options).model
    if options.get("lora"):
        results = []
        for name, source in ("split", directory), ("one", expected):
            untrained.load_adapter(source, name)
            untrained.set_adapter(name)
            results.append(tiny.logits(untrained))
        untrained.set_adapter("default")
    else:
        results = [tiny.logits(AutoModelForCausalLM.from_pretrained(source)) for source in (directory, expected)]
    assert error(tiny.logits(untrained), results[1]) > 1e-3
    assert error(*results) < 1e-5


@pytest.mark.parametrize("name", split_runs.TWO_RANK_CASES)
def test_two_ranks_match_one_process(name, two_rank_results, tmp_path):
    options = split_runs.TWO_RANK_CASES[name]
    expected = split_runs.train(tmp_path, **options)
    assert_runs_match(two_rank_results[name], expected)
    if "save_strategy" in options:
        assert sum("jordan" in key for key in expected["gradients"][0]) == 4
        assert_checkpoints_match(two_rank_results["directory"] / name, tmp_path, options)
        assert_checkpoints_match(two_rank_results["directory"] / f"{name}_resumed", tmp_path, options)


@pytest.mark.parametrize("name", split_runs.FOUR_RANK_CASES)
def test_four_ranks_match_one_process(name, four_rank_results, tmp_path):
    assert_runs_match(four_rank_results[name], split_runs.train(tmp_path, **split_runs.FOUR_RANK_CASES[name]))


@pytest.mark.parametrize("name", split_runs.TWO_BY_TWO_CASES)
def test_two_by_two_fsdp2_matches_one_process(name, four_rank_results, tmp_path):
    options = split_runs.TWO_BY_TWO_CASES[name]
    if options.get("sft"):  # its metrics are batch means, so one process uses both groups' samples in one batch
        assert_runs_match(
            four_rank_results[name], split_runs.train(tmp_path, **options), ignored=["total_flos"]
        )  # includes padding
    else:
        steps = 2 * options.get("gradient_accumulation_steps", 1)
        accumulation = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": steps}
        assert_runs_match(four_rank_results[name], split_runs.train(tmp_path, **options | accumulation))
    if "save_strategy" in options:
        assert_checkpoints_match(four_rank_results["directory"] / name, tmp_path, options)


def test_predict_returns_each_sequence_once(four_rank_results, tmp_path):
    assert error(four_rank_results["predictions"], split_runs.predict_logits(tmp_path)) < 1e-5


def test_recurrent_delta_rule_matches_one_process(two_rank_results, tmp_path):
    result, shapes = two_rank_results["other_rule"]
    assert shapes == [(2, 75, 1, 8)]  # every token, and one of the two heads
    assert_runs_match(result, split_runs.train(tmp_path, data=split_runs.LONG))


def test_peak_memory_scales_inversely_with_rank_count(two_rank_results, four_rank_results, tmp_path):
    single_process_peak = split_runs.measure_peak_bytes(tmp_path)
    print(
        f"Peak bytes on 1, 2 and 4 ranks: {single_process_peak:,}, {two_rank_results['peak']:,}, "
        f"{four_rank_results['peak']:,}"
    )
    assert two_rank_results["peak"] < 1.15 * single_process_peak / 2
    assert four_rank_results["peak"] < 1.15 * single_process_peak / 4


def test_sequence_parallel_example_trains_tiny_model(four_rank_results):
    model = AutoModelForCausalLM.from_pretrained(four_rank_results["directory"] / "example")
    assert all(eta.any() for _, eta in hf_rope_ext.jordan_values(model).values())
    assert all(p.any() and p.isfinite().all() for name, p in model.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("smoothing", "with label_smoothing_factor"),
        ("neftune", "with neftune_noise_alpha"),
        ("dropout", "external attention backend"),
        ("packed_hybrid", "one document's state into the next"),
        ("replace_layer", "only 2 of its 3 layers"),
        ("use_different_batches", "different batches"),
        ("change_loss_scaling", "cannot run its rope types on these libraries"),
        ("stock", "does not support context parallelism"),  # accelerate's message
    ],
)
def test_unsupported_configuration_raises(name, message, two_rank_results):
    assert message in two_rank_results["errors"][name]


@pytest.mark.parametrize("owner", ["model", "model.layers.1", "model.layers.1.self_attn", "model.layers.0.linear_attn"])
def test_unknown_submodule_raises(owner):
    model = tiny.load(rope=tiny.YARN)
    model.get_submodule(owner).short_conv = torch.nn.Conv1d(1, 1, 3)
    with pytest.raises((ValueError, RuntimeError), match="short_conv"):
        enable_sequence_sharding(model.model)


def test_unsupported_deltanet_backward_kernel_raises_early(monkeypatch):
    flags = SimpleNamespace(IS_NVIDIA_HOPPER=True, TRITON_ABOVE_3_4_0=True, TRITON_ABOVE_3_7_1=False)
    model = tiny.load(rope=tiny.YARN)
    monkeypatch.setitem(sys.modules, "fla.utils", flags)
    with pytest.raises(ValueError, match="pip install tilelang"):
        enable_sequence_sharding(model.model)
    flags.TRITON_ABOVE_3_7_1 = True
    enable_sequence_sharding(model.model)


def test_upstream_attention_layer_raises():
    model = tiny.load("llama", tiny.YARN)
    model.model.layers[1] = tiny.load("llama").model.layers[1]
    with pytest.raises(ValueError, match=r"self_attn \(LlamaAttention\) in layer 1"):
        enable_sequence_sharding(model.model)


@given(st.integers(1, 8), st.integers(1, 8), st.integers(2, 64))
def test_heads_are_assigned_in_order_with_their_kv_heads(kv_heads, group, rank_count):
    shard = SequenceShard(SimpleNamespace(rank=lambda: 0, size=lambda: rank_count), 1, torch.device("cpu"))
    query_heads, assigned_kv_heads = shard.assign_heads(kv_heads * group, kv_heads)
    assert query_heads.flatten()[: kv_heads * group].tolist() == list(range(kv_heads * group))
    assert torch.equal(
        assigned_kv_heads.repeat_interleave(query_heads.shape[1] // assigned_kv_heads.shape[1], 1), query_heads // group
    )
