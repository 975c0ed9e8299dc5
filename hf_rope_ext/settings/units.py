"""Parses token counts such as 16k."""

import re
from decimal import Decimal

from hf_rope_ext.settings.values import MAX_POSITION

_LENGTH_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20}


def parse_length(text: str) -> int:
    # A leading zero is rejected: it is the remainder of a number with a thousands separator, as in 8,000.
    if match := re.fullmatch(r"([1-9]\d*(?:\.\d+)?|0\.\d+)([km]?)", text.strip().lower()):
        token_count = Decimal(match[1]) * _LENGTH_UNITS[match[2]]
        if token_count > MAX_POSITION:
            raise ValueError(f"Length {text!r} is more than {MAX_POSITION:,} tokens, the maximum exact position.")
        if token_count == int(token_count):
            return int(token_count)
    raise ValueError(f"{text!r} is not a valid length. Use an integer of at least 1 without separators: 512, 4k or 1M.")
