"""Selects between the plugin's attention and the external backend that `attn_implementation` names."""

from collections.abc import Container
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hf_rope_ext.cache.access import CACHE_KEYWORD
from hf_rope_ext.cache.compact import CompactCache
from hf_rope_ext.config.families import get_family
from hf_rope_ext.modeling.partial_rotary import needs_partial_rotary
from hf_rope_ext.modeling.types import Decoder
from hf_rope_ext.settings.resolved import Settings
from hf_rope_ext.sparse_prefill.settings import SPARSE_PREFILL, is_sparse

# The plugin's attention returns the same results as these, faster and in less memory.
_REPLACEABLE_BACKENDS = (None, "sdpa", "eager")


def get_replaced_backends(config: PreTrainedConfig, settings: Settings) -> Container[str | None] | None:
    """Return the replaced backends, or None for all. Layers call any other directly, as flash attention requires."""
    if settings.replaces_attention or needs_partial_rotary(config, settings):
        return None
    return () if get_family(config).indexer else _REPLACEABLE_BACKENDS


def uses_external_backend(decoder: Decoder, kwargs: dict[str, Any]) -> bool:
    """Whether this call needs the external backend. Raise ValueError if it does and the settings cannot use one."""
    config, settings = decoder.config, decoder.rotary_emb.settings
    backend_name = config._attn_implementation or "eager"
    if backend_name.startswith("paged") or "Paged" in type(kwargs.get(CACHE_KEYWORD)).__name__:
        raise create_paging_error(settings)
    unsupported_reason = _get_unsupported_reason(decoder, backend_name, kwargs)
    if unsupported_reason is not None and (settings.replaces_attention or is_sparse(backend_name)):
        feature = settings.rope_type if settings.replaces_attention else SPARSE_PREFILL
        raise ValueError(f"{feature} uses its own tiled attention, which does not support {unsupported_reason}.")
    if is_sparse(backend_name):
        check_supports_sparse_prefill(config, settings)
    replaced_backends = None if is_sparse(backend_name) else get_replaced_backends(config, settings)
    if unsupported_reason is None and replaced_backends is not None and backend_name not in replaced_backends:
        unsupported_reason = f"attn_implementation={backend_name!r}. Load the model with 'sdpa'"
    if isinstance(cache := kwargs.get(CACHE_KEYWORD), CompactCache):
        cache.prepare_forward(config, settings, unsupported_reason)
        cache.select_key_bits(decoder)
    return unsupported_reason is not None


def check_supports_sparse_prefill(config: PreTrainedConfig, settings: Settings) -> None:
    if settings.method and (reason := settings.method.sparse_prefill_unsupported_reason):
        raise ValueError(
            f"{SPARSE_PREFILL} does not support {settings.rope_type}: {reason}. Use attn_implementation='sdpa', or "
            "another rope type."
        )
    if get_family(config).indexer:
        raise ValueError(
            f"{get_family(config).name} has an indexer that already selects each query's keys, so {SPARSE_PREFILL} "
            "has none to skip. Use attn_implementation='sdpa'."
        )


def create_paging_error(settings: Settings) -> ValueError:
    return ValueError(
        f"{settings.rope_type} does not support the paged cache of generate_batch and continuous batching. Use "
        "generate, or serve the model with vLLM."
    )


def _get_unsupported_reason(decoder: Decoder, backend_name: str, kwargs: dict[str, Any]) -> str | None:
    config, mask = decoder.config, kwargs.get("attention_mask")
    if mask is not None and not (torch.is_tensor(mask) and mask.ndim == 2):
        return "a prepared or 4D attention_mask. Pass a 2D mask for padding, and restart position_ids to pack documents"
    if kwargs.get("output_attentions", config.output_attentions):
        return "output_attentions. Set it to False; ops.reference_logits gives dense scores for short inputs"
    if decoder.training and getattr(config, "attention_dropout", None):
        return f"attention_dropout={config.attention_dropout}. Load the model with attention_dropout=0"
    if kwargs.get("is_causal") is False or not getattr(config, "is_causal", True):
        return "is_causal=False, since negative relative distances are undefined. Use causal attention"
    if backend_name == "eager" or is_sparse(backend_name):
        return None
    if not getattr(ALL_ATTENTION_FUNCTIONS[backend_name], "__module__", "").startswith("transformers."):
        return f"the attention function that other code registered as {backend_name!r}. Use the stock 'sdpa'"
    return None
