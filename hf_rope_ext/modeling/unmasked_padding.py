"""Right-padded sequences with no `attention_mask`, as lm-eval passes them.

A causal model needs no mask for these, but `per_request` would include the padding in the sequence length.
"""

from collections.abc import Callable
from typing import Any

import torch

from hf_rope_ext.cache.access import CACHE_KEYWORD
from hf_rope_ext.modeling.batch import BatchMetadata
from hf_rope_ext.modeling.context import get_context
from hf_rope_ext.modeling.types import Decoder
from hf_rope_ext.utils.checks import require_all

# Each of these specifies where the sequences end.
_BOUNDARY_KEYWORDS = ("attention_mask", "cu_seq_lens_q", "seq_idx")


def infer_padding_mask(decoder: Decoder, kwargs: dict[str, Any]) -> torch.Tensor | None:
    """Return a mask if trailing pad tokens would increase the YaRN factor of any sequence."""
    encoding = decoder.rotary_emb
    if (
        len(encoding.frequencies) == 1
        or decoder.training
        or any(kwargs.get(key) is not None for key in _BOUNDARY_KEYWORDS)
    ):
        return None
    if (context := get_context(kwargs)).is_padding_known or context.factor_index is not None:
        return None
    batch = BatchMetadata(decoder, kwargs)
    if batch.token_count <= encoding.settings.schedule.request_limits[0] or batch.device.type == "meta":
        return None
    pad_ids = torch.tensor([0, decoder.config.pad_token_id or 0], device=batch.device)
    if (ids := kwargs.get("input_ids")) is not None:
        is_padding = torch.isin(ids, pad_ids)
    else:
        embeds = kwargs["inputs_embeds"]
        zero_embedding, pad_embedding = decoder.get_input_embeddings()(pad_ids).to(embeds)
        is_padding = (embeds == zero_embedding).all(-1) | (embeds == pad_embedding).all(-1)
    padding_mask = (~is_padding).flip(1).cummax(1).values.flip(1)
    lengths = padding_mask.sum(1)
    max_length, padded_index = lengths.max(), encoding.get_factor_index(lengths.new_tensor(batch.token_count))
    # Input that consists only of pad ids has no tokens whose factor they could change.
    may_be_padded = (max_length > 0) & (batch.past_length == 0)
    if batch.positions is not None:
        may_be_padded = may_be_padded & (batch.positions == batch.cache_positions).all()
    require_all(
        ~may_be_padded | (encoding.get_factor_index(max_length) == padded_index),
        "Under per_request, this input needs an attention_mask: its longest sequence ends in token 0 or pad_token_id, "
        "and its YaRN factor depends on whether those are padding. Pass a mask of ones if they are real tokens.",
    )
    changes_factor = may_be_padded & (encoding.get_factor_index(lengths) != padded_index).any()
    if torch.compiler.is_compiling():
        require_all(
            ~changes_factor, "Under per_request, a compiled model needs an attention_mask for right-padded sequences."
        )
        return None
    return padding_mask if changes_factor else None


def run_two_passes(run_pass: Callable[..., Any], kwargs: dict[str, Any], padding_mask: torch.Tensor) -> Any:
    """The pad ids may be real tokens, so their outputs, and the cache, come from an unmasked pass."""
    masked_output = run_pass(**kwargs | {"attention_mask": padding_mask, CACHE_KEYWORD: None, "use_cache": False})
    full_output = run_pass(**kwargs)

    def merge_states(masked_states: torch.Tensor, full_states: torch.Tensor) -> torch.Tensor:
        return torch.where(padding_mask.to(full_states.device)[..., None], masked_states, full_states)

    if isinstance(full_output, tuple):
        return merge_states(masked_output[0], full_output[0]), *full_output[1:]
    full_output.last_hidden_state = merge_states(masked_output.last_hidden_state, full_output.last_hidden_state)
    if full_output.hidden_states:
        full_output.hidden_states = tuple(map(merge_states, masked_output.hidden_states, full_output.hidden_states))
    return full_output
