"""SCRIPT ARGUMENTS: run a script on vLLM's CUDA wheel, with no GPU and none of the wheel's compiled code.

The engine, the V2 model runner and the models are vLLM's own, and Triton's interpreter runs their kernels.
"""

import os
import runpy
import sys
from itertools import pairwise

# With no visible device, vLLM accepts a Triton that has no driver.
os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": ""}
os.environ |= {"TRITON_INTERPRET": "1", "VLLM_TRITON_FORCE_FIRST_CONFIG": "1"}

import torch
import torch.nn.functional as F
import triton.language as tl
from triton.runtime.interpreter import _interpreter
from vllm.platforms.cpu import CpuPlatform


def compute_experts(out, x, gate_up, down, _gate_up_bias, _down_bias, weights, expert_ids, *_):
    gate, up = torch.einsum("td,tkid->tki", x, gate_up[expert_ids]).chunk(2, 2)
    out.copy_(torch.einsum("tk,tki,tkdi->td", weights.to(x.dtype), F.silu(gate) * up, down[expert_ids]))


def update_convolution(x, states, weight, bias, activation, indices, *_):
    window = torch.cat([states[indices].to(x.dtype), x[..., None]], 2)
    states[indices] = window[..., 1:].to(states.dtype)
    return F.silu((window.float() * weight).sum(2)).to(x.dtype)


def compute_upstream_attention(q, k, v, out, cu_seqlens_q, seqused_k, softmax_scale, window_size, block_table, **_):
    """The interpreter would take a minute for each model."""
    for (start, stop), length, pages in zip(pairwise(cu_seqlens_q), seqused_k, block_table, strict=True):
        keys, values = (x[pages].flatten(0, 1)[:length].transpose(0, 1) for x in (k, v))
        distance = torch.arange(length - stop + start, length)[:, None] - torch.arange(length)
        mask = (distance >= 0) & (distance <= (window_size[0] if window_size[0] >= 0 else length))
        out[start:stop] = F.scaled_dot_product_attention(
            q[start:stop].transpose(0, 1), keys, values, mask, scale=softmax_scale, enable_gqa=True
        ).transpose(0, 1)


class Counter(int):
    def to(self, dtype):
        return self


def patch_interpreter():
    """DeltaNet's kernels load a mask, call `tl.exp` by an alias and cast a loop's counter. It can do none of these."""
    load, store = _interpreter.load, _interpreter.store
    _interpreter.load = lambda pointers, mask, *rest: load(pointers, mask.astype(bool), *rest)
    _interpreter.store = lambda pointers, values, mask: store(pointers, values, mask.astype(bool))
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.third_party.flash_linear_attention"):
            module.range = lambda *bounds: map(Counter, range(*bounds))
            for alias in {"exp", "exp2", "log", "log2"} & vars(module).keys():
                setattr(module, alias, lambda x, alias=alias: getattr(tl, alias)(x))


def install_fake_operators():
    """Replace the compiled operators that have no fallback in the wheel, and the hardware queries."""
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.prepack_moe_weight = lambda weight, out, isa: out.copy_(weight)
    torch.ops._C.cpu_fused_moe, torch.ops._C.causal_conv1d_update_cpu_vec = compute_experts, update_convolution
    torch.ops._C.cpu_topk_topp_exact = lambda logits, k, p: None  # only a warm-up asks for these
    torch.cpu._is_avx512_bf16_supported = torch.cpu._is_amx_tile_supported = lambda: False
    torch.cuda.get_device_capability = lambda device=None: (8, 0)

    import vllm.v1.worker.cpu.shm  # noqa: F401
    from vllm.models import qwen3_5
    from vllm.models.qwen3_5.nvidia import model
    from vllm.v1.attention.backends import triton_attn

    CpuPlatform.get_attn_backend_cls = lambda *_, **__: f"{triton_attn.__name__}.TritonAttentionBackend"
    triton_attn.unified_attention = compute_upstream_attention
    # Qwen3.5 has model classes for each platform. These are the NVIDIA ones.
    vars(qwen3_5).update({name: value for name, value in vars(model).items() if name in qwen3_5.__all__})


if __name__ == "__main__":
    install_fake_operators()
    patch_interpreter()
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
