"""Token-mixing layers under sequence parallelism: each rank processes the full sequence for a subset of the heads."""

import importlib.util
import sys
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from hf_rope_ext.modeling.context import get_context
from hf_rope_ext.modeling.layers import LayerConfig
from hf_rope_ext.modeling.sequence_shard import SequenceShard, create_sequence_parallel_error
from hf_rope_ext.modeling.types import Decoder
from hf_rope_ext.utils import patching
from hf_rope_ext.utils.mixins import mix_in

# Name suffixes of the submodules known to be safe. Any other submodule might mix tokens within a shard.
_DECODER_SUFFIXES = ("embed_tokens", "layers", "norm", "rotary_emb")
_LAYER_SUFFIXES = ("self_attn", "linear_attn", "norm", "dropout", "mlp", "block_sparse_moe")
_ATTENTION_SUFFIXES = ("_proj", "norm", "jordan", "dropout")
_DELTANET_CLASSES = ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet", "Qwen3NextGatedDeltaNet")
_DELTANET_MEMBERS = {"conv1d", "norm", "out_proj", "A_log", "dt_bias"}
_PROJECTIONS = {"in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"}, {"in_proj_qkvz", "in_proj_ba"}


def enable_sequence_sharding(decoder: Decoder) -> None:
    """Make `decoder` accept a `SequenceShard`. Calls without one are unaffected."""
    if "supports_sequence_sharding" in vars(decoder):
        return
    _check_submodules("the decoder", decoder, _DECODER_SUFFIXES)
    mixers = [
        mixer for index, layer in enumerate(decoder.layers) for mixer in _get_token_mixers(f"layer {index}", layer)
    ]
    for mixer in mixers:
        if type(mixer).__name__ in _DELTANET_CLASSES:
            _check_backward_kernel()
            mix_in(mixer, ShardedDeltaNet)
    vars(decoder)["supports_sequence_sharding"] = True


def _check_backward_kernel() -> None:
    """Fail early: flash-linear-attention raises only in the backward pass, after a long forward pass."""
    fla = sys.modules.get("fla.utils")
    flags = (getattr(fla, name, None) for name in ("IS_NVIDIA_HOPPER", "TRITON_ABOVE_3_4_0", "TRITON_ABOVE_3_7_1"))
    if tuple(flags) == (True, True, False) and importlib.util.find_spec("tilelang") is None:
        raise ValueError(
            "On Hopper with Triton from 3.4 to 3.7.0, flash-linear-attention cannot train DeltaNet without tilelang. "
            "Run `pip install tilelang`, or upgrade Triton to 3.7.1 or later."
        )


def _get_token_mixers(location: str, layer: Any) -> list[nn.Module]:
    _check_submodules(location, layer, _LAYER_SUFFIXES)
    mixers = []
    for name in {"self_attn", "linear_attn"} & layer._modules.keys():
        module = layer._modules[name]
        for mixer in getattr(module, "original_module", module), *getattr(module, "modules_to_save", {}).values():
            if type(mixer).__name__ in _DELTANET_CLASSES:
                members = mixer._modules.keys() | mixer._parameters.keys()
                if members ^ _DELTANET_MEMBERS not in _PROJECTIONS:
                    raise patching.create_mismatch_error(
                        f"{type(mixer).__name__} has unexpected submodules or parameters: {sorted(members)}"
                    )
            elif isinstance(config := getattr(mixer, "config", None), LayerConfig) and not config.role.is_sliding:
                _check_submodules(f"{location}'s attention", mixer, _ATTENTION_SUFFIXES)
            else:
                raise _create_submodule_error(location, name, mixer)
            mixers.append(mixer)
    return mixers


def _check_submodules(location: str, module: Any, safe_suffixes: tuple[str, ...]) -> None:
    for name, submodule in module.named_children():
        if not name.endswith(safe_suffixes):
            raise _create_submodule_error(location, name, submodule)


