"""`cache_implementation="quantized"` for hybrid models, for which Transformers has no quantized cache."""

from typing import Any

from transformers import GenerationConfig, PreTrainedModel

from hf_rope_ext.cache.access import CACHE_KEYWORD
from hf_rope_ext.cache.compact import CompactCache
from hf_rope_ext.config.layers import RECURRENT, get_layer_types
from hf_rope_ext.modeling.lookup import get_active_settings
from hf_rope_ext.utils.patching import Call

_SUPPORTED_OPTIONS = {"nbits", "key_bits", "value_bits"}


def create_hybrid_quantized_cache(
    call: Call, model: PreTrainedModel, /, generation_config: GenerationConfig, model_kwargs: dict[str, Any]
) -> Any:
    is_requested = generation_config.cache_implementation == "quantized" and generation_config.use_cache is not False
    needs_compact_cache = (
        is_requested and get_active_settings(model) and RECURRENT.intersection(get_layer_types(model.config))
    )
    if not needs_compact_cache or model_kwargs.get(CACHE_KEYWORD) is not None:
        return call()
    options = generation_config.cache_config or {}
    if unknown_options := sorted(options.keys() - _SUPPORTED_OPTIONS):
        raise ValueError(
            f"For a hybrid model the quantized cache is a CompactCache, which has no {' or '.join(unknown_options)}. "
            "Set only nbits, or key_bits and value_bits, in cache_config."
        )
    bits = options.get("nbits", 8)
    model_kwargs[CACHE_KEYWORD] = CompactCache(
        model.config, options.get("key_bits", bits), options.get("value_bits", bits)
    )
    return None
