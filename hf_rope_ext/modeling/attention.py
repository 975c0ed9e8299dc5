"""The plugin's entry in Transformers' `AttentionInterface`. It gets rotated q and k, and v, after the cache update."""

from typing import Any

import torch
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hf_rope_ext.config.families import get_family
from hf_rope_ext.modeling.context import CONTEXT_KEYWORD
from hf_rope_ext.modeling.forward_pass import ForwardPass, create_bypass_error
from hf_rope_ext.quantization.kv import is_quantized
from hf_rope_ext.rotary.layout import deinterleave_rotary_dims
from hf_rope_ext.rotary.rotation import rotate

IMPLEMENTATION = "hf_rope_ext"


def compute_attention(
    layer: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Any = None, *args: Any, **kwargs: Any
) -> tuple[torch.Tensor, torch.Tensor | None]:
    # The layer's hook unwraps the context, so a call that skipped the hook, and its rotation, is detected.
    forward_pass = kwargs.pop(CONTEXT_KEYWORD, None)
    if not isinstance(forward_pass, ForwardPass):
        raise create_bypass_error(f"Layer {layer.layer_idx}'s attention was called without its positions and mask")
    config, role, encoding = layer.config.model_config, layer.config.role, forward_pass.encoding
    if forward_pass.needs_partial_rotary and role.rotates:
        q = rotate(q, forward_pass.get_rotation(role).to(q.device))
    if forward_pass.uses_external_backend:
        eager = get_family(config).modeling.eager_attention_forward
        backend = ALL_ATTENTION_FUNCTIONS.get_interface(config._attn_implementation, eager)
        return backend(layer, q, k, v, mask, *args, **kwargs)  # type: ignore[no-any-return]

    forward_pass.count_layer()
    k, v = forward_pass.select_filled_slots(k, role), forward_pass.select_filled_slots(v, role)
    if not q.dtype == k.dtype == v.dtype:  # under autocast, fp32 cos and sin upcast q and k; a prefix may be fp32
        dtype = q.dtype if is_quantized(v) else v.dtype
        dtype = torch.get_autocast_dtype(q.device.type) if torch.is_autocast_enabled(q.device.type) else dtype
        q, k, v = (x if is_quantized(x) else x.to(dtype) for x in (q, k, v))
    metadata, layer_inputs, sink_logits = forward_pass.get_metadata(role, k), None, kwargs.get("s_aux")
    if role.uses_method:
        layer_inputs = encoding.get_layer_inputs(layer, q, k, forward_pass.decode_scope)
        if forward_pass.deinterleaves_pairs:
            pair_count = encoding.settings.rotary_pair_count
            q, k = (x if is_quantized(x) else deinterleave_rotary_dims(x, pair_count) for x in (q, k))

    scale = kwargs.get("scaling") or q.shape[3] ** -0.5
    if forward_pass.sparse_batch is not None and not role.is_sliding:
        out = forward_pass.sparse_batch.attend(encoding if role.rotates else None, q, k, v, scale, sink_logits)
        return out.transpose(1, 2), None
    if (shard := forward_pass.shard) is None:
        return metadata.attend(q, k, v, scale, layer_inputs, sink_logits).transpose(1, 2), None

    head_count = q.shape[1]
    heads, kv_heads = shard.assign_heads(head_count, k.shape[1])
    q, k, v = (
        shard.to_heads(x.transpose(1, 2), indices).transpose(1, 2)
        for x, indices in ((q, heads), (k, kv_heads), (v, kv_heads))
    )
    if role.uses_method:
        layer_inputs = encoding.select_heads(layer_inputs, heads[shard.rank], kv_heads[shard.rank])
    out = metadata.attend(q, k, v, scale, layer_inputs, None if sink_logits is None else sink_logits[heads[shard.rank]])
    return shard.to_tokens(out.transpose(1, 2), head_count), None


AttentionInterface.register(IMPLEMENTATION, compute_attention)
