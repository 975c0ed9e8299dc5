"""Wall time and peak memory measurement."""

import contextlib
import ctypes
import platform
import threading
import time
from collections.abc import Iterator

import psutil
import torch


@contextlib.contextmanager
def measure_cost(device: torch.device) -> Iterator[dict[str, float]]:
    """Yield a dict that gets "seconds" and "peak_bytes" on exit. The peak includes earlier allocations (weights)."""
    result: dict[str, float] = {}
    start_time = time.perf_counter()
    with (track_process_peak if device.type in ("cpu", "mps") else _track_accelerator_peak)(result):
        yield result
    result["seconds"] = round(time.perf_counter() - start_time, 2)


@contextlib.contextmanager
def _track_accelerator_peak(result: dict[str, float]) -> Iterator[None]:
    devices = [index for index in range(torch.accelerator.device_count()) if torch.accelerator.memory_allocated(index)]
    for index in devices:
        torch.accelerator.reset_peak_memory_stats(index)
    yield
    result["peak_bytes"] = sum(map(torch.accelerator.max_memory_allocated, devices))


@contextlib.contextmanager
def track_process_peak(result: dict[str, float], sample_seconds: float = 0.01) -> Iterator[None]:
    """Sample the RSS into result["peak_bytes"]. The peak that the OS reports covers the whole process lifetime."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)  # otherwise memory freed by an earlier run counts toward this run
    process, stop_event = psutil.Process(), threading.Event()
    result["peak_bytes"] = process.memory_info().rss

    def sample_rss() -> None:
        while not stop_event.wait(sample_seconds):
            result["peak_bytes"] = max(result["peak_bytes"], process.memory_info().rss)

    sampler_thread = threading.Thread(target=sample_rss)
    sampler_thread.start()
    try:
        yield
    finally:
        stop_event.set()
        sampler_thread.join()
