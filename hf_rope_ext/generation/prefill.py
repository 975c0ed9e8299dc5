"""Chunked prefill in `generate`."""

import copy
from typing import Any

from transformers import GenerationConfig, PreTrainedModel
from transformers.cache_utils import QuantizedCache

from hf_rope_ext.cache.access import CACHE_KEYWORD
from hf_rope_ext.config.families import get_family
from hf_rope_ext.generation.cache_retention import retains_cache
from hf_rope_ext.modeling.adapter_types import is_alora
from hf_rope_ext.modeling.chunking import get_default_chunk_size
from hf_rope_ext.modeling.context import update_context
from hf_rope_ext.modeling.lookup import get_active_settings, get_decoder
from hf_rope_ext.modeling.masks import has_image_blocks
from hf_rope_ext.utils.patching import Call


def run_chunked_prefill(
    call: Call, model: PreTrainedModel, /, generation_config: GenerationConfig, model_kwargs: dict[str, Any]
) -> Any:
    if (settings := get_active_settings(model)) is None:
        return call()
    chunk_size = get_prefill_chunk_size(model, generation_config, model_kwargs)
    if not (chunk_size or settings.schedule.per_request):  # upstream's chunks would each select a factor
        return call()
    unchunked_config = copy.copy(generation_config)
    unchunked_config.prefill_chunk_size = None
    return call(
        generation_config=unchunked_config, model_kwargs=update_context(model_kwargs, prefill_chunk_size=chunk_size)
    )


def get_prefill_chunk_size(
    model: PreTrainedModel, config: GenerationConfig, model_kwargs: dict[str, Any]
) -> int | None:
    """Return None if the prompt must be prefilled in one pass."""
    cache, chunk_size = model_kwargs.get(CACHE_KEYWORD), config.prefill_chunk_size
    if cache is None or not _supports_chunking(model, model_kwargs):
        return None
    if isinstance(cache, QuantizedCache) and not chunk_size:
        return None  # later chunks would attend to quantized keys, which upstream's single pass does not
    return chunk_size or get_default_chunk_size(model.device)


def _supports_chunking(model: Any, model_kwargs: dict[str, Any]) -> bool:
    """False if more than the last token's outputs are needed, or if a module needs the full prompt, as aLoRA does."""
    config = get_decoder(model).config
    return (
        model_kwargs.get("logits_to_keep") == 1
        and not has_image_blocks(config, model_kwargs)
        and not getattr(config, "ple_layer_ids", None)  # Qwen4's n-gram embeddings get the full prompt's ids
        and (not get_family(config).upstream_types_only or retains_cache(model))
        and getattr(model_kwargs.get("attention_mask"), "ndim", 2) == 2
        and not any(model_kwargs.get(key) for key in ("output_hidden_states", "output_attentions"))
        and not any(map(is_alora, getattr(model, "peft_config", {}).values()))
    )
