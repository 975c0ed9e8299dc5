"""The device map that `inspect --memory` prints, on the meta device."""

import itertools
import random

import pytest
import torch
from accelerate.utils import check_device_map
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.accelerate import expand_device_map

import hf_rope_ext
from hf_rope_ext.inspection.activations import get_activation_bytes
from hf_rope_ext.inspection.device_map import can_partition, partition_layers
from hf_rope_ext.inspection.loading_code import generate_loading_code
from hf_rope_ext.inspection.memory_budget import MemoryBudget
from hf_rope_ext.inspection.sources import get_config
from tests import tiny
from tests.cli.commands import QWEN_27B, run_cli_json

ROPE = {"rope_type": "self_extend"}


def evaluate_device_map(code):
    namespace = {}
    exec(code.partition("\nmodel = ")[0], namespace)
    return namespace["device_map"]


@pytest.mark.filterwarnings("error:The following device_map keys")
@pytest.mark.parametrize(("device_count", "gib"), [(4, 16), (3, 24)])
def test_27b_fits_each_device_at_the_maximum_length(device_count, gib):
    best = run_cli_json("inspect", QWEN_27B, "--memory", f"{device_count}x{gib}G", "--length", "16M")["best"]
    config = AutoConfig.from_pretrained(QWEN_27B, rope_scaling=ROPE)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    device_map = evaluate_device_map(best["code"])
    check_device_map(model, device_map)
    devices = expand_device_map(device_map, list(model.state_dict()))
    used_bytes = [get_activation_bytes(config, torch.bfloat16, 4096)] * device_count
    assert (best["weights"], best["cache"]) == ("4 bits", "8/4")
    for name, weight in model.named_parameters():
        is_quantized = "proj" in name and len(weight) > 48
        used_bytes[devices[name]] += weight.numel() * (4.127 / 8 if is_quantized else 2)
    layer_kv_bytes = hf_rope_ext.describe(config).memory(best["tokens"], (8, 4)).kv_cache / 16
    for index in range(3, 64, 4):
        used_bytes[device_map[f"model.layers.{index}"]] += layer_kv_bytes
    estimates = [device["bytes"] for device in best["devices"]]
    assert all(used <= estimate for used, estimate in zip(used_bytes, estimates, strict=True))
    assert max(estimates) == pytest.approx(0.9 * gib * 2**30, rel=0.005) and max(estimates) <= 0.9 * gib * 2**30


@pytest.mark.filterwarnings("error:The following device_map keys")
@pytest.mark.parametrize("family", ["gemma3", "qwen2_5_vl", "lfm2", "mistral3"])
def test_device_map_covers_model_and_keeps_tied_weights_together(family):
    budget = MemoryBudget(tiny.config(family), 1 << 30, device_count=8)
    option = budget.select_option(100)
    layer_ranges = [indices for indices, _ in budget.plan_devices(option.weights, option.cache, 100)]
    device_map = evaluate_device_map(generate_loading_code("model", budget, option, ROPE, layer_ranges, []))
    with torch.device("meta"):
        model = tiny.auto_class(family).from_config(get_config(budget.config, ROPE))
    check_device_map(model, device_map)
    last_device = model.config.get_text_config().num_hidden_layers - 1
    assert set(device_map.values()) == set(range(last_device + 1))
    is_tied = model.lm_head.weight is model.get_input_embeddings().weight
    assert device_map["lm_head"] == (0 if is_tied else last_device)


@pytest.mark.parametrize("device_count", [1, 2, 3, 5])
def test_partition_matches_exhaustive_search(device_count):
    sizes = random.Random(device_count).choices(range(1, 50), k=10)
    expected = min(
        max(sum(sizes[start:stop]) for start, stop in itertools.pairwise([0, *cuts, 10]))
        for cuts in itertools.combinations(range(1, 10), device_count - 1)
    )
    ranges = partition_layers(sizes, device_count)
    assert len(ranges) == device_count and list(itertools.chain(*ranges)) == list(range(10))
    assert max(sum(sizes[index] for index in indices) for indices in ranges) == expected
    assert can_partition(sizes, device_count, expected) and not can_partition(sizes, device_count, expected - 1)
