"""The chunked prefill loop that `generate`, `Reader` and `eval` share."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from hf_rope_ext.cache.access import CACHE_KEYWORD, get_past_length
from hf_rope_ext.config.fields import get_head_dim
from hf_rope_ext.modeling.batch import BatchMetadata, get_input_name
from hf_rope_ext.modeling.context import get_context, update_context
from hf_rope_ext.modeling.encoding import PositionEncoding
from hf_rope_ext.modeling.types import Decoder
from hf_rope_ext.modeling.yarn_factors import select_yarn_factors
from hf_rope_ext.sparse_prefill.plan import get_min_sparse_keys
from hf_rope_ext.sparse_prefill.settings import SPARSE_PREFILL, is_sparse, parse_sparse_settings

_CPU_CHUNK_SIZE, _ACCELERATOR_CHUNK_SIZE = 2048, 8192


class PrefillChunk(NamedTuple):
    token_slice: slice
    is_sparse: bool = False


def get_default_chunk_size(device: torch.device) -> int:
    return _CPU_CHUNK_SIZE if device.type == "cpu" else _ACCELERATOR_CHUNK_SIZE


def plan_chunks(
    decoder: Decoder, inputs: dict[str, Any], chunk_size: int, needs_all_logits: bool = False
) -> list[PrefillChunk]:
    """Split the tokens in a decoder's keyword arguments, which follow those in its cache.

    Sparse chunks are counted back from the end, so that a left-padded sequence is split as it is alone.
    """
    token_inputs = inputs[get_input_name(inputs)]
    token_count, dense_start, chunks = token_inputs.shape[1], 0, []
    if _uses_sparse_prefill(decoder) and not needs_all_logits:
        config, mask = decoder.config, inputs.get("attention_mask")
        past_length = int(get_past_length(inputs[CACHE_KEYWORD], config))
        dense_tail_length = (
            get_context(inputs).generated_token_count + parse_sparse_settings(config._attn_implementation).tail
        )
        min_key_count = get_min_sparse_keys(token_inputs.device, config.num_attention_heads * get_head_dim(config))
        if token_count > dense_tail_length and past_length + token_count - dense_tail_length >= min_key_count:
            check_sparse_padding(decoder, None if mask is None else mask[:, past_length : past_length + token_count])
            dense_start = token_count - dense_tail_length
            stops = range(dense_start, 0, -chunk_size)[::-1]
            chunks = [PrefillChunk(slice(max(0, stop - chunk_size), stop), is_sparse=True) for stop in stops]
    starts = range(dense_start, token_count, chunk_size)
    return chunks + [PrefillChunk(slice(start, min(start + chunk_size, token_count))) for start in starts]


def run_chunks(
    forward: Callable[..., Any], decoder: Decoder, inputs: dict[str, Any], chunks: list[PrefillChunk]
) -> Iterator[tuple[slice, Any]]:
    """Yield each chunk's token slice and output. `forward` is `decoder`, or a wrapper, and takes `inputs`."""
    encoding, context = decoder._modules.get("rotary_emb"), get_context(inputs)
    past_length = int(get_past_length(inputs[CACHE_KEYWORD], decoder.config))
    if (
        isinstance(encoding, PositionEncoding)
        and encoding.settings.schedule.per_request
        and context.factor_index is None
    ):
        inputs = update_context(inputs, factor_index=select_yarn_factors(encoding, BatchMetadata(decoder, inputs)))
    for token_slice, is_sparse_chunk in chunks:
        chunk_inputs = slice_inputs(inputs, token_slice)
        if inputs.get("attention_mask") is not None:
            chunk_inputs["attention_mask"] = inputs["attention_mask"][:, : past_length + token_slice.stop]
        if isinstance(encoding, PositionEncoding):
            is_cache_checked = context.is_cache_checked or token_slice.start > 0
            chunk_inputs = update_context(chunk_inputs, is_sparse=is_sparse_chunk, is_cache_checked=is_cache_checked)
        yield token_slice, forward(**chunk_inputs)


def slice_inputs(inputs: dict[str, Any], token_slice: slice | torch.Tensor) -> dict[str, Any]:
    """Return a decoder's keyword arguments for some of the tokens. `attention_mask` is not sliced."""
    name = get_input_name(inputs)
    sliced = inputs | {name: inputs[name][:, token_slice]}
    if inputs.get("position_ids") is not None:
        sliced["position_ids"] = inputs["position_ids"][..., token_slice]
    if (features := inputs.get("deepstack_visual_embeds")) is not None:  # Qwen3-VL's, one row for each visual token
        is_visual = inputs["visual_pos_masks"]
        feature_indices = (is_visual.flatten().cumsum(0).view_as(is_visual) - 1)[:, token_slice][
            is_visual[:, token_slice]
        ]
        sliced["visual_pos_masks"] = is_visual[:, token_slice]
        sliced["deepstack_visual_embeds"] = [feature[feature_indices.to(feature.device)] for feature in features]
    return sliced


def check_sparse_padding(decoder: Decoder, mask: torch.Tensor | None) -> None:
    """`mask` covers the tokens that are about to be prefilled."""
    if mask is not None and _uses_sparse_prefill(decoder) and (mask[:, :-1].bool() & ~mask[:, 1:].bool()).any():
        raise ValueError(
            f"attention_mask has padding after some tokens, as with padding on the right or between turns, so "
            f"{SPARSE_PREFILL} would not compute a sequence as it does alone. Pass each full sequence with "
            "padding_side='left' and no cache, pass one sequence at a time, or use attn_implementation='sdpa'."
        )


def _uses_sparse_prefill(decoder: Decoder) -> bool:
    """A trainer scores samples with dense attention, so they must be sampled with it too."""
    encoding = decoder._modules.get("rotary_emb")
    if not (isinstance(encoding, PositionEncoding) and is_sparse(decoder.config._attn_implementation)):
        return False
    return not (decoder.training or encoding.on_policy)
