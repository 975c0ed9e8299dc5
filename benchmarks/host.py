"""Host overhead per call, which bounds decoding and short training steps on a GPU: `python -m benchmarks host`.

Needs no GPU: the tensors are tiny CPU tensors, and kernel launches are stubbed out and counted.
"""

import contextlib
import importlib
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

import hf_rope_ext
from benchmarks.models_under_test import ROPE_SCALING
from hf_rope_ext import ops
from hf_rope_ext.utils import triton_support

Call = Callable[[], Any]
FAMILIES = ("qwen3_5_text", "qwen3", "llama")
# Long enough for the kernels to use several KV splits, as they do at realistic lengths.
CONTEXT_LENGTH = 600


class OpCounter(TorchDispatchMode):
    """Counts every op that reaches the dispatcher, views and allocations included."""

    op_count = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.op_count += 1
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[list[Any]]:
    """Runs CPU tensors through the host code of backend `name`, "triton" or "portable". Yields the launch list."""
    launches: list[Any] = []
    with contextlib.ExitStack() as stack:
        if name == "triton":
            # Import the kernels before setting TRITON_INTERPRET, which Triton reads when it defines a kernel.
            importlib.import_module("hf_rope_ext.attention.backends.triton.attention")
            from triton.runtime.jit import KernelInterface

            stub = lambda kernel, grid: lambda *_, **__: launches.append(kernel)  # noqa: E731
            stack.enter_context(mock.patch.object(KernelInterface, "__getitem__", stub))
            stack.enter_context(mock.patch.object(triton_support, "INTERPRETED_DTYPES", {torch.bfloat16}))
        stack.enter_context(
            mock.patch.dict(os.environ, {triton_support.KERNELS_VARIABLE: name, "TRITON_INTERPRET": "1"})
        )
        yield launches


def _build_decoder(family: str, variant: str) -> Any:
    shape = {"vocab_size": 8, "hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 2, "head_dim": 16}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "layer_types": ["full_attention"] * 2}
    config = AutoConfig.for_model(family, **shape, bos_token_id=None, eos_token_id=None)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    return (model if ROPE_SCALING[variant] is None else hf_rope_ext.apply(model, ROPE_SCALING[variant])).model


class DecodeProbe:
    """Runs decode steps on a tiny model and measures its second attention layer.

    This excludes the metadata that the first layer computes for all layers, and every variant's position embeddings.
    """

    def __init__(self, family: str, variant: str, backend: str, padding: int = 0) -> None:
        self.padding = padding
        self.model, self.cache, self.backend = _build_decoder(family, variant), DynamicCache(), backend
        self.attention = self.model.layers[1].self_attn
        for token_count in CONTEXT_LENGTH, 1:
            self._run_step(contextlib.nullcontext(), token_count)

    @torch.no_grad()
    def _run_step(self, context: Any, token_count: int = 1) -> tuple[int, float]:
        """Returns the layer's kernel launch count and CPU seconds."""
        forward, measurements = self.attention.forward, []

        def measure_forward(*args: Any, **kwargs: Any) -> Any:
            launches.clear()
            with context:
                start = time.thread_time()
                output = forward(*args, **kwargs)
                measurements.append((len(launches), time.thread_time() - start))
            return output

        mask = (torch.arange(self.cache.get_seq_length() + token_count) >= self.padding)[None]
        with use_backend(self.backend) as launches, mock.patch.object(self.attention, "forward", measure_forward):
            self.model(torch.zeros(1, token_count, dtype=torch.long), attention_mask=mask, past_key_values=self.cache)
        return measurements[0]

    def count_ops(self) -> int:
        """Returns the number of dispatched ops plus kernel launches in one decode step."""
        return self._run_step(counter := OpCounter())[0] + counter.op_count

    def time_step(self) -> float:
        return self._run_step(contextlib.nullcontext())[1]


def _create_jordan_training_call() -> Call:
    q, k, v = (torch.randn(1, 8, head_count, 16).bfloat16().requires_grad_() for head_count in (4, 2, 2))
    relative_phase = ops.twist(torch.randn(1, 8, 4))
    parameters = [torch.rand(2, 2).requires_grad_() for _ in "γη"]
    grad_output = torch.ones_like(q).transpose(1, 2).detach()

    def run_forward_backward() -> Any:
        inputs = (x.transpose(1, 2) for x in (q, k, v))
        output = ops.lag_attention(*inputs, ops.Envelope(*parameters, 1024.0), twist=relative_phase)
        return torch.autograd.grad(output, [q, k, v, *parameters], grad_output)

    return run_forward_backward


def _measure_cpu_seconds(call: Call) -> float:
    start = time.thread_time()
    call()
    return time.thread_time() - start


def measure_tables(repeats: int = 200) -> Iterator[str]:
    """Yields the lines of two Markdown tables: decode steps, and a training step."""
    columns = [
        ("stock", "portable"),
        *((variant, backend) for backend in ("triton", "portable") for variant in ("yarn-1M", "jordan")),
    ]
    yield f"| a layer's decode step: ops (µs) | stock | {' | '.join(', '.join(column) for column in columns[1:])} |"
    yield "|---" * (len(columns) + 1) + "|"
    for family in FAMILIES:
        probes = [DecodeProbe(family, *column) for column in columns]
        counts = [probe.count_ops() for probe in probes]
        times = zip(*([probe.time_step() for probe in probes] for _ in range(repeats)), strict=True)
        cells = (
            f"{count} ({statistics.median(samples) * 1e6:.0f})" for count, samples in zip(counts, times, strict=True)
        )
        yield f"| {family} | {' | '.join(cells)} |"
    yield "\n| with backward, triton | µs |\n|---|---|"
    call = _create_jordan_training_call()
    with use_backend("triton"):
        seconds = statistics.median(_measure_cpu_seconds(call) for _ in range(repeats))
    yield f"| Jordan attention | {seconds * 1e6:.0f} |"
