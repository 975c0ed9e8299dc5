"""The hook around a decoder's `forward`: one `ForwardPass` for all its layers, in chunks or on a sequence shard."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from hf_rope_ext.cache.access import CACHE_KEYWORD, check_upstream_cache
from hf_rope_ext.cache.metadata import mark_upstream_cache
from hf_rope_ext.config.consistency import check_before_forward
from hf_rope_ext.config.families import Family
from hf_rope_ext.modeling.chunking import plan_chunks, run_chunks, slice_inputs
from hf_rope_ext.modeling.context import CONTEXT_KEYWORD, ForwardContext, get_context
from hf_rope_ext.modeling.encoding import PositionEncoding
from hf_rope_ext.modeling.forward_pass import ForwardPass, create_bypass_error
from hf_rope_ext.modeling.sequence_shard import SequenceShard, create_sequence_parallel_error
from hf_rope_ext.modeling.types import Decoder
from hf_rope_ext.modeling.unmasked_padding import infer_padding_mask, run_two_passes
from hf_rope_ext.rotary.angles import Rotation
from hf_rope_ext.settings.resolved import Settings
from hf_rope_ext.utils import patching
from hf_rope_ext.utils.patching import Call, Hook, Hooks
from hf_rope_ext.utils.progress import create_progress_bar


@functools.cache
def get_decoder_hooks(family: Family) -> Hooks:
    # On the class, because PEFT calls `forward` without instance hooks and DataParallel copies instances.
    return lambda: [Hook(decoder_class := family.decoder, decoder_class.forward, _wrap_decoder_forward)]


def _wrap_decoder_forward(
    call: Call, decoder: Decoder, /, input_ids: Any, inputs_embeds: Any, attention_mask: Any, position_ids: Any
) -> Any:
    encoding = decoder._modules.get("rotary_emb")
    if not torch.compiler.is_compiling():
        check_before_forward(decoder.config, encoding.settings if isinstance(encoding, PositionEncoding) else None)
    if not isinstance(encoding, PositionEncoding):
        check_upstream_cache(call.named.get(CACHE_KEYWORD) or call.named.get("past_key_values"), decoder.config)
        output = call()
        mark_upstream_cache(getattr(output, CACHE_KEYWORD, None))
        return output
    if (input_ids is None) == (inputs_embeds is None):
        return call()
    _check_not_tracing(encoding.settings)
    patching.check_compatibility()  # a library may have been imported since the hooks were activated

    inputs = call.named
    del inputs[call.positional[0]]
    if CACHE_KEYWORD != "past_key_values" and (cache := inputs.pop("past_key_values", None)) is not None:
        inputs[CACHE_KEYWORD] = cache  # Liger's forward passes both names, the old one as None
    context = get_context(inputs)
    if context.wrapper_mask is not None and context.wrapper_mask.is_builder_bypassed:
        inputs["attention_mask"] = context.wrapper_mask.attention_mask
    if context.sequence_shard is not None:
        return _run_on_shard(call.original, decoder, context.sequence_shard, inputs)

    run_pass = functools.partial(_run_pass, call.original, decoder)
    if context.prefill_chunk_size and len(chunks := plan_chunks(decoder, inputs, context.prefill_chunk_size)) > 1:
        with create_progress_bar("Prefill", chunks[-1].token_slice.stop) as progress:
            for token_slice, output in run_chunks(run_pass, decoder, inputs, chunks):  # noqa: B007
                progress.update(token_slice.stop - token_slice.start)
        return output
    if (padding_mask := infer_padding_mask(decoder, inputs)) is not None:
        return run_two_passes(run_pass, inputs, padding_mask)
    return _run_pass(call.original, decoder, **inputs)


def _check_not_tracing(settings: Settings) -> None:
    if torch.jit.is_tracing() or (settings.replaces_attention and torch.onnx.is_in_onnx_export()):
        raise ValueError(
            f"torch.jit.trace and ONNX cannot record how {settings.rope_type} depends on sequence length and padding. "
            "Use torch.compile, or trace a copy with the original settings, which `hf-rope-ext export` writes."
        )


def _run_pass(forward: Callable[..., Any], decoder: Decoder, /, **inputs: Any) -> Any:
    forward_pass = ForwardPass(decoder, inputs)
    inputs[CONTEXT_KEYWORD] = ForwardContext(forward_pass=forward_pass)
    output = forward(decoder, **inputs)
    layers = list(decoder.layers)[: decoder.config.num_hidden_layers]
    expected_count = sum(getattr(layer, "self_attn", None) is not None for layer in layers)
    if forward_pass.layer_count < expected_count:
        raise create_bypass_error(
            f"Only {forward_pass.layer_count} of the {expected_count} attention layers called hf-rope-ext's attention"
        )
    return output


def _run_on_shard(forward: Callable[..., Any], decoder: Decoder, shard: SequenceShard, inputs: dict[str, Any]) -> Any:
    """Return hidden states for this rank's tokens, and router logits for all. The metadata covers all tokens."""
    forward_pass = ForwardPass(decoder, inputs)
    inputs[CONTEXT_KEYWORD] = ForwardContext(forward_pass=forward_pass, sequence_shard=shard)
    if forward_pass.uses_external_backend or inputs.get(CACHE_KEYWORD) is not None:
        raise create_sequence_parallel_error(
            "with a cache, or with an external attention backend, as for flash attention, a 4D mask, "
            "attention_dropout or output_attentions. Disable that and load with attn_implementation='sdpa'"
        )
    rotation = Rotation(*(table[:, shard.token_indices] for table in forward_pass.metadata.rotation))
    forward_pass.shard, forward_pass.window_rotation, forward_pass.metadata.rotation = shard, rotation, rotation
    if inputs.get("position_ids") is None:  # Ministral 3's layers read them, and would otherwise start this shard at 0
        inputs["position_ids"] = forward_pass.batch.cache_positions.unsqueeze(0)
    output = forward(decoder, **slice_inputs(inputs, shard.token_indices) | {"use_cache": False})
    if shard.exchange_count != len(decoder.layers):
        raise create_sequence_parallel_error(
            f"for this model: only {shard.exchange_count} of its {len(decoder.layers)} layers received the full "
            "sequence. Disable any patch that replaces the forward of an attention or DeltaNet layer, such as a "
            "fused layer kernel"
        )
    if router_logits := getattr(output, "router_logits", None):  # the balancing loss is not a sum over tokens
        output.router_logits = tuple(
            shard.gather_sequence(x.unflatten(0, (-1, shard.size))).flatten(0, 1) for x in router_logits
        )
    return output
