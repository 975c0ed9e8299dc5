"""Bit widths of cached keys and values. Does not import torch, so that the CLI can validate them early."""

import re
from typing import NamedTuple


class CacheBits(NamedTuple):
    """16/16 is the default cache, in the model's dtype. Other values describe a `CompactCache`."""

    keys: int = 16
    values: int = 16

    @classmethod
    def parse(cls, text: str | int) -> "CacheBits":
        if not (match := re.fullmatch(r"(16)(?:/(16))?|([84])(?:/([84]))?", str(text).replace(" ", ""))):
            raise ValueError(f"Invalid cache bit widths {text!r} (keys/values). Use 16, 8, 4, 8/4 or 4/8.")
        return cls(int(match[1] or match[3]), int(match[1] or match[4] or match[3]))

    @property
    def is_compact(self) -> bool:
        return self.keys < 16

    def __str__(self) -> str:
        return f"{self.keys}/{self.values}"


DEFAULT_CACHE_BITS = CacheBits()
