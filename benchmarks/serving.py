"""vLLM's CPU time with and without the plugin's types. docs/results/serving.md has the command and the method."""

import json
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from typing import Any

import torch
import typer
from transformers import AutoConfig

from benchmarks.measure import get_machine_info
from hf_rope_ext.attention.backends.paged import Workspace
from hf_rope_ext.config.fields import resolve_config
from hf_rope_ext.integrations.vllm.paged import Batch, PagedAttention
from hf_rope_ext.modeling.encoding import create_encoding
from hf_rope_ext.modeling.frequencies import compute_frequencies

# Run the engine in the timed process, on the loopback interface only, with usage reporting disabled.
os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
os.environ |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_LOGGING_LEVEL": "ERROR"}
os.environ |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}

MODEL, STEPS, REQUESTS = "HuggingFaceTB/SmolLM2-135M-Instruct", 8, 8
JORDAN = {"rope_type": "jordan_stabilized", "gamma": 1e-4, "eta": 1e-3}
VARIANTS = {
    "stock": None,
    "yarn-1M": {"rope_type": "yarn-1M", "factor": 4},
    "jordan_stabilized": JORDAN,
    "dual_chunk": {"rope_type": "dual_chunk", "original_max_position_embeddings": 512},
}


def measure_milliseconds(call: Callable[[], Any], repeat_count: int = 1) -> float:
    start = time.process_time()
    for _ in range(repeat_count):
        call()
    return (time.process_time() - start) * 1000 / repeat_count


@cache
def get_engine(variant: str, length: int) -> Any:
    from vllm import LLM

    overrides = {"rope_scaling": VARIANTS[variant]} if VARIANTS[variant] else {}
    sizes = {"max_model_len": length + 128, "max_num_batched_tokens": length + 128, "max_num_seqs": REQUESTS}
    return LLM(MODEL, dtype="bfloat16", enforce_eager=True, hf_overrides=overrides, **sizes).llm_engine


def measure_engine_round(variant: str, length: int, seed: int) -> dict[str, float]:
    """Times a new prompt's prefill and decode steps, then batched decoding with a shared prompt and separate ones."""
    from vllm import SamplingParams

    engine, times = get_engine(variant, length), {}
    sampling = SamplingParams(max_tokens=STEPS + 1, temperature=0, ignore_eos=True, detokenize=False)
    # The separate prompts are the same in every round, so that after the warm-up they come from the prefix cache.
    batches = {"1 request": [seed], "one prompt": [seed] * REQUESTS, "separate prompts": range(-REQUESTS, 0)}
    for name, seeds in batches.items():
        for index, prompt_seed in enumerate(seeds):
            prompt = torch.randint(1000, (length,), generator=torch.Generator().manual_seed(prompt_seed)).tolist()
            engine.add_request(f"{seed}-{name}-{index}", {"prompt_token_ids": [*prompt, index]}, sampling)
        times.setdefault("prefill", measure_milliseconds(engine.step))
        times[f"decode, {name}"] = measure_milliseconds(engine.step, STEPS)
        while engine.has_unfinished_requests():
            assert seed == 0
            engine.step()
    return times


@torch.no_grad()
def measure_paged_round(key_length: int) -> dict[str, float]:
    """Times one decode step of one Jordan layer of Qwen3.8-27B's shape, on consecutive and on scattered pages."""
    config = AutoConfig.for_model("qwen3_5_text", num_key_value_heads=4)
    settings = resolve_config(config, JORDAN)[1]
    workspace = Workspace(torch.empty(0, dtype=torch.bfloat16), 4, 256)
    layer = PagedAttention(
        create_encoding(settings, compute_frequencies(settings), 24), 1 / 16, slice(24), slice(4), workspace
    )
    layer.set_layer_inputs(layer.rotary.load_layer_inputs("", {}, "layers.0.self_attn", config, torch.device("cpu")))
    q, k, v, out = (torch.randn(1, heads, 256).bfloat16() for heads in (24, 4, 4, 24))
    pages = torch.randn(1, 128, 4, 512).bfloat16().repeat(key_length // 128, 1, 1, 1)
    order = torch.arange(key_length // 128)
    times = {}
    for name, table in ("consecutive", order), ("scattered", order.flip(0)):
        batch = Batch([0, 1], torch.tensor([key_length]), table[None], table[-1:] * 128 + 127, 128)
        step = partial(layer.attend, *layer(torch.tensor([key_length - 1]), q, k), v, pages, batch, out)
        step()
        times[f"{key_length} keys, {name}"] = measure_milliseconds(step, 3)
    return times


def print_results(variant: str, rounds: list[dict[str, float]]) -> None:
    for workload in rounds[0]:
        low, *_, high = times = sorted(round(timings[workload], 1) for timings in rounds)
        print(
            json.dumps(
                {"arm": variant, "work": workload, "cpu_ms": round(statistics.median(times), 1), "range": [low, high]}
            )
        )


def main(length: int = 1024, rounds: int = typer.Option(7, min=2)) -> None:
    import vllm.v1.worker.cpu_worker  # once, before the forks

    print(json.dumps(get_machine_info() | {"vllm": vllm.__version__, "length": length}), flush=True)
    pools = {variant: ProcessPoolExecutor(1, multiprocessing.get_context("fork")) for variant in VARIANTS}
    results: dict[str, list[dict[str, float]]] = {variant: [] for variant in VARIANTS}
    for seed in range(rounds + 1):  # round 0 is the warm-up
        for variant, pool in pools.items():
            results[variant].append(pool.submit(measure_engine_round, variant, length, seed).result())
    for variant, pool in pools.items():
        pool.shutdown()
        print_results(variant, results[variant][1:])
    print_results("one layer", [measure_paged_round(1024) | measure_paged_round(32768) for _ in range(rounds)])


if __name__ == "__main__":
    typer.run(main)
