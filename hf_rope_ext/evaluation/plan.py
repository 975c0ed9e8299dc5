"""Evaluation parameters, validated before any model is loaded."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, ClassVar, Self

from hf_rope_ext.settings.units import parse_length

TASKS = ("recall", "questions", "perplexity", "copy", "passkey", "needles")
RECALL, QUESTIONS, PERPLEXITY, COPY, PASSKEY, NEEDLES = TASKS

DEFAULT_LENGTHS = ("1x", "2x", "4x")
DEFAULT_WINDOWS = 4
# Scored tokens use dense attention, so with sparse prefill most of a window is prefilled without scoring.
DEFAULT_SPARSE_SCORED_TOKENS = 2048
DENSE = "dense"


@dataclass(frozen=True)
class Plan:
    MIN_LENGTH: ClassVar[int] = 16

    lengths: Sequence[Any] = DEFAULT_LENGTHS
    """Token counts, or strings such as "16k" and "2x", a multiple of the native length. Of the default lengths, those
    that exceed the text or the memory are skipped. Perplexity and copy use windows of the maximum."""
    tasks: Sequence[str] = (RECALL,)
    windows: int | None = None
    """Number of text windows for recall, perplexity and copy. Defaults to at most 4."""
    depths: int = 5
    """Number of equal depth ranges in a haystack."""
    samples: int = 4
    """Number of questions per length and depth."""
    keys: int | None = None
    """Maximum needles per haystack; they share one prefill. Defaults to 1 for passkey and 10 for needles."""
    seed: int = 0
    passages: int | None = None
    """Number of copy passages per window. Defaults to one per 256 tokens, up to 32."""
    chat: bool = False
    """Whether to apply the tokenizer's chat template to passkey, needles and questions prompts."""
    scored: int | None = None
    """Number of tokens before each length that perplexity scores. Defaults to all, or 2,048 with sparse prefill."""

    def __post_init__(self) -> None:
        for name in "lengths", "tasks":
            if isinstance(value := getattr(self, name), str | int):
                object.__setattr__(self, name, (value,))
        if not self.tasks or set(self.tasks) - set(TASKS):
            raise ValueError(f"tasks must be a non-empty subset of {', '.join(TASKS)}; got {list(self.tasks)}.")
        lengths = [_parse_length(length) if isinstance(length, str) else length for length in self.lengths]
        token_counts = sorted({length for length in lengths if not isinstance(length, str)})
        if not lengths or min(token_counts, default=self.MIN_LENGTH) < self.MIN_LENGTH:
            raise ValueError(f"lengths must be at least {self.MIN_LENGTH} tokens, got {lengths}.")
        for name, minimum in {
            "windows": 1,
            "depths": 1,
            "samples": 1,
            "keys": 1,
            "seed": 0,
            "passages": 1,
            "scored": 1,
        }.items():
            if (value := getattr(self, name)) is not None and value < minimum:
                raise ValueError(f"{name} must be at least {minimum}, got {value}.")
        object.__setattr__(self, "lengths", (*token_counts, *(value for value in lengths if isinstance(value, str))))
        object.__setattr__(self, "tasks", tuple(dict.fromkeys(self.tasks)))

    def resolve_lengths(self, native_length: int) -> Self:
        """Return a plan whose lengths are all token counts."""
        lengths = [
            int(Decimal(value[:-1]) * native_length) if isinstance(value, str) else value for value in self.lengths
        ]
        return dataclasses.replace(self, lengths=lengths)

    def get_range_stops(self, native_length: int | None) -> list[int]:
        """Return the ends of the reported ranges: the lengths, and `native_length` if it is below the maximum."""
        return sorted({*self.lengths, min(native_length or self.max_length, self.max_length)})

    @property
    def max_length(self) -> int:
        return self.lengths[-1]

    @property
    def needs_text(self) -> bool:
        return set(self.tasks) != {PASSKEY}


def split_at_native_length(length: int, native_length: int) -> list[tuple[int, int]]:
    return [(0, native_length), (native_length, length)] if native_length < length else [(0, length)]


def _parse_length(text: str) -> int | str:
    """Return a token count, or a multiple of the native length in the form "2x"."""
    text = text.strip().lower().replace("×", "x")
    if not text.endswith("x"):
        return parse_length(text)
    if not re.fullmatch(r"\d{1,6}(\.\d+)?x", text) or not float(text[:-1]):
        raise ValueError(f"{text!r} is not a valid length. Use a positive multiple of the native length: 2x or 1.5x.")
    return text
