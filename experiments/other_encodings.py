"""The arms that are not rope types, built from `hf_rope_ext.ops`. They support neither padding nor a KV cache.

no rotation   every frequency is 0, which leaves ALiBi alone
direct sum    half the rotary pairs rotate and have no shear; the other half shear and do not rotate
absolute      the authors' stabilized form, which has τ(i) − τ(j) where the package has τ(i − j)
"""

from typing import Any, Literal

import torch
from torch import nn
from transformers import AttentionInterface

from hf_rope_ext import ops
from hf_rope_ext.attention.backends.tiled import saturate_distance
from hf_rope_ext.methods.jordan.parameters import JordanParameters
from hf_rope_ext.methods.jordan.settings import JordanSettings
from hf_rope_ext.utils.device_constant import DeviceConstant

Form = Literal["no rotation", "direct sum", "absolute"]


def get_frequency_layout(form: str, inv_freq: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each rotary pair's frequency and whether each block shears, given `inv_freq` of the arm's settings."""
    block_count = len(inv_freq) // 2
    if form == "direct sum":
        return torch.cat([inv_freq[::2], torch.zeros(block_count)]), torch.arange(block_count) >= block_count // 2
    return inv_freq * (form != "no rotation"), torch.ones(block_count, dtype=torch.bool)


class Encoding(nn.Module):
    sheared: torch.Tensor

    def __init__(self, form: Form, settings: JordanSettings, inv_freq: torch.Tensor, head_count: int) -> None:
        super().__init__()
        self.form, self.settings = form, settings
        self.inv_freq, sheared = get_frequency_layout(form, inv_freq)
        self.register_buffer("sheared", sheared, persistent=False)
        self.values = JordanParameters(settings, head_count, len(sheared))
        self.slopes = DeviceConstant(ops.alibi_slopes(head_count)) if settings.alibi else None

    def forward(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        positions = torch.arange(q.shape[2], device=q.device)
        gamma, eta = self.values()
        eta = eta * self.sheared
        if self.form == "absolute":
            tau, zero = saturate_distance(positions.float(), 1 / self.settings.length_scale), torch.zeros_like(eta)
            with torch.autocast(q.device.type, enabled=False):  # the two shears must cancel down to their difference
                q, k = ops.transform_queries(q, tau, zero, zero, eta), ops.transform_keys(k, tau, zero, zero, eta)
            eta = zero
        rotation = ops.Rotation.of(ops.phases(positions[None], self.inv_freq))
        # Under autocast, Llama's fp32 cos and sin have promoted q and k to a wider dtype than v.
        q, k = (ops.rotate(x, rotation).to(v.dtype) for x in (q, k))
        return ops.lag_attention(
            q, k, v, ops.Envelope(gamma, eta, slopes=self.slopes and self.slopes.get_on_device(q.device))
        )


def install_encoding(model: Any, form: Form, settings: JordanSettings, inv_freq: torch.Tensor) -> None:
    """Replaces the RoPE of an upstream Llama with the encoding `form`."""
    model.model.rotary_emb.inv_freq.zero_()
    for layer in model.model.layers:
        layer.self_attn.encoding = Encoding(form, settings, inv_freq, model.config.num_attention_heads)
    AttentionInterface.register("other_encoding", _attend)
    model.set_attn_implementation("other_encoding")


def _attend(layer: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any, **__: Any) -> tuple[Any, None]:
    return layer.encoding(q, k, v).transpose(1, 2), None