def _create_submodule_error(location: str, name: str, submodule: nn.Module) -> ValueError:
    return create_sequence_parallel_error(
        f"for this model: {name} ({type(submodule).__name__}) in {location} may mix tokens, but would receive only "
        "one shard. Use a model whose layers are all full attention or Qwen's Gated DeltaNet"
    )


class ShardedDeltaNet:
    """Mixin for an upstream Gated DeltaNet. Runs the upstream forward, with the kernels that Transformers selected."""

    def forward(self: Any, hidden_states: torch.Tensor, **kwargs: Any) -> torch.Tensor:
        if (shard := get_context(kwargs).sequence_shard) is None:
            return self.upstream_class.forward(self, hidden_states, **kwargs)
        if (mask := kwargs.get("attention_mask")) is not None:
            hidden_states = hidden_states * mask[:, shard.token_indices, None]
        shape_only = hidden_states.new_empty(len(hidden_states), shard.length, 0)
        return self.upstream_class.forward(_create_head_shard(self, hidden_states, shard), shape_only, **kwargs)


def _create_head_shard(deltanet: Any, hidden_states: torch.Tensor, shard: SequenceShard) -> Any:
    """Return a proxy of `deltanet` with only this rank's heads, whose projections perform the all-to-all."""
    head_count, key_head_dim, value_head_dim = deltanet.num_v_heads, deltanet.head_k_dim, deltanet.head_v_dim
    value_heads, key_heads = shard.assign_heads(head_count, deltanet.num_k_heads)
    key_columns, value_columns = (
        (head_indices[..., None] * head_dim + torch.arange(head_dim, device=shard.device)).flatten(1)
        for head_indices, head_dim in ((key_heads, key_head_dim), (value_heads, value_head_dim))
    )
    qkv = torch.cat([key_columns, key_columns + deltanet.key_dim, value_columns + 2 * deltanet.key_dim], 1)
    local_qkv, conv = qkv[shard.rank], deltanet.conv1d
    overrides = {
        "num_k_heads": key_heads.shape[1],
        "num_v_heads": value_heads.shape[1],
        "key_dim": key_columns.shape[1],
        "value_dim": value_columns.shape[1],
        "conv_dim": len(local_qkv),
        "A_log": deltanet.A_log[value_heads[shard.rank]],
        "dt_bias": deltanet.dt_bias[value_heads[shard.rank]],
        "conv1d": SimpleNamespace(
            weight=conv.weight[local_qkv],
            bias=None if conv.bias is None else conv.bias[local_qkv],
            dilation=conv.dilation,
        ),
        "out_proj": lambda x: deltanet.out_proj(
            shard.to_tokens(x.unflatten(2, (-1, value_head_dim)), head_count).flatten(2)
        ),
        "in_proj_qkv": lambda _: shard.to_heads(deltanet.in_proj_qkv(hidden_states), qkv),
        "in_proj_z": lambda _: shard.to_heads(deltanet.in_proj_z(hidden_states), value_columns),
        "in_proj_b": lambda _: shard.to_heads(deltanet.in_proj_b(hidden_states), value_heads),
        "in_proj_a": lambda _: shard.to_heads(deltanet.in_proj_a(hidden_states), value_heads),
        # Qwen3-Next has two fused projections instead, which it splits into q, k, v, z, b and a.
        "in_proj_qkvz": lambda _: deltanet.in_proj_qkvz(hidden_states),
        "in_proj_ba": lambda _: deltanet.in_proj_ba(hidden_states),
        "fix_query_key_value_ordering": lambda *mixed: tuple(
            map(
                shard.to_heads,
                deltanet.fix_query_key_value_ordering(*mixed),
                (key_heads, key_heads, value_heads, value_heads, value_heads, value_heads),
            )
        ),
    }
    proxy = object.__new__(type(deltanet))
    vars(proxy).update(vars(deltanet) | overrides)
    return proxy
