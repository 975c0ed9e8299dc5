"""`per_request` in `generate`: recomputes the KV cache when a sequence needs the next YaRN factor."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import Cache, GenerationConfig, PreTrainedModel

from hf_rope_ext.cache.access import CACHE_KEYWORD, clear_cache, get_past_length
from hf_rope_ext.cache.metadata import get_metadata
from hf_rope_ext.generation.prefill import get_prefill_chunk_size
from hf_rope_ext.generation.request import Request
from hf_rope_ext.modeling.chunking import check_sparse_padding
from hf_rope_ext.modeling.context import CONTEXT_KEYWORD, get_context, update_context
from hf_rope_ext.modeling.encoding import PositionEncoding
from hf_rope_ext.modeling.lookup import get_decoder
from hf_rope_ext.modeling.yarn_factors import (
    cache_matches_factor,
    check_yarn_limit,
    collapse_factor_index,
    get_sequence_lengths,
)
from hf_rope_ext.utils.patching import Call

_PER_TOKEN_KEYWORDS = ("attention_mask", "position_ids", "token_type_ids", "mm_token_type_ids")


@dataclass(frozen=True)
class _RecomputeState:
    encoding: PositionEncoding
    config: GenerationConfig
    prompt_length: int
    length_offsets: torch.Tensor
    """(batch, 1): each sequence's length minus `input_ids.shape[1]`."""
    may_cross_limit: bool
    """Whether the new tokens may cross a factor's limit. Draft tokens can exceed `max_new_tokens`."""


def prepare_request(request: Request, encoding: PositionEncoding, prompt_length: int) -> None:
    """Reject a request that cannot be recomputed, and clear a cache whose factor does not match the prompt's."""
    inputs, config = request.inputs, request.config
    cache, virtual_token_count = inputs.get(CACHE_KEYWORD), _get_virtual_token_count(request.model)
    lengths = get_sequence_lengths(request.build_batch()) + virtual_token_count
    final_lengths = lengths + request.max_new_tokens - 1
    check_yarn_limit(encoding, final_lengths)
    first_index, last_index = encoding.get_factor_index(lengths), encoding.get_factor_index(final_lengths)
    may_cross_limit, past_length = bool((first_index != last_index).any()), get_past_length(cache, request.model.config)
    if config.guidance_scale not in (None, 1) and last_index.any():
        raise _create_fixed_factor_error(
            f"guidance_scale={config.guidance_scale} runs a second sequence, which generate cannot recompute"
        )
    if may_cross_limit and encoding.on_policy:
        raise _create_fixed_factor_error(
            "The trainer would score a sample with a different factor than its first tokens were sampled with"
        )
    if may_cross_limit and virtual_token_count:
        raise _create_fixed_factor_error(
            "The sequence may need a larger factor, and generate cannot recompute a learned prompt"
        )

    cached_lengths = lengths - (request.slot_count - past_length)
    is_stale = False
    if past_length:
        metadata = get_metadata(cache, past_length)
        is_stale = not cache_matches_factor(encoding, metadata, past_length, cached_lengths, first_index).all()
    may_recompute = is_stale or may_cross_limit
    if (
        past_length
        and may_recompute
        and (unsupported_reason := _get_recompute_unsupported_reason(request, past_length))
    ):
        raise _create_fixed_factor_error(
            "The sequence may need another factor than its KV cache was computed with, and generate cannot "
            f"recompute the cache, since {unsupported_reason} (passing the full conversation with no cache avoids this)"
        )
    if may_recompute:
        check_sparse_padding(get_decoder(request.model), inputs.get("attention_mask"))
    if is_stale:
        clear_cache(inputs[CACHE_KEYWORD])
    # A learned prefix is a separate cache, which the decoder checks.
    state = None
    if cache is not None and not virtual_token_count:
        state = _RecomputeState(encoding, config, prompt_length, lengths - prompt_length, may_cross_limit)
    inputs.update(
        update_context(inputs, is_cache_checked=not virtual_token_count, is_padding_known=True, recompute_state=state)
    )


def _create_fixed_factor_error(reason: str) -> ValueError:
    return ValueError(
        f"Under per_request the YaRN factor depends on the sequence length. {reason}. Set a fixed factor in "
        "rope_scaling, or reduce max_new_tokens."
    )


