"""Packed documents: detects their boundaries, and rejects inputs that would leak information between them."""

import functools
import importlib.util
from typing import Any

import torch

from hf_rope_ext.cache.access import CACHE_KEYWORD
from hf_rope_ext.config.families import get_family
from hf_rope_ext.config.layers import RECURRENT, get_layer_types
from hf_rope_ext.modeling.batch import BatchMetadata
from hf_rope_ext.modeling.context import get_context
from hf_rope_ext.modeling.types import Decoder
from hf_rope_ext.utils.checks import require_all

_PACKING_ERROR_PREFIX = "This batch packs several documents into one sequence (by position_ids or boundaries), but "
# The DeltaNet functions that need the boundaries, and the package from which Transformers imports each.
_DELTANET_KERNELS = {"chunk_gated_delta_rule": "fla", "causal_conv1d_fn": "causal_conv1d"}


def find_document_starts(
    decoder: Decoder, batch: BatchMetadata, kwargs: dict[str, Any], uses_external_backend: bool
) -> torch.Tensor | None:
    """Return (batch, tokens), true at the start of each document but a sequence's first. None if nothing is packed."""
    if batch.token_count == 1 or batch.device.type == "meta" or batch.has_prepared_mask:
        return None
    upstream_starts, starts = _find_upstream_starts(decoder, batch, kwargs), _get_explicit_starts(batch, kwargs)
    if upstream_starts is not None:
        starts = upstream_starts if starts is None else upstream_starts | starts
    if starts is None or not (torch.compiler.is_compiling() or starts.any()):
        return None

    if torch.is_tensor(batch.past_length) or batch.past_length:
        require_all(
            ~starts | (batch.past_length == 0),
            _PACKING_ERROR_PREFIX + "it continues a cache. Use one sequence per document.",
        )
    has_boundaries = kwargs.get("cu_seq_lens_q") is not None and kwargs.get("seq_idx") is not None
    family, layer_types = get_family(decoder.config), set(get_layer_types(decoder.config))
    if family.indexer or (layer_types & RECURRENT and not family.supports_packing):
        require_all(
            ~starts,
            _PACKING_ERROR_PREFIX
            + f"the recurrent or convolutional layers of {family.name} would carry one document into the next. "
            "Disable packing and padding_free. For a single document with gaps in position_ids, pass an "
            "attention_mask.",
        )
    elif layer_types & RECURRENT and not (has_boundaries and _has_varlen_deltanet_kernels(decoder, batch.device)):
        require_all(
            ~starts,
            _PACKING_ERROR_PREFIX
            + "the DeltaNet layers would carry one document's state into the next. Disable packing and "
            "padding_free, or run on CUDA with flash-linear-attention and causal-conv1d (or use_kernels=True) and "
            "pass cu_seq_lens_q and seq_idx, as DataCollatorWithFlattening(return_flash_attn_kwargs=True, "
            "return_seq_idx=True) does. For a single document with gaps in position_ids, pass an attention_mask.",
        )
    if uses_external_backend:
        require_all(
            ~starts if upstream_starts is None else starts == upstream_starts,
            _PACKING_ERROR_PREFIX
            + f"attn_implementation={decoder.config._attn_implementation!r} would attend across documents. Pass "
            "use_cache=False, 2D position_ids and no attention_mask, and for flash attention a batch size of 1.",
        )
    return starts


def _find_upstream_starts(decoder: Decoder, batch: BatchMetadata, kwargs: dict[str, Any]) -> torch.Tensor | None:
    """Apply upstream's detection rules, which differ between flash attention and the backends that take a mask."""
    config, positions = decoder.config, batch.text_positions
    if "flash" in (config._attn_implementation or ""):
        if batch.mask is not None:
            return None
        if kwargs.get("cu_seq_lens_q") is not None:
            return _get_explicit_starts(batch, {"cu_seq_lens_q": kwargs["cu_seq_lens_q"]})
        if positions is None or batch.size > 1:
            return None
        return (positions == positions.min()) & (torch.arange(batch.token_count, device=batch.device) > 0)
    use_cache = config.use_cache if kwargs.get("use_cache") is None else kwargs["use_cache"]
    creates_cache = use_cache and not (decoder.training and decoder.gradient_checkpointing)
    # A wrapper that builds the masks does so before the decoder has created a cache.
    has_cache = kwargs.get(CACHE_KEYWORD) is not None or (creates_cache and get_context(kwargs).wrapper_mask is None)
    if positions is None or kwargs.get("attention_mask") is not None:
        return None
    if has_cache:
        if decoder.training and all(kwargs.get(key) is None for key in (CACHE_KEYWORD, "cu_seq_lens_q", "seq_idx")):
            require_all(
                positions[:, 1:] != 0,
                _PACKING_ERROR_PREFIX
                + "with use_cache=True Transformers trains on them as one document. Pass use_cache=False.",
            )
        return None
    return (positions.diff(prepend=positions[:, :1] - 1) != 1).expand(batch.size, -1)


def _get_explicit_starts(batch: BatchMetadata, kwargs: dict[str, Any]) -> torch.Tensor | None:
    """Return the starts that `cu_seq_lens_q` or `seq_idx` specifies. Padding does not count as a document."""
    cu_seq_lens, seq_idx = kwargs.get("cu_seq_lens_q"), kwargs.get("seq_idx")
    if cu_seq_lens is None and seq_idx is None:
        return None
    slots = torch.arange(batch.token_count, device=batch.device).expand(batch.size, -1)
    is_unmasked = torch.ones_like(slots, dtype=torch.bool) if batch.mask is None else batch.new_token_mask
    # The index of the previous unmasked token, or −1.
    previous_index = slots.masked_fill(~is_unmasked, -1).cummax(-1).values.roll(1, -1).masked_fill(slots == 0, -1)
    starts = (
        torch.zeros_like(is_unmasked) if seq_idx is None else seq_idx != seq_idx.gather(1, previous_index.clamp_min(0))
    )
    if cu_seq_lens is not None and batch.mask is None:
        is_boundary = torch.zeros(slots.numel() + 1, dtype=torch.bool, device=batch.device)
        starts = starts | is_boundary.index_fill(0, cu_seq_lens.long(), True)[:-1].view(slots.shape)
    return starts & is_unmasked & (previous_index >= 0)


def _has_varlen_deltanet_kernels(decoder: Decoder, device: torch.device) -> bool:
    # `use_kernels=True` sets `forward` on a layer's copy of each function to a kernel from the Hub.
    functions = (getattr(getattr(layer, "linear_attn", None), "_kernel_funcs", {}) for layer in decoder.layers)
    hub_kernel_names = [
        name for name, function in next(filter(None, functions), {}).items() if "forward" in vars(function)
    ]
    return all(
        name in hub_kernel_names or (device.type == "cuda" and _is_installed(package))
        for name, package in _DELTANET_KERNELS.items()
    )


@torch.compiler.assume_constant_result
@functools.cache
def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None
