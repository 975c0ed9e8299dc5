"""Times the Triton kernels against the portable backends and external baselines, in bf16 at Qwen3.8-27B's shapes.

    python -m benchmarks.kernels [--json results.json]

`--dry-run` executes the same code on the CPU at toy sizes, to check the script; it needs TRITON_INTERPRET=1.
"""

import argparse
import functools
import importlib.metadata
import importlib.util
import json
import os
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import DynamicCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from benchmarks.models_under_test import force_fixed_block_density
from hf_rope_ext import ops
from hf_rope_ext.quantization.kv import quantize_kv
from hf_rope_ext.quantization.spec import QuantizationSpec
from hf_rope_ext.sparse_prefill.attention import sparse_attention
from hf_rope_ext.sparse_prefill.plan import SparsePlan
from hf_rope_ext.utils.triton_support import KERNELS_VARIABLE

Call = Callable[[], Any]


class Setup(NamedTuple):
    device: str = "cuda"
    heads: int = 24
    kv_heads: int = 4
    head_dim: int = 256
    rotary_dim: int = 64
    attention_lengths: tuple[int, ...] = (4096, 16_384, 65_536)
    decode_lengths: tuple[int, ...] = (262_144, 1_048_576)
    sparse_lengths: tuple[int, ...] = (65_536, 262_144, 1_048_576)
    prefill_chunk_size: int = 8192
    seconds: float = 0.3  # timing budget per variant

    def randn(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device)

    def compute_phases(self, start: int, stop: int) -> torch.Tensor:
        inv_freq = 1e7 ** -(torch.arange(0, self.rotary_dim, 2) / self.rotary_dim)
        return ops.phases(torch.arange(start, stop, device=self.device)[None], inv_freq)

    def create_envelope(self) -> ops.Envelope:
        gamma, eta = torch.rand(2, self.kv_heads, self.rotary_dim // 4, device=self.device) / 1024
        return ops.Envelope(gamma.requires_grad_(), eta.requires_grad_(), 1024.0)


DRY_RUN = Setup("cpu", 2, 1, 32, 16, (8,), (4096,), (2816,), prefill_chunk_size=16, seconds=0.0)


class Workload(NamedTuple):
    name: str
    token_count: int
    variants: dict[str, Call]  # "triton" comes first. Names that start with "triton" run with the kernels enabled.
    targets: dict[str, float]  # variant → minimum ratio of its time to the time of "triton"
    bytes_moved: int = 0  # bytes that the workload must read and write


def add_backward(call: Call, inputs: list[torch.Tensor], grad_output: list[torch.Tensor]) -> Call:
    return lambda: torch.autograd.grad(call(), inputs, grad_output)


def build_attention_workloads(setup: Setup, token_count: int) -> Iterator[Workload]:
    head_counts = setup.heads, setup.kv_heads, setup.kv_heads, setup.heads
    q, k, v, grad_output = (
        setup.randn(1, token_count, heads, setup.head_dim).transpose(1, 2).requires_grad_() for heads in head_counts
    )
    envelope, twist = setup.create_envelope(), ops.twist(setup.compute_phases(0, token_count))

    def run_plugin() -> torch.Tensor:
        return ops.lag_attention(q, k, v, envelope, twist=twist)

    def run_sdpa(backend: SDPBackend) -> torch.Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    variants = {
        "triton": run_plugin,
        "portable": run_plugin,
        "flash": functools.partial(run_sdpa, SDPBackend.FLASH_ATTENTION),
    }
    if can_use_cudnn_attention(SDPAParams(q, k, v, None, 0.0, True, True)):
        variants["cuDNN"] = functools.partial(run_sdpa, SDPBackend.CUDNN_ATTENTION)
    forward = {name: torch.no_grad()(call) for name, call in variants.items()}
    yield Workload("stabilized Jordan attention", token_count, forward, {"cuDNN": 1 / 1.2, "portable": 2.0})
    leaves = {name: [q, k, v, *(envelope[:2] if call is run_plugin else ())] for name, call in variants.items()}
    with_backward = {name: add_backward(call, leaves[name], [grad_output]) for name, call in variants.items()}
    yield Workload(
        "stabilized Jordan attention, with backward", token_count, with_backward, {"cuDNN": 1 / 1.5, "portable": 2.0}
    )


def build_decode_workloads(setup: Setup, token_count: int) -> Iterator[Workload]:
    """Appends one token to the cache and attends. Excludes the projections, which are the same in all variants."""
    kv_cache = setup.randn(2, 1, setup.kv_heads, token_count, setup.head_dim)
    q = setup.randn(1, setup.heads, 1, setup.head_dim)
    new_states = setup.randn(2, 1, setup.kv_heads, 1, setup.head_dim)
    envelope, twist = setup.create_envelope(), ops.twist(setup.compute_phases(token_count - 1, token_count))
    cache, layer = DynamicCache(), SimpleNamespace(num_key_value_groups=setup.heads // setup.kv_heads, is_causal=True)
    cache.update(*kv_cache[..., :-1, :], 0)
    past = cache.layers[0].keys, cache.layers[0].values

    def run_plugin(envelope: ops.Envelope | None) -> torch.Tensor:
        kv_cache[..., -1:, :] = new_states
        return ops.lag_attention(q, kv_cache[0], kv_cache[1], envelope, twist=twist)

    def run_upstream() -> Any:
        cache.layers[0].keys, cache.layers[0].values = past
        return sdpa_attention_forward(layer, q, *cache.update(*new_states, 0), None)

    for name, step_envelope in ("decode step, stabilized Jordan", envelope), ("decode step, plain", None):
        run_step = torch.no_grad()(lambda step_envelope=step_envelope: run_plugin(step_envelope))
        variants: dict[str, Call] = {"triton": run_step, "portable": run_step, "stock": run_upstream}
        yield Workload(
            name,
            token_count,
            variants | {"read": kv_cache.view(torch.float32).sum},
            {"read": 0.8, "stock": 2.0},
            kv_cache.nbytes,
        )


def build_compact_workloads(setup: Setup, token_count: int) -> Iterator[Workload]:
    """Appends to a quantized cache and runs plain attention. The baseline is the same kernel on a 16-bit cache."""
    unquantized = setup.randn(2, 1, setup.kv_heads, token_count, setup.head_dim).unbind()

    def run_step(
        q: torch.Tensor, new_states: torch.Tensor, cached_states: Any, specs: Any = (None, None)
    ) -> torch.Tensor:
        for states, spec in zip(cached_states, specs, strict=True):
            states[:, :, -new_states.shape[2] :] = new_states if spec is None else quantize_kv(new_states, spec)
        return ops.lag_attention(q, *cached_states)

    for value_bits, query_length, target in (8, 1, 1.6), (4, 1, 1.6), (8, setup.prefill_chunk_size, 1 / 1.1):
        specs = (
            QuantizationSpec.of(setup.head_dim, 8, is_key=True),
            QuantizationSpec.of(setup.head_dim, value_bits, is_key=False),
        )
        inputs = [setup.randn(1, heads, query_length, setup.head_dim) for heads in (setup.heads, setup.kv_heads)]
        variants: dict[str, Call] = {
            "triton": functools.partial(run_step, *inputs, list(map(quantize_kv, unquantized, specs)), specs)
        }
        variants["triton, 16 bits"] = functools.partial(run_step, *inputs, unquantized)
        name = "decode step" if query_length == 1 else f"prefill chunk of {query_length:,}"
        yield Workload(f"{name}, compact 8/{value_bits}", token_count, variants, {"triton, 16 bits": target})


def build_sparse_workloads(setup: Setup, token_count: int) -> Iterator[Workload]:
    """The last prefill chunk of a prompt. cuDNN gets the same queries and keys without a mask, its fastest case."""
    q = setup.randn(1, setup.prefill_chunk_size, setup.heads, setup.head_dim).transpose(1, 2)
    k, v = setup.randn(2, 1, setup.kv_heads, token_count, setup.head_dim)
    plan = SparsePlan(setup.prefill_chunk_size, token_count, q.device)

    def run_sparse() -> torch.Tensor:
        with force_fixed_block_density():
            return sparse_attention(q, k, v, plan, threshold=0.01)

    def run_cudnn() -> torch.Tensor:
        visible_length = token_count - setup.prefill_chunk_size // 2  # mean number of keys visible to a query
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(
                q, k[:, :, :visible_length], v[:, :, :visible_length], enable_gqa=True
            )

    variants: dict[str, Call] = {"triton": run_sparse, "triton, dense": lambda: ops.lag_attention(q, k, v)}
    if can_use_cudnn_attention(SDPAParams(q, k, v, None, 0.0, False, True)):
        variants["cuDNN"] = run_cudnn
    yield Workload(f"prefill chunk of {setup.prefill_chunk_size:,}, sparse", token_count, variants, {"cuDNN": 3.0})


def measure_milliseconds(call: Call, setup: Setup) -> list[float]:
    """Returns the milliseconds per call, including host time, for each of several batches of calls."""
    synchronize = torch.cuda.synchronize if setup.device == "cuda" else torch.cpu.synchronize

    def time_batch(call_count: int) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(call_count):
            call()
        synchronize()
        return (time.perf_counter() - start) / call_count

    time_batch(1)  # compiles
    seconds = time_batch(1)
    if seconds > setup.seconds:
        return [1e3 * seconds]
    return [1e3 * time_batch(max(1, int(setup.seconds / 5 / seconds))) for _ in range(5)]


def compare_variants(workload: Workload, setup: Setup) -> dict[str, Any]:
    print(f"\n{workload.name}, {workload.token_count:,} tokens")
    results: dict[str, dict[str, Any]] = {}
    for variant in {**workload.variants, **workload.targets}:
        result = results[variant] = {}
        backend = "triton" if variant.startswith("triton") else "portable"
        call = workload.variants.get(variant)
        try:
            with mock.patch.dict(os.environ, {KERNELS_VARIABLE: backend}):
                times = measure_milliseconds(call, setup) if call else None
        except torch.OutOfMemoryError:
            times, result["skipped"] = None, "out of memory"
        if times is None:
            print(f"  {variant:15} {result.setdefault('skipped', 'not available')}")
            continue
        result.update(ms=statistics.median(times), samples_ms=times)
        line = f"  {variant:15} {result['ms']:10.3f} ms ({min(times):.3f} to {max(times):.3f}, n={len(times)})"
        if workload.bytes_moved:
            line += f"  {workload.bytes_moved / result['ms'] / 1e6:,.0f} GB/s"
        if variant != "triton" and "ms" in results["triton"]:
            result["ratio"] = result["ms"] / results["triton"]["ms"]
            line += f"  {result['ratio']:.2f}× the kernels' time"
            if target := workload.targets.get(variant):
                result.update(target=target, met=result["ratio"] >= target)
                line += f", target ≥ {target:.2f}: {'met' if result['met'] else 'MISSED'}"
        print(line, flush=True)
    return {"work": workload.name, "tokens": workload.token_count, "bytes": workload.bytes_moved, "arms": results}


def run_benchmarks(setup: Setup, output_path: Path | None = None) -> dict[str, Any]:
    device = torch.cuda.get_device_name() if setup.device == "cuda" else "CPU dry run: timings are not representative"
    versions = {name: importlib.metadata.version(name) for name in ("torch", "triton", "transformers")}
    print(device, versions)
    report: dict[str, Any] = {"device": device, "versions": versions, "setup": setup._asdict(), "results": []}
    for build_workloads, lengths in [
        (build_decode_workloads, setup.decode_lengths),
        (build_compact_workloads, setup.decode_lengths),
        (build_sparse_workloads, setup.sparse_lengths),
        (build_attention_workloads, setup.attention_lengths),
    ]:
        for token_count in lengths:
            for workload in build_workloads(setup, token_count):
                report["results"].append(compare_variants(workload, setup))
                if output_path:  # written after each workload, so that an interrupted run keeps its results
                    output_path.write_text(json.dumps(report, indent=1))
            del workload
            torch.cuda.empty_cache()
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", type=Path, help="also write the results to this JSON file")
    parser.add_argument("--dry-run", action="store_true")
    arguments = parser.parse_args()
    if arguments.dry_run != (os.environ.get("TRITON_INTERPRET") == "1"):
        parser.error("set both --dry-run and TRITON_INTERPRET=1, or neither")
    if not arguments.dry_run and not torch.cuda.is_available():
        parser.error("no CUDA device is available; use --dry-run with TRITON_INTERPRET=1 to check the script")
    run_benchmarks(DRY_RUN if arguments.dry_run else Setup(), arguments.json)


if __name__ == "__main__":
    main()