def _get_virtual_token_count(model: PreTrainedModel) -> int:
    """PEFT's prompt learning adds virtual tokens in its own `prepare_inputs_for_generation`."""
    peft_model = getattr(vars(model).get("prepare_inputs_for_generation"), "__self__", None)
    return getattr(getattr(peft_model, "active_peft_config", None), "num_virtual_tokens", 0)


def _get_recompute_unsupported_reason(request: Request, past_length: int) -> str | None:
    prompt = request.prompt
    if prompt.shape[1] != request.slot_count:
        return "it was given only the new tokens"
    media_token_ids = (getattr(request.model.config, f"{modality}_token_id", None) for modality in ("image", "video"))
    has_media = prompt.ndim == 2 and any(
        token_id is not None and (prompt[:, :past_length] == token_id).any() for token_id in media_token_ids
    )
    return "the cached part has images" if has_media and not request.config.is_assistant else None


def recompute_if_factor_changes(call: Call, model: PreTrainedModel, /, input_ids: torch.Tensor) -> Any:
    """Runs before each decode step. The step is unchanged, so a compiled one keeps its graph."""
    state: _RecomputeState | None = get_context(call.kwargs).recompute_state
    if state is not None:
        call.kwargs = update_context(call.kwargs, recompute_state=None)
    cache = call.kwargs.get(CACHE_KEYWORD)
    if state is not None and state.may_cross_limit and (past_length := get_past_length(cache, model.config)):
        encoding, lengths = state.encoding, state.length_offsets + input_ids.shape[1]
        new_token_count, factor_index = call.kwargs.get("next_sequence_length"), encoding.get_factor_index(lengths)
        if (
            new_token_count
            and not cache_matches_factor(
                encoding, get_metadata(cache, past_length), past_length, lengths - new_token_count, factor_index
            ).all()
        ):
            inputs = update_context(
                call.kwargs,
                prefill_chunk_size=get_prefill_chunk_size(model, state.config, call.kwargs),
                generated_token_count=max(0, input_ids.shape[1] - new_token_count - state.prompt_length),
                factor_index=collapse_factor_index(factor_index),
            )
            _recompute_cache(model, call.kwargs[CACHE_KEYWORD], input_ids[:, :-new_token_count], past_length, inputs)
    return call()


def _recompute_cache(model: Any, cache: Cache, ids: torch.Tensor, past_length: int, inputs: dict[str, Any]) -> None:
    inputs |= {key: inputs[key][..., :past_length] for key in _PER_TOKEN_KEYWORDS if inputs.get(key) is not None}
    if (embeds := inputs.get("inputs_embeds")) is not None:
        generated_ids = ids[:, ids.shape[1] - (past_length - embeds.shape[1]) :].to(embeds.device)
        inputs["inputs_embeds"] = torch.cat([embeds, model.get_input_embeddings()(generated_ids).to(embeds)], 1)
    clear_cache(cache)
    inputs |= {"next_sequence_length": None, "is_first_iteration": True}
    model(**model.prepare_inputs_for_generation(ids, **inputs), return_dict=True)
    if any(getattr(layer, "record_past", False) for layer in cache.layers):  # states recorded for draft rollback
        cache.crop(0)


def limit_drafts_to_factor(call: Call, model: PreTrainedModel, /, model_kwargs: dict[str, Any]) -> Any:
    """Draft tokens are verified in one pass, which has one factor. The drafter does not get the `ForwardContext`."""
    state: _RecomputeState | None = get_context(model_kwargs).recompute_state
    drafter = call(model_kwargs={key: value for key, value in model_kwargs.items() if key != CONTEXT_KEYWORD})
    if state is not None:
        drafter.get_candidates = functools.partial(_truncate_candidates, drafter.get_candidates, state)
    return drafter


def _truncate_candidates(
    get_candidates: Callable[..., Any], state: _RecomputeState, input_ids: torch.Tensor, **kwargs: Any
) -> Any:
    ids, logits = get_candidates(input_ids, **kwargs)
    length = int(state.length_offsets) + input_ids.shape[1]
    limits = state.encoding.settings.schedule.request_limits
    max_draft_count = min(limit for limit in limits if limit >= length) - length
    logits = logits[:, :max_draft_count] if logits is not None and max_draft_count else None
    return ids[:, : input_ids.shape[1] + max_draft_count], logits
