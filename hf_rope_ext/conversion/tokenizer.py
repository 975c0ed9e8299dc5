"""Updates the tokenizer config of a converted or exported model."""

from pathlib import Path

from hf_rope_ext.conversion.source import read_json, write_json

_TOKENIZER_CONFIG_NAME = "tokenizer_config.json"
_LENGTH_KEYS = {_TOKENIZER_CONFIG_NAME: "model_max_length", "sentence_bert_config.json": "max_seq_length"}


def update_max_length(directory: Path, native_length: int, old_length: int, new_length: int) -> None:
    """Set tokenizer length limits to `new_length`, so that inputs are not truncated at the old maximum.

    A limit below `native_length` is assumed to be deliberate and is kept, except in an extended sentence-transformers
    model, which truncates every input at the limit.
    """
    min_limit = 1 if (directory / "modules.json").exists() and old_length < new_length else native_length
    for name, key in _LENGTH_KEYS.items():
        if (file := directory / name).exists():
            limit = (saved := read_json(file)).get(key) or 0
            if limit != new_length and (limit == old_length or min_limit <= limit < new_length):
                write_json(file, saved | {key: new_length})


def convert_to_transformers_4_format(directory: Path) -> None:
    """Rewrite two Transformers 5 entries that Transformers 4 fails on. Both versions read the older format."""
    if (file := directory / _TOKENIZER_CONFIG_NAME).exists():
        saved = dict(original := read_json(file))
        if saved.get("tokenizer_class") == "TokenizersBackend":
            saved["tokenizer_class"] = "PreTrainedTokenizerFast"
        if isinstance(saved.get("extra_special_tokens"), list):
            saved["additional_special_tokens"] = saved.pop("extra_special_tokens")
        if saved != original:
            write_json(file, saved)
