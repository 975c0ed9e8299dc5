"""`Reader` on one CPU thread: `python -m benchmarks.reader question` and `python -m benchmarks.reader memory`."""

import copy
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import typer
from transformers import AutoConfig, AutoModelForCausalLM

import hf_rope_ext
from benchmarks.measure import get_machine_info, track_peak_memory
from hf_rope_ext.cache.access import CACHE_KEYWORD
from hf_rope_ext.inspection.memory_budget import AS_SAVED, MemoryBudget
from hf_rope_ext.precision import CacheBits

app = typer.Typer(add_completion=False)

# Qwen3.8-27B's class, so small that the cache dominates memory. Time grows with layers × head_dim × tokens².
TINY_CONFIG = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 32, "dtype": "bfloat16"}
TINY_CONFIG |= {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "full_attention"]}
TINY_CONFIG |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64, "max_position_embeddings": 65_536}
TINY_CONFIG |= {f"linear_num_{kind}_heads": 1 for kind in ("key", "value")}
TINY_CONFIG |= {f"linear_{kind}_head_dim": 16 for kind in ("key", "value")}
TINY_CONFIG |= {
    "rope_parameters": {"rope_type": "dual_chunk", "mrope_section": [3, 3, 2], "partial_rotary_factor": 0.25}
}


def measure_cpu_seconds(call: Callable[[], Any]) -> float:
    started = time.process_time()
    call()
    return time.process_time() - started


@app.command("question")
def measure_question(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct", length: int = 12_288, asked: int = 16) -> None:
    """CPU seconds to the first token of a follow-up prompt: with a Reader, with a copied cache, and with no cache."""
    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained(name, rope_scaling={"rope_type": "dual_chunk"})
    ids = torch.randint(model.config.vocab_size, (1, length + asked), generator=torch.Generator().manual_seed(0))
    options: dict[str, Any] = {"max_new_tokens": 1, "do_sample": False}
    full_inputs = options | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    reader, outputs = hf_rope_ext.Reader(model), []
    result = {"read": measure_cpu_seconds(lambda: reader.read(ids[:, :length]))}
    result["new prefill"] = measure_cpu_seconds(
        lambda: outputs.append(model.generate(**full_inputs, return_dict_in_generate=True))
    )
    cache = outputs[0][CACHE_KEYWORD]
    cache.crop(-asked)
    variants = {
        "reader": lambda: reader.generate(ids[:, length:], **options),
        "copied cache": lambda: model.generate(**full_inputs, **{CACHE_KEYWORD: copy.deepcopy(cache)}),
    }
    rounds = [{variant: measure_cpu_seconds(call) for variant, call in variants.items()} for _ in range(7)]
    result |= {variant: statistics.median(timings[variant] for timings in rounds) for variant in variants}
    for variant, call in variants.items():
        with track_peak_memory() as peak:
            call()
        result[f"{variant}, extra MiB"] = peak["bytes"] / 2**20
    print(json.dumps({"tokens": length} | {key: round(value, 3) for key, value in result.items()} | get_machine_info()))


@app.command("memory")
def measure_memory(length: int = 262_144, cache: str = "8") -> None:
    """Peak memory of prefill, generation and saving, against the estimate of `inspect --memory --cpu`."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    bits, ids = CacheBits.parse(cache), torch.randint(TINY_CONFIG["vocab_size"], (1, length))
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_5_text", **TINY_CONFIG)).eval()

    def prefill_and_generate(token_count: int) -> hf_rope_ext.Reader:
        reader = hf_rope_ext.Reader(model, hf_rope_ext.CompactCache(model.config, *bits) if bits.is_compact else None)
        reader.read(ids[:, :token_count]).generate(ids[:, :16], max_new_tokens=8)
        return reader

    prefill_and_generate(5000)  # warm-up, so that baseline memory includes libraries
    with track_peak_memory() as peak:
        reader = prefill_and_generate(length)
    with tempfile.TemporaryDirectory() as output_directory, track_peak_memory() as save_peak:
        reader.save(output_directory)
    kv_tensors = (tensor for layer in reader.cache.layers[1:] for tensor in (layer.keys, layer.values))
    estimate = MemoryBudget(model.config, 1 << 30, cpu=True).estimate_memory(AS_SAVED, bits, length)
    sizes = {"inspect, KV cache": estimate.kv_cache, "inspect, working memory": estimate.working}
    sizes |= {"measured, KV cache": sum(tensor.untyped_storage().nbytes() for tensor in kv_tensors)}
    sizes |= {"measured, peak above idle": peak["bytes"], "measured, saving on top": save_peak["bytes"]}
    mebibytes = {f"{key}, MiB": round(size / 2**20, 1) for key, size in sizes.items()}
    print(json.dumps({"tokens": length, "cache": str(bits)} | mebibytes | get_machine_info()))


if __name__ == "__main__":
    app()
