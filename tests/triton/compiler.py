"""Compiles the kernels that the host code launches, for a target GPU that is absent. Meta tensors allow any size."""

import contextlib
import os
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch

# SM count, and bytes of shared memory per program: A100, RTX 3090, H100, B200 and RTX 5090.
GPU_LIMITS = {
    80: (108, 163 << 10),
    86: (82, 99 << 10),
    90: (132, 227 << 10),
    100: (148, 227 << 10),
    120: (170, 99 << 10),
}


class Launch(NamedTuple):
    name: str
    grid: tuple[int, ...]
    shared_memory: int
    tensor_memory: int  # columns, of which sm_100 has 512
    ptx: str


def initialize_process():
    os.environ.pop("TRITON_INTERPRET", None)


@contextlib.contextmanager
def _record_launches(capability):
    import triton
    from triton.backends.compiler import GPUTarget

    from hf_rope_ext.attention.backends.triton import plan
    from hf_rope_ext.utils.triton_launch import GpuProperties

    launches, original_run = [], triton.JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )

    def compile_only(self, *args, grid, warmup, **options):
        kernel = original_run(self, *args, grid=grid, warmup=True, **options)
        launches.append(
            Launch(kernel.name, grid, kernel.metadata.shared, kernel.metadata.tmem_size or 0, kernel.asm["ptx"])
        )

    def get_gpu_properties(device):
        return GpuProperties(GPU_LIMITS[capability][0], is_hopper=capability == 90)

    triton.runtime.driver.set_active(driver)
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(plan, "get_gpu_properties", get_gpu_properties),
    ):
        yield launches


def compile_rotation(capability, dtype, dim=256, rotary=64, tokens=1 << 20):
    from hf_rope_ext.rotary import triton_kernel

    with torch.device("meta"), _record_launches(capability) as launches:
        x = torch.empty(1, tokens, 24, 2 * dim, dtype=dtype)[..., :dim].transpose(1, 2)
        table = torch.empty(1, tokens, rotary // 2)
        out = triton_kernel._launch_rotation(x, table, table, 1.0)
        triton_kernel._launch_rotation(out, table, table, -1.0)  # the backward pass
    return launches


def compile_attention(
    capability, dtype, dim=256, rotary=64, queries=1 << 20, ordered=False, backward=True, padding=0, bits=None
):
    """`ordered` also enables ALiBi. `rotary` = 0 is plain attention. `padding` elements follow each key."""
    from hf_rope_ext.attention.backends.triton import attention
    from hf_rope_ext.attention.inputs import AttentionInputs
    from hf_rope_ext.quantization.spec import QuantizationSpec
    from hf_rope_ext.quantization.triton_kernel import quantize_kv

    keys = 1 << 20
    with torch.device("meta"), _record_launches(capability) as launches:
        q = torch.empty(1, queries, 24, dim, dtype=dtype).transpose(1, 2)
        k = v = torch.empty(1, 4, keys, dim + padding, dtype=dtype)[..., :dim]
        if bits:
            specs = QuantizationSpec.of(dim, bits[0], is_key=True), QuantizationSpec.of(dim, bits[1], is_key=False)
            k, v = [quantize_kv(k, torch.empty(1, 4, keys, spec.bytes, dtype=torch.uint8), spec) for spec in specs]
        envelope = (torch.empty(1, 24, queries, rotary // 2), torch.empty(4, rotary // 2)) if rotary else (None, None)
        order = [torch.empty(1, n, dtype=torch.long) if ordered else None for n in (keys, queries, queries)]
        slopes = torch.empty(24) if ordered and rotary else None
        attention_inputs = AttentionInputs(q, k, v, *envelope, slopes, *order, dim**-0.5, 1 / 1024)
        out, softmax_lse = attention.forward(attention_inputs)
        if backward:
            attention.backward(attention_inputs, out, softmax_lse, out)
    return launches


def compile_sparse_prefill(capability, dtype, dim=256, rank=64):
    """Block selection and block-sparse attention for a prefill chunk of 8,192 queries and a million keys."""
    from hf_rope_ext.attention import dispatch
    from hf_rope_ext.attention.inputs import AttentionInputs
    from hf_rope_ext.sparse_prefill import selection

    with torch.device("meta"), _record_launches(capability) as launches:
        q, k = torch.empty(1, 8192, 24, dim, dtype=dtype).transpose(1, 2), torch.empty(1, 4, 1 << 20, dim, dtype=dtype)
        attention_inputs = AttentionInputs.from_qkv(q, k, k, None, None)
        with (
            mock.patch.object(selection, "use_triton", lambda _: True),
            mock.patch.object(dispatch, "use_triton", lambda _: True),
        ):
            dispatch.forward_block_sparse(
                attention_inputs, selection.select_blocks(attention_inputs, torch.empty(1, 24, 8192, 1), 0.01, rank)
            )
    return launches
