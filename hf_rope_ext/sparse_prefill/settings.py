"""Sparse prefill's settings. They are encoded in `attn_implementation`, which checkpoints do not store."""

import functools
from typing import NamedTuple

SPARSE_PREFILL = "sparse_prefill"
_EXAMPLE = f"{SPARSE_PREFILL}:threshold=0.003,rank=32,tail=2048"


class SparseSettings(NamedTuple):
    threshold: float = 0.01
    """A block is selected if one of its keys would get this fraction of one query's attention."""
    rank: int | None = None
    """The rank of the projection in which keys are scored. None means head_dim / 4."""
    tail: int = 512
    """The number of tokens at the end of a prompt that use dense attention."""


def is_sparse(backend: str | None) -> bool:
    return backend is not None and backend.startswith(SPARSE_PREFILL)


@functools.cache
def parse_sparse_settings(backend: str) -> SparseSettings:
    name, _, options = backend.partition(":")
    pairs = [[word.strip() for word in option.partition("=")[::2]] for option in options.split(",") if option.strip()]
    texts = {key: text for key, text in pairs}
    if name != SPARSE_PREFILL or len(texts) < len(pairs) or texts.keys() - set(SparseSettings._fields):
        raise ValueError(
            f"Cannot parse attn_implementation={backend!r}. Use {SPARSE_PREFILL!r}, with each of threshold, rank and "
            f"tail at most once, as in {_EXAMPLE!r}."
        )
    values: dict[str, float] = {}
    for key, text in texts.items():
        try:
            values[key] = float(text) if key == "threshold" else int(text)
        except ValueError:
            values[key] = -1
        if not (0 <= values[key] <= 1 if key == "threshold" else values[key] >= 1):
            expected = "a number from 0 to 1" if key == "threshold" else "an integer of at least 1"
            raise ValueError(f"{SPARSE_PREFILL}'s {key} is {text!r}. It must be {expected}, as in {_EXAMPLE!r}.")
    return SparseSettings(**values)  # type: ignore[arg-type]
