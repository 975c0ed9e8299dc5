"""Raises `max_seq_length`, at which sentence-transformers truncates inputs, for an extended model."""

from collections.abc import Iterator
from typing import Any

from hf_rope_ext.config.fields import get_rope_parameters
from hf_rope_ext.config.history import get_history
from hf_rope_ext.config.layers import get_text_config
from hf_rope_ext.config.overrides import ROPE_KEYS
from hf_rope_ext.settings.merge import get_original_max_length
from hf_rope_ext.settings.registry import is_plugin_rope
from hf_rope_ext.utils.patching import Call, Hook


def get_hooks() -> Iterator[Hook]:
    from sentence_transformers import CrossEncoder, SentenceTransformer

    for owner in SentenceTransformer, CrossEncoder:
        yield Hook(owner, owner.__init__, _construct_model)


def _construct_model(call: Call, model: Any, /) -> None:
    call()
    arguments = call.named
    tokenizer_options = (arguments.get(key) or {} for key in ("processor_kwargs", "tokenizer_kwargs"))
    if (
        arguments.get("modules")
        or arguments.get("max_length")
        or any("model_max_length" in options for options in tokenizer_options)
    ):
        return  # the limit is explicit
    config: Any = getattr(getattr(model, "transformers_model", None), "config", None)
    if not hasattr(config, "model_type") or not is_plugin_rope(parameters := get_rope_parameters(config)):
        return
    text, overridden = get_text_config(config), (arguments.get("config_kwargs") or {}).keys() & set(ROPE_KEYS)
    # A checkpoint saved with these settings keeps its saved limit.
    original_length = get_history(text).original_max_length or (
        get_original_max_length(parameters) if overridden else None
    )
    # The original maximum may have been raised by hand in config.json.
    original_length = original_length and min(original_length, get_original_max_length(parameters) or original_length)
    if original_length and original_length < text.max_position_embeddings:
        model.max_seq_length = text.max_position_embeddings
