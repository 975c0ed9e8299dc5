"""Times Qwen3.8-27B's layers with random weights on a GPU, upstream against plugin: `python -m benchmarks.model`."""

import contextlib
import functools
import gc
import itertools
import json
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from unittest import mock

import torch
import transformers
import typer
from peft import LoraConfig, get_peft_model
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.measure import DEVICE, get_machine_info, time_call
from benchmarks.models_under_test import (
    build_hybrid_model,
    create_filled_cache,
    create_input_ids,
    force_fixed_block_density,
)
from hf_rope_ext.utils.triton_support import KERNELS_VARIABLE

QWEN_27B = {"vocab_size": 248_320, "hidden_size": 5120, "intermediate_size": 17_408}
QWEN_27B |= {"linear_num_key_heads": 16, "linear_num_value_heads": 48}
TARGET_SPEEDUP = 2.0  # over the fastest upstream variant, decoding at 256k


class Setup(NamedTuple):
    shape: dict[str, Any]
    k: int = 1024  # tokens per length unit: the "k" in workload names
    steps: int = 24  # timed decode steps; the median excludes those that compile


_TOY_SHAPE = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
_TOY_SHAPE |= {"hidden_size": 16, "intermediate_size": 16, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
DRY_RUN = Setup(_TOY_SHAPE, k=1, steps=3)


class Variant(NamedTuple):
    rope: str
    kernels: str = ""
    cudnn: bool = True
    attention: str = "sdpa"


VARIANTS = {"stock": Variant("stock"), "stock-no-cudnn": Variant("stock", cudnn=False)}
VARIANTS |= {rope: Variant(rope) for rope in ("yarn-1M", "jordan")}
VARIANTS |= {f"{rope}-portable": Variant(rope, "portable") for rope in ("yarn-1M", "jordan")}
VARIANTS |= {
    "self_extend": Variant("self_extend"),
    "dual_chunk": Variant("dual_chunk"),
    "dual_chunk-sparse": Variant("dual_chunk", attention="sparse_prefill"),
}
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_decode_counter = itertools.count()


def time_decode(model: Any, setup: Setup, context_length: int, static: bool = False) -> float:
    """Returns the median seconds between two tokens of one `generate` call."""
    # cuDNN caches a plan per sequence length. Real generation never repeats a length, so each call uses new ones.
    length = context_length * setup.k + (setup.steps + 1) * next(_decode_counter)
    static_cache = transformers.StaticCache(model.config, max_cache_len=length + setup.steps + 2) if static else None
    ids, timestamps = create_input_ids(1, length + 1), []

    def record_timestamp(input_ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        input_ids[0, -1].item()  # synchronizes with the device
        timestamps.append(time.perf_counter())
        return input_ids.new_zeros(1, dtype=torch.bool)

    options = {"max_new_tokens": setup.steps + 1, "stopping_criteria": [record_timestamp]}
    cache = create_filled_cache(model, length, cache=static_cache)
    model.generate(ids, attention_mask=torch.ones_like(ids), past_key_values=cache, **options)
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(timestamps))


def time_prefill(model: Any, setup: Setup, length: int, batch_size: int = 1, run_count: int = 2) -> float:
    """Returns the time to first token, in seconds. All sequences but the first are padded."""
    ids = create_input_ids(batch_size, length * setup.k)
    mask = torch.ones_like(ids)
    mask[1:, :7] = 0
    return min(time_call(lambda: model.generate(ids, attention_mask=mask, max_new_tokens=1)) for _ in range(run_count))


@torch.no_grad()
def time_prefill_chunk(model: Any, setup: Setup, chunk_length: int, context_length: int) -> float:
    def time_once() -> float:
        cache = create_filled_cache(model, context_length * setup.k)
        torch.get_device_module(DEVICE).synchronize()
        return time_call(
            lambda: model(create_input_ids(1, chunk_length * setup.k), past_key_values=cache, logits_to_keep=1)
        )

    return min(time_once(), time_once())


def time_lora_step(model: Any, setup: Setup, length: int) -> float:
    """Times forward and backward with gradient checkpointing, without the loss over the vocabulary."""
    peft_model = get_peft_model(model, LoraConfig(r=16, target_modules=["q_proj", "v_proj", "o_proj"])).train()
    peft_model.gradient_checkpointing_enable()

    def run_step() -> None:
        peft_model(
            create_input_ids(1, length * setup.k), use_cache=False, logits_to_keep=1
        ).logits.float().mean().backward()

    return min(time_call(run_step), time_call(run_step))


WORKLOADS: dict[str, Callable[[Any, Setup], float]] = {
    "decode-32k": functools.partial(time_decode, context_length=32),
    "decode-256k": functools.partial(time_decode, context_length=256),
    "decode-1M": functools.partial(time_decode, context_length=1022),
    "static-32k": functools.partial(time_decode, context_length=32, static=True),
    "static-256k": functools.partial(time_decode, context_length=256, static=True),
    "prefill-32k": functools.partial(time_prefill, length=32),
    "prefill-2x16k-padded": functools.partial(time_prefill, length=16, batch_size=2),
    "prefill-256k": functools.partial(time_prefill, length=256, run_count=1),
    "prefill-1M": functools.partial(time_prefill, length=1024, run_count=1),
    "2k-onto-256k": functools.partial(time_prefill_chunk, chunk_length=2, context_length=256),
    "8k-onto-1M": functools.partial(time_prefill_chunk, chunk_length=8, context_length=1016),
    "lora-16k": functools.partial(time_lora_step, length=16),
}


def measure_workload(workload: str, variant: Variant, setup: Setup) -> dict[str, Any]:
    """Builds a new model, so that no workload inherits another's adapter, compiled graphs or memory."""
    on_gpu = DEVICE == "cuda"
    if on_gpu:
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    backends = contextlib.nullcontext() if variant.cudnn else sdpa_kernel(_WITHOUT_CUDNN)
    try:
        with backends, mock.patch.dict(os.environ, {KERNELS_VARIABLE: variant.kernels}), force_fixed_block_density():
            model = build_hybrid_model(variant.rope, torch.bfloat16, **setup.shape)
            model.set_attn_implementation(variant.attention)
            elapsed_seconds = WORKLOADS[workload](model, setup)
    except torch.OutOfMemoryError:
        return {"skipped": "out of memory"}
    return {
        "ms": round(1e3 * elapsed_seconds, 2),
        "peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 1) * on_gpu,
    }


def compute_speedups(results: dict[str, dict[str, Any]]) -> dict[str, float]:
    """Returns each plugin variant's decode speed-up at 256k over upstream, using the best time of either cache."""
    best: dict[str, float] = {}
    for workload in "decode-256k", "static-256k":
        for name, result in results.get(workload, {}).items():
            if "ms" in result:
                label = "stock" if VARIANTS[name].rope == "stock" else name
                best[label] = min(result["ms"], best.get(label, result["ms"]))
    upstream_ms = best.pop("stock", None)
    return {name: upstream_ms / ms for name, ms in best.items()} if upstream_ms else {}


def run_benchmarks(
    setup: Setup, variants: list[str], workloads: list[str], output_path: Path | None = None
) -> dict[str, Any]:
    print(get_machine_info())
    report: dict[str, Any] = {
        "machine": get_machine_info(),
        "setup": setup._asdict(),
        "results": {workload: {} for workload in workloads},
    }
    for workload, variant in itertools.product(workloads, variants):
        result = report["results"][workload][variant] = measure_workload(workload, VARIANTS[variant], setup)
        print(f"{workload:21} {variant:18} {result}", flush=True)
        if output_path:  # written after each measurement, so that an interrupted run keeps its results
            output_path.write_text(json.dumps(report, indent=1))
    for variant, ratio in compute_speedups(report["results"]).items():
        verdict = "met" if ratio >= TARGET_SPEEDUP else "MISSED"
        verdict = verdict if setup.shape["num_hidden_layers"] == 64 else "applies to --layers 64 only"
        print(f"{variant} decodes at 256k at {ratio:.2f}× stock's best; target {TARGET_SPEEDUP}: {verdict}")
    return report


def main(
    layers: Annotated[int, typer.Option(help="The 27B has 64; every fourth is full attention.")] = 16,
    variant: Annotated[
        list[str] | None, typer.Option("--variant", "--arm", help=f"{', '.join(VARIANTS)}. Default: the first four.")
    ] = None,
    workload: Annotated[
        list[str] | None, typer.Option("--workload", "--work", help=f"{', '.join(WORKLOADS)}. Default: all.")
    ] = None,
    out: Annotated[Path | None, typer.Option("--json", help="Also write the results to this JSON file.")] = None,
    dry_run: Annotated[bool, typer.Option(help="Toy sizes, to check the script without a GPU.")] = False,
) -> None:
    if unknown := {*(variant or ())} - {*VARIANTS} | {*(workload or ())} - {*WORKLOADS}:
        raise typer.BadParameter(f"Unknown variant or workload: {', '.join(unknown)}. --help lists the valid names.")
    if DEVICE != "cuda" and not dry_run:
        raise typer.BadParameter("No CUDA device is available. Use --dry-run to check the script on the CPU.")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    setup = DRY_RUN if dry_run else Setup(QWEN_27B | {"num_hidden_layers": layers})
    run_benchmarks(setup, variant or list(VARIANTS)[:4], workload or list(WORKLOADS), out)


if __name__ == "__main__":
    typer.run(main)
