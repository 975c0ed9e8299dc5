"""`inspect --memory`."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

import hf_rope_ext
from hf_rope_ext.inspection.activations import get_activation_bytes
from tests import tiny
from tests.cli.commands import QWEN_27B, create_lora_model, run_cli, run_cli_error, run_cli_json, save_model

GIB = 1 << 30


def test_max_length_matches_manual_calculation():
    actual = run_cli_json("inspect", QWEN_27B, "--memory", "80GiB")
    # 16 layers × 4 heads × (a key + a value): 256 dims, and 4 bytes for each group of 64.
    per_token = {"16/16": 512 + 512, "8/8": 272 + 272, "8/4": 272 + 144}
    assert {choice["cache"] for choice in actual["choices"]} == set(per_token)  # its key norms rule out 4-bit keys
    for choice in actual["choices"]:
        working_bytes = (
            72 * GIB - choice["weight_bytes"] - choice["longest"] * 33 / 32 * 64 * per_token[choice["cache"]]
        )
        working_bytes -= 17408 * 5120 * 2 * (choice["weights"] != "as saved")  # one dequantized MLP matrix
        assert 3 * GIB < working_bytes < 3.6 * GIB
    weights = {choice["weights"]: choice["weight_bytes"] for choice in actual["choices"]}
    # The embeddings, the head and DeltaNet's gates stay in 16 bits.
    dense_bytes = 2 * (248_320 + 48 * 48) * 5120 * 2
    assert weights["8 bits"] - dense_bytes == pytest.approx((weights["as saved"] - dense_bytes) / 2, rel=2e-3)
    assert weights["4 bits"] - dense_bytes == pytest.approx((weights["as saved"] - dense_bytes) * 4.127 / 16, rel=2e-3)


@pytest.mark.parametrize(
    ("options", "weights", "cache", "rope"),
    [
        (["80G", "--length", "512k"], "as saved", "8/8", "self_extend"),
        (["2 x 48g", "--rope", '{"rope_type": "yarn-1M", "factor": 4}'], "as saved", "8/4", "yarn-1M"),
        (["24G"], "4 bits", "8/4", "self_extend"),
    ],
)
def test_best_option_is_most_precise_that_fits(options, weights, cache, rope):
    actual = run_cli_json("inspect", QWEN_27B, "--memory", *options)
    best = actual["best"]
    assert (best["weights"], best["cache"]) == (weights, cache) and f'"rope_type": "{rope}"' in best["code"]
    assert sum(best["need"].values()) <= actual["usable_bytes"]
    assert (best["tokens"] < actual["wanted"]) == (options == ["24G"])


def test_quantized_checkpoint_has_one_weight_option_and_no_code_if_too_large(tmp_path):
    config = AutoConfig.from_pretrained(QWEN_27B)
    config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config.save_pretrained(tmp_path)
    for capability, gib in ("8.9", 28), ("8.6", 51):
        actual = run_cli_json("inspect", tmp_path, "--memory", "80G", "--compute-capability", capability)
        sizes = {(entry["weights"], round(entry["weight_bytes"] / GIB)) for entry in actual["choices"]}
        assert sizes == {("as saved", gib)} and "quantization_config" not in actual["best"]["code"]
        assert ("counted dequantized" in actual["notes"][0]) == (gib == 51)
    assert run_cli("inspect", tmp_path, "--memory", "24G", "--compute-capability", "9.0").endswith(
        "Use more memory, or a smaller model.\n"
    )


def test_reader_accepts_prompt_that_crosses_native_length():
    best = run_cli_json("inspect", tiny.checkpoint("llama"), "--memory", "1G", "--cpu", "--length", 40)["best"]
    exec(best["code"], namespace := {})
    assert torch.allclose(tiny.logits(namespace["model"]), tiny.logits(tiny.load("llama")), atol=1e-4)
    reader = namespace["reader"].read(tiny.tokens(1, 40))
    assert reader.generate([1] * tiny.NATIVE, max_new_tokens=2).shape == (1, tiny.NATIVE + 2)


@pytest.mark.parametrize("length", [None, 40, 200])
def test_checkpoint_with_dual_chunk_attention_config_keeps_dual_chunk(length, tmp_path):
    chunk_config = {"chunk_size": 64, "local_size": 16, "original_max_position_embeddings": 64}
    tiny.config("qwen2", dual_chunk_attention_config=chunk_config).save_pretrained(tmp_path)
    output = run_cli("inspect", tmp_path, "--memory", "80G", *(["--length", length] if length else []))
    assert '"rope_type": "dual_chunk"' in output and "self_extend" not in output


@pytest.mark.parametrize(
    "family", ["qwen3_5", "qwen2_5_vl", "gemma3", "mistral3", "olmo3", "granitemoehybrid", "tuned"]
)
def test_generated_code_runs_and_matches_memory_estimate(family, tmp_path):
    directory = (
        save_model(tiny.tune(tiny.load("llama", tiny.JORDAN)), tmp_path)
        if family == "tuned"
        else tiny.checkpoint(family)
    )
    best, namespace = run_cli_json("inspect", directory, "--memory", "1G", "--cpu", "--length", 200)["best"], {}
    exec(best["code"], namespace)
    reader = namespace["reader"].read(tiny.tokens(1, 200))
    assert reader.generate([1], max_new_tokens=2).shape == (1, 3)
    assert sum(entry.nbytes for entry in reader.model.parameters()) == pytest.approx(best["need"]["weights"], rel=0.01)
    full_attention_layers = [layer for layer in reader.cache.layers if hasattr(layer, "keys") and not layer.is_sliding]
    allocated_bytes = sum(
        entry.untyped_storage().nbytes() for layer in full_attention_layers for entry in (layer.keys, layer.values)
    )
    assert allocated_bytes == pytest.approx(best["need"]["kv_cache"], rel=0.01)


def test_description_counts_keys_that_may_have_outliers_as_8_bits():
    description = hf_rope_ext.describe(tiny.config(tiny.HYBRID))
    assert description.memory(40, (4, 4)) == description.memory(40, (8, 4))


@pytest.mark.parametrize(("family", "bits"), [(tiny.HYBRID, (8, 8)), (tiny.HYBRID, (8, 4)), ("llama", (4, 4))])
def test_description_memory_matches_compact_cache(family, bits):
    model = tiny.load(family, tiny.YARN)
    cache = hf_rope_ext.Reader(model, hf_rope_ext.CompactCache(model.config, *bits)).read(tiny.tokens(1, 40)).cache
    allocated_bytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers[-2:])
    assert hf_rope_ext.describe(model).memory(40, bits).kv_cache == allocated_bytes


class PeakMemoryTracker(TorchDispatchMode):
    """Tracks the peak total size of newly allocated tensors."""

    def __init__(self, existing_tensors):
        super().__init__()
        self.sizes, self.peak_bytes = {entry.untyped_storage()._cdata: 0 for entry in existing_tensors}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for storage in (entry.untyped_storage() for entry in tree_leaves(result) if torch.is_tensor(entry)):
            if storage._cdata not in self.sizes:
                self.sizes[storage._cdata] = storage.nbytes()
                weakref.finalize(storage, self.sizes.pop, storage._cdata)
        self.peak_bytes = max(self.peak_bytes, sum(self.sizes.values()))
        return result


def test_activation_estimate_bounds_27b_layer_peak():
    config = AutoConfig.from_pretrained(QWEN_27B).text_config
    with torch.device("meta"):
        layer = AutoModelForCausalLM.from_config(config).model.layers[0]
        states = torch.empty(1, 1024, config.hidden_size, dtype=torch.bfloat16)
    with torch.no_grad(), PeakMemoryTracker(layer.parameters()) as peak:
        layer(states, position_embeddings=None)
    assert 0.8 < peak.peak_bytes / get_activation_bytes(config, torch.bfloat16, 1024) <= 1


def test_explicit_dual_chunk_is_kept():
    best = run_cli_json("inspect", tiny.checkpoint("llama"), "--memory", "1G", "--rope", "dual_chunk")["best"]
    assert '"rope_type": "dual_chunk"' in best["code"]


def test_invalid_memory_requests_are_rejected(tmp_path):
    assert "such as 80G" in run_cli_error("inspect", QWEN_27B, "--memory", "80")
    assert "--cpu requires --memory" in run_cli_error("inspect", QWEN_27B, "--cpu")
    assert "one device" in run_cli_error("inspect", QWEN_27B, "--cpu", "--memory", "2x80G")
    assert "requires --memory" in run_cli_error("inspect", QWEN_27B, "--compute-capability", "9.0")
    assert "MAJOR.MINOR" in run_cli_error("inspect", QWEN_27B, "--memory", "80G", "--compute-capability", "H100")
    too_short = {"rope_type": "yarn-1M", "factor": 2}
    assert "reaches 1,048,576" in run_cli_error(
        "inspect", QWEN_27B, "--memory", "80G", "--rope", too_short, "--length", "1M"
    )
    assert "indexer" in run_cli_error("inspect", tiny.checkpoint("qwen4_exp"), "--memory", "80G")
    assert "is an adapter" in run_cli_error("inspect", save_model(create_lora_model(None), tmp_path), "--memory", "80G")
