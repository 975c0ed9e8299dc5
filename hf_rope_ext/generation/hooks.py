"""Hooks that pass on what only `generate` knows: the maximum length, and that only the last logits are used."""

from collections.abc import Iterator
from typing import Any

import torch
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel

from hf_rope_ext.cache.access import CACHE_KEYWORD, check_upstream_cache
from hf_rope_ext.cache.buffer import add_growth_margin
from hf_rope_ext.cache.metadata import reserve_capacity
from hf_rope_ext.config.families import find_family
from hf_rope_ext.generation import recompute
from hf_rope_ext.generation.cache_retention import retain_cache
from hf_rope_ext.generation.prefill import run_chunked_prefill
from hf_rope_ext.generation.quantized_cache import create_hybrid_quantized_cache
from hf_rope_ext.generation.request import (
    Request,
    check_cache_origin,
    check_request_positions,
    check_static_cache,
    reject_mtp,
)
from hf_rope_ext.generation.static_masks import use_2d_static_masks
from hf_rope_ext.modeling.backends import create_paging_error
from hf_rope_ext.modeling.context import update_context
from hf_rope_ext.modeling.lookup import get_active_settings, get_decoder
from hf_rope_ext.utils.patching import Call, Hook


def get_hooks() -> Iterator[Hook]:
    # The only method that every decoding strategy calls after cache creation with the prompt and model_kwargs.
    yield Hook(GenerationMixin, GenerationMixin._get_logits_processor, _prepare_generation)
    yield Hook(GenerationMixin, GenerationMixin._prefill, run_chunked_prefill)
    yield Hook(GenerationMixin, GenerationMixin._prepare_cache_for_generation, create_hybrid_quantized_cache)
    yield Hook(GenerationMixin, GenerationMixin.prepare_inputs_for_generation, recompute.recompute_if_factor_changes)
    yield Hook(GenerationMixin, GenerationMixin._get_candidate_generator, recompute.limit_drafts_to_factor)
    yield Hook(GenerationMixin, GenerationMixin.init_continuous_batching, _reject_paging)


def _reject_paging(call: Call, model: PreTrainedModel, /) -> Any:
    if settings := get_active_settings(model):
        raise create_paging_error(settings)
    return call()


def _prepare_generation(
    call: Call,
    model: PreTrainedModel,
    /,
    generation_config: GenerationConfig,
    input_ids_seq_length: int,
    encoder_input_ids: torch.Tensor,
    model_kwargs: dict[str, Any] | None,
) -> Any:
    if (family := find_family(model.config)) and family.upstream_types_only:
        retain_cache(model)
    if not (model_kwargs and (settings := get_active_settings(model))):
        if family and model_kwargs:
            check_upstream_cache(model_kwargs.get(CACHE_KEYWORD), model.config)
        return call()
    max_new_tokens = generation_config.max_length - input_ids_seq_length
    request = Request(model, generation_config, encoder_input_ids, max_new_tokens, model_kwargs)
    reject_mtp(request, settings)
    if (cache := model_kwargs.get(CACHE_KEYWORD)) is not None:
        check_cache_origin(request, cache)
        model_kwargs.update(update_context(model_kwargs, is_cache_checked=True))
    if settings.method_native_length:
        check_request_positions(request, settings)
    if settings.schedule.per_request:
        recompute.prepare_request(request, get_decoder(model).rotary_emb, input_ids_seq_length)
    if cache is not None:
        reserve_capacity(cache, min(add_growth_margin(request.slot_count), request.slot_count + max_new_tokens - 1))
        if cache.is_compileable:
            check_static_cache(request, cache)
            use_2d_static_masks(model)
    return call()
