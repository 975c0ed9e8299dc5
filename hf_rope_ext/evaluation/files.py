"""Decoding of text files and JSON Lines, independent of encoding and line endings."""

import json
import logging
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hf_rope_ext.utils.extras import require_extra

with require_extra("eval"):
    from bs4 import UnicodeDammit

_FALLBACK_ENCODING = "windows-1252"


class NotTextError(ValueError):
    """The file is binary, or in an unsupported encoding."""


def read_file(path: Path) -> str:
    """Return the normalized content. Leading blank lines are kept, so that line numbers match the file."""
    # A byte-order mark takes precedence over user_encodings, which are tried in order. Empty input cannot be decoded.
    decoded = UnicodeDammit(path.read_bytes() or b" ", user_encodings=["utf-8", _FALLBACK_ENCODING])
    text, encoding = decoded.unicode_markup or "", decoded.original_encoding or "utf-8"
    if decoded.contains_replacement_characters or "\0" in text or not encoding.startswith(("utf", _FALLBACK_ENCODING)):
        raise NotTextError(f"{path} is not text in UTF-8, UTF-16, UTF-32 or Windows-1252. Save it as plain UTF-8 text.")
    if encoding == _FALLBACK_ENCODING:
        logging.getLogger(__name__).warning(f"{path} is not valid UTF-8, and is read as Windows-1252.")
    return normalize_text(text)


def normalize_text(text: str) -> str:
    # A JSON escape can produce an unpaired surrogate, which tokenizers reject.
    text = re.sub(r"[\ud800-\udfff]", "\ufffd", text)
    return unicodedata.normalize("NFC", re.sub(r"\r+\n|\r", "\n", text)).replace("\ufeff", "")


def iter_json_lines(content: str, path: Path, example: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the location, as error messages print it, and the object of each non-blank line."""
    for line_number, line in enumerate(content.split("\n"), 1):  # splitlines also splits at U+2028 in a string
        if not line.strip():
            continue
        location, remedy = f"{path}, line {line_number}", f"Write one object per line, such as {example}."
        try:
            record = json.loads(line.strip(), strict=False, parse_int=str, parse_float=str)  # 3.10 stays 3.10
        except json.JSONDecodeError as error:
            raise ValueError(f"{location}: invalid JSON ({error.msg}, column {error.colno}). {remedy}") from None
        if not isinstance(record, dict):
            raise ValueError(f"{location}: the value is not a JSON object. {remedy}")
        yield location, record
