"""Makes a tokenizer's `model_max_length` follow the model that it is used or saved with."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hf_rope_ext.adapters.base_config import get_trained_max_length
from hf_rope_ext.adapters.record import FILE, RECORD
from hf_rope_ext.config.families import BY_MODEL_TYPE, find_family
from hf_rope_ext.config.fields import get_rope_parameters, select_full_attention_parameters
from hf_rope_ext.config.layers import get_text_config
from hf_rope_ext.config.overrides import MAX_LENGTH_KEY
from hf_rope_ext.config.tokenizer_limit import extend_tokenizer_limit
from hf_rope_ext.utils.patching import Call, Hook

# An attribute of a tokenizer whose limit a pipeline raised: the limits before and after.
_LIMITS_ATTRIBUTE = "_rope_ext_limits"


def get_pipeline_hooks() -> Iterator[Hook]:
    from transformers.pipelines.base import Pipeline

    yield Hook(Pipeline, Pipeline.__init__, _construct_pipeline)
    yield Hook(Pipeline, Pipeline.__call__, _call_pipeline)


def get_hooks() -> Iterator[Hook]:
    from transformers.tokenization_utils_base import PreTrainedTokenizerBase

    yield Hook(PreTrainedTokenizerBase, PreTrainedTokenizerBase.save_pretrained, _save_tokenizer)


def _construct_pipeline(call: Call, pipeline: Any, /) -> None:
    call()
    _update_pipeline_limit(pipeline)


def _call_pipeline(call: Call, pipeline: Any, /) -> Any:
    _update_pipeline_limit(pipeline)  # the model may have changed, or another pipeline may share the tokenizer
    return call()


def _update_pipeline_limit(pipeline: Any) -> None:
    config: Any = getattr(getattr(pipeline, "model", None), "config", None)
    parameters, max_length = None, None
    if find_family(config):
        parameters, max_length = get_rope_parameters(config), get_text_config(config).max_position_embeddings
    for owner in pipeline, getattr(pipeline, "processor", None):
        tokenizer: Any = getattr(owner, "tokenizer", None)
        if (current_limit := getattr(tokenizer, "model_max_length", None)) is None:
            continue
        original_limit, raised_limit = vars(tokenizer).pop(_LIMITS_ATTRIBUTE, (None, None))
        if current_limit != raised_limit:
            original_limit = current_limit
        limit = extend_tokenizer_limit(original_limit, getattr(tokenizer, "name_or_path", None), parameters, max_length)
        if limit != current_limit:
            tokenizer.model_max_length = limit
        if limit != original_limit:
            vars(tokenizer)[_LIMITS_ATTRIBUTE] = original_limit, limit


def _save_tokenizer(call: Call, tokenizer: Any, /, save_directory: str) -> Any:
    limit = tokenizer.model_max_length
    tokenizer.model_max_length = extend_tokenizer_limit(
        limit, tokenizer.name_or_path, *_read_saved_rope(Path(save_directory))
    )
    try:
        return call()
    finally:
        tokenizer.model_max_length = limit


def _read_saved_rope(directory: Path) -> tuple[Any, int | None]:
    """Return the `rope_parameters` and maximum length of the adapter or checkpoint in `directory`, if there is one."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):  # any program's files
        if (directory / FILE).is_file() and (record := json.loads((directory / FILE).read_bytes()).get(RECORD)):
            return record["rope_parameters"], get_trained_max_length(record)
        saved = json.loads((directory / "config.json").read_bytes())
        text = saved.get("text_config") or saved
        parameters = select_full_attention_parameters(BY_MODEL_TYPE[text["model_type"]], text["rope_parameters"])
        return parameters, text[MAX_LENGTH_KEY]
    return None, None
