"""`ForwardContext`: all that the plugin passes through Transformers' code, under one keyword."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from hf_rope_ext.modeling.encoding import YarnFactorIndex
from hf_rope_ext.modeling.sequence_shard import SequenceShard

CONTEXT_KEYWORD = "rope_ext_context"


class WrapperMask:
    """The `attention_mask` that a family's `mask_builder` was given. Not a tuple, which FSDP would cast."""

    def __init__(self, attention_mask: torch.Tensor | None, is_builder_bypassed: bool) -> None:
        self.attention_mask, self.is_builder_bypassed = attention_mask, is_builder_bypassed


class ForwardContext(NamedTuple):
    """Callers set the fields that they need, and the decoder sets `forward_pass` for its layers."""

    prefill_chunk_size: int | None = None
    """Run in chunks of this many tokens, and return only the last chunk's hidden states."""
    generated_token_count: int = 0
    """When a sequence is recomputed: how many of its last tokens were generated, and so must be dense."""
    is_sparse: bool = False
    """No logits of these tokens are used, so their attention may be sparse."""
    factor_index: YarnFactorIndex | None = None
    """Under `per_request`, the YaRN factor of the full sequence that these tokens are a part of."""
    is_cache_checked: bool = False
    """The caller has verified that the cache was computed with this pass's YaRN factor and weights."""
    is_padding_known: bool = False
    """Trailing pad ids are tokens, even with no `attention_mask`."""
    sequence_shard: SequenceShard | None = None
    wrapper_mask: WrapperMask | None = None
    recompute_state: Any = None
    """Passed from one step of `generate` to the next."""
    forward_pass: Any = None


_DEFAULT_CONTEXT = ForwardContext()


def get_context(kwargs: Mapping[str, Any]) -> ForwardContext:
    return kwargs.get(CONTEXT_KEYWORD, _DEFAULT_CONTEXT)  # type: ignore[no-any-return]


def update_context(kwargs: Mapping[str, Any], **changes: Any) -> dict[str, Any]:
    """Return a copy of a model's keyword arguments whose context has these `changes`."""
    return {**kwargs, CONTEXT_KEYWORD: get_context(kwargs)._replace(**changes)}
