"""Timing, peak memory measurement and machine information, on CPU or CUDA."""

import contextlib
import gc
import importlib.metadata
import platform
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from hf_rope_ext.evaluation.cost import track_process_peak

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Clock = Callable[[], float]


def get_machine_info() -> dict[str, Any]:
    name = torch.cuda.get_device_name() if DEVICE == "cuda" else platform.processor()
    if DEVICE == "cpu" and (info := Path("/proc/cpuinfo")).exists():
        name = next((line.split(": ")[1] for line in info.read_text().splitlines() if "model name" in line), name)
    versions = {package: importlib.metadata.version(package) for package in ("torch", "transformers", "peft")}
    return {
        "device": name,
        "isa": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
    } | versions


@contextlib.contextmanager
def track_peak_memory() -> Iterator[dict[str, int]]:
    """On exit, sets "bytes" to the peak memory above the usage on entry. CPU memory is sampled every 2 ms."""
    gc.collect()
    result = {"bytes": 0}
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_allocated()
        yield result
        result["bytes"] = torch.cuda.max_memory_allocated() - start
        return
    usage: dict[str, float] = {}
    with track_process_peak(usage, sample_seconds=0.002):
        start = usage["peak_bytes"]
        yield result
    result["bytes"] = int(usage["peak_bytes"] - start)


def time_call(call: Callable[[], Any], clock: Clock = time.perf_counter) -> float:
    start = clock()
    call()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return clock() - start


def measure_interleaved(
    variants: dict[str, Callable[[], Any]], budget_seconds: float, clock: Clock = time.perf_counter
) -> dict[str, dict[str, float]]:
    """Times `variants` round-robin for about `budget_seconds`, so that changes in machine load affect all equally.

    The first call warms up and measures peak memory. It is the only sample if one round exceeds `budget_seconds`.
    """
    first_seconds, peaks = {}, {}
    for name, call in variants.items():
        if "compiled" in name:
            call()
        with track_peak_memory() as peaks[name]:
            first_seconds[name] = time_call(call, clock)
    round_count = min(2000, int(budget_seconds / sum(first_seconds.values())))
    times: dict[str, list[float]] = {name: [] if round_count else [first_seconds[name]] for name in variants}
    for _ in range(round_count and max(round_count, 3)):
        for name, call in variants.items():
            times[name].append(time_call(call, clock))
    return {
        name: {
            "ms": 1e3 * statistics.median(samples),
            "spread": float(torch.tensor(samples).quantile(torch.tensor([0.25, 0.75])).diff())
            / statistics.median(samples),
            "runs": len(samples),
            "first_ms": 1e3 * first_seconds[name],
            "peak_mib": peaks[name]["bytes"] / 2**20,
        }
        for name, samples in times.items()
    }
