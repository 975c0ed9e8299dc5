"""Runs `generate` on a very long prompt with a tiny Qwen3.5 hybrid: `python -m benchmarks.million`.

The last token's attention output is checked against an fp64 reference computed from that layer's inputs.
"""

import json
import time
from typing import Any

import torch
import typer

import hf_rope_ext
from benchmarks.measure import get_machine_info, track_peak_memory
from benchmarks.models_under_test import ROPE_SCALING, build_hybrid_model, create_input_ids
from hf_rope_ext import ops

# One DeltaNet and one attention layer. Time grows with heads × head_dim × tokens².
SHAPE = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "initializer_range": 0.2}
SHAPE |= {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
SHAPE |= {
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}


def compute_reference_output(model: Any, variant: str, ids: torch.Tensor) -> torch.Tensor:
    """Returns the last token's attention output before `o_proj`. Only upstream code computes the layer's inputs."""
    layer, upstream_model = model.model.layers[1], build_hybrid_model("stock", **SHAPE, head_dim=model.config.head_dim)
    upstream_model.model.layers[1].self_attn.forward = lambda hidden_states, **_: (
        inputs.append(hidden_states) or hidden_states,
        None,
    )
    inputs: list[torch.Tensor] = []
    cache = None
    for start in range(0, ids.shape[1], 4096):
        # Pass prepared masks, because the stubbed attention layer adds no keys to this cache.
        masks = {"full_attention": None, "linear_attention": None}
        cache = upstream_model.model(
            ids[:, start : start + 4096], masks, past_key_values=cache, use_cache=True
        ).past_key_values
    x, attention = torch.cat(inputs, 1).double(), layer.self_attn.double()

    def apply_rms_norm(states: torch.Tensor, norm: Any) -> torch.Tensor:
        return (states * (states.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * (1 + norm.weight))[:, None]

    q, gate = attention.q_proj(x[:, -1:]).chunk(2, -1)
    inv_freq, attention_factor, envelope = upstream_model.model.rotary_emb.inv_freq, 1.0, None
    if variant == "jordan":
        envelope = ops.Envelope(*hf_rope_ext.jordan_values(model)[1], 1024.0)
    else:
        upstream_model.config.rope_parameters |= {"rope_type": "yarn", "factor": 4.0}
        yarn = type(upstream_model.model.rotary_emb)(upstream_model.config)
        inv_freq, attention_factor = yarn.inv_freq.to(x.device), yarn.attention_scaling
    phases = torch.arange(x.shape[1], device=x.device)[None, :, None] * inv_freq.double()
    k = apply_rms_norm(attention.k_proj(x), attention.k_norm)
    logits = ops.reference_logits(apply_rms_norm(q, attention.q_norm), k, phases, envelope, amplitude=attention_factor)
    return ops.reference_attention(logits, attention.v_proj(x)[:, None])[:, 0] * gate.sigmoid()


@torch.no_grad()
def main(
    variant: str = typer.Argument("yarn-1M", help="yarn-1M or jordan."), length: int = 1 << 20, head_dim: int = 32
) -> None:
    model, new_tokens, captured = build_hybrid_model(variant, **SHAPE, head_dim=head_dim), 8, {}
    model.model.layers[1].self_attn.o_proj.register_forward_pre_hook(lambda _, inputs: captured.update(last=inputs[0]))
    model.generate(create_input_ids(1, 5000), max_new_tokens=2)  # warm-up, so that baseline memory includes libraries
    prompt = create_input_ids(1, length - new_tokens + 1)
    with track_peak_memory() as peak:
        start, cpu_start = time.perf_counter(), time.process_time()
        ids = model.generate(prompt, max_new_tokens=new_tokens, min_new_tokens=new_tokens)[:, :-1]
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start

    memory_estimate = hf_rope_ext.describe(model).memory(ids.shape[1])
    result = {
        "rope_scaling": ROPE_SCALING[variant],
        "tokens": ids.shape[1],
        "head_dim": head_dim,
        "seconds": round(seconds, 1),
    }
    result |= {
        "weights_and_kv_mib": round(memory_estimate.total / 2**20),
        "peak_above_idle_mib": round(peak["bytes"] / 2**20),
    }
    print(json.dumps(result | {"cpu_seconds": round(cpu_seconds, 1)}), flush=True)
    expected = compute_reference_output(model, variant, ids)
    print(
        json.dumps(
            {"relative_error": float((captured["last"] - expected).norm() / expected.norm())} | get_machine_info()
        )
    )


typer.run(main)
