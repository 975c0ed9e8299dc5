"""Times each portable attention backend on inputs for which it is selected, against the other eligible backends.

`python -m benchmarks.implementations` prints CPU milliseconds on one thread.
"""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from hf_rope_ext import ops
from hf_rope_ext.attention.backends import cpu_flash, decode, sdpa, tiled
from hf_rope_ext.attention.inputs import AttentionInputs
from hf_rope_ext.utils.memoization import MemoizationScope

Variants = dict[str, Callable[[], Any]]
HEADS, KV_HEADS, HEAD_DIM = 9, 3, 64  # SmolLM2's


def create_inputs(
    query_length: int, key_length: int, batch_size: int = 1, order: ops.TokenOrder | None = None
) -> AttentionInputs:
    q = torch.randn(batch_size, HEADS, query_length, HEAD_DIM)
    k, v = torch.randn(2, batch_size, KV_HEADS, key_length, HEAD_DIM)
    return AttentionInputs.from_qkv(q, k, v, order, None)


def build_plain_variants(inputs: AttentionInputs) -> Variants:
    scope = MemoizationScope()  # shared between calls, as between a model's layers
    variants: Variants = {"sdpa": lambda: sdpa.attend(inputs, scope)} if sdpa.supports_inputs(inputs) else {}
    return variants | {"cpu_flash": lambda: cpu_flash.forward(inputs, scope), "tiled": lambda: tiled.forward(inputs)}


def build_jordan_variants(key_length: int) -> Variants:
    gamma, shear = torch.full((KV_HEADS, HEAD_DIM // 2), 1e-3), torch.randn(1, HEADS, 1, HEAD_DIM // 2)
    inputs, scope = create_inputs(1, key_length)._replace(gamma=gamma, shear=shear, saturation=1e-3), MemoizationScope()

    def create_decode_call(max_untiled_elements: int) -> Callable[[], Any]:
        def attend() -> Any:
            with mock.patch.object(decode, "_MAX_UNTILED_ELEMENTS", max_untiled_elements):
                return decode.attend(inputs, scope, scope)

        return attend

    return {
        "decode, untiled": create_decode_call(1 << 40),
        "decode, tiled": create_decode_call(0),
        "tiled": lambda: tiled.forward(inputs),
    }


def build_dual_chunk_variants(query_length: int, key_length: int) -> Variants:
    """Compares the cost of contrast with that of thinning."""
    q, k, v = create_inputs(query_length, key_length)[:3]
    cycles_per_token = ops.to_turns(1e4 ** -(torch.arange(HEAD_DIM // 2) / (HEAD_DIM // 2)))
    strengths = {"contrast": (0, 0, 0.35, 4), "thinning": (0.05, 0.5)}
    plans = {
        name: ops.ChunkPlan.of(ops.Chunks(2048, 1024, 1536, *values), cycles_per_token, query_length, key_length)
        for name, values in strengths.items()
    }
    return {name: functools.partial(ops.dual_chunk_attention, q, k, v, plan) for name, plan in plans.items()}


def build_workloads() -> Iterator[tuple[str, Variants]]:
    padded = ops.TokenOrder.of(torch.arange(96) < torch.randint(48, 97, (16, 1)))
    full_mask = torch.ones(1, 4096)
    yield "One query onto 128 keys", build_plain_variants(create_inputs(1, 128))
    yield "16 padded sequences of 96", build_plain_variants(create_inputs(96, 96, 16, padded))
    yield "2,048 tokens", build_plain_variants(create_inputs(2048, 2048))
    yield "512 tokens onto 4,096", build_plain_variants(create_inputs(512, 4608))
    documents = ops.TokenOrder.of(full_mask, starts=torch.arange(4096)[None] % 1500 == 0)
    yield "4,096 tokens in three documents", build_plain_variants(create_inputs(4096, 4096, order=documents))
    window = ops.TokenOrder.of(full_mask).within(512, 0)
    yield "4,096 tokens, window of 512", build_plain_variants(create_inputs(4096, 4096, order=window))
    yield "Jordan, one query onto 128", build_jordan_variants(128)
    yield "Jordan, one query onto 8,000", build_jordan_variants(8000)
    yield "dual_chunk, one query onto 8,192", build_dual_chunk_variants(1, 8192)
    yield "dual_chunk, the last 512 of 8,192", build_dual_chunk_variants(512, 8192)


@torch.no_grad()
def main(seconds: float = 2) -> None:
    torch.set_num_threads(1)
    for name, variants in build_workloads():
        for call in variants.values():
            call()
        times: dict[str, list[float]] = {variant: [] for variant in variants}
        while sum(map(sum, times.values())) < seconds or min(map(len, times.values())) < 3:
            for variant, call in variants.items():
                start = time.process_time()
                call()
                times[variant].append(time.process_time() - start)
        medians = (f"{variant} {1e3 * statistics.median(samples):.3g}" for variant, samples in times.items())
        print(f"{name}: {'; '.join(medians)}")


if __name__ == "__main__":
    main()
