"""Tokenized evaluation text."""

import functools
from typing import Any

import numpy as np
import torch

from hf_rope_ext.evaluation.plan import DEFAULT_WINDOWS

_INITIAL_CHARACTER_COUNT = 4_000_000  # initial prefix length; exceeds a long novel


class Corpus:
    def __init__(self, tokenizer: Any, text: str, required_tokens: int | None = None) -> None:
        """`required_tokens` limits tokenization to a long enough prefix of `text`, to save memory."""
        self.tokenizer, character_count = tokenizer, len(text) if required_tokens is None else _INITIAL_CHARACTER_COUNT
        self.ids = self.encode_text(text[:character_count])
        while character_count < len(text) and len(self.ids) < (required_tokens or 0):
            character_count *= 2
            self.ids = self.encode_text(text[:character_count])
        adds_bos = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
        self.bos_ids = torch.tensor([tokenizer.bos_token_id] if adds_bos else [], dtype=torch.long)
        """The BOS token if the tokenizer adds one; otherwise empty."""

    def encode(self, text: str, split_special_tokens: bool = False) -> torch.Tensor:
        encoding = self.tokenizer(
            text, add_special_tokens=False, split_special_tokens=split_special_tokens, verbose=False
        )
        return torch.tensor(encoding["input_ids"], dtype=torch.long)

    def encode_text(self, text: str) -> torch.Tensor:
        """Encode user input, in which a string such as "<|im_end|>" is text and not a special token."""
        return self.encode(text, split_special_tokens=True)

    def check_token_count(self, token_count: int, purpose: str) -> None:
        if len(self.ids) < token_count:
            raise ValueError(
                f"The text has {len(self.ids):,} tokens, but {token_count:,} are needed for {purpose}. "
                "Use a longer text, or reduce lengths or windows."
            )

    def sample_offsets(self, length: int, window_count: int | None, seed: int) -> list[int]:
        """Return the offsets of disjoint windows of `length` tokens, BOS included. None means up to DEFAULT_WINDOWS."""
        text_length = length - len(self.bos_ids)
        available_count = len(self.ids) // text_length
        window_count = window_count or min(max(available_count, 1), DEFAULT_WINDOWS)
        self.check_token_count(window_count * text_length, f"windows of {window_count} × {length:,} tokens")
        return (np.random.default_rng(seed).permutation(available_count)[:window_count] * text_length).tolist()

    @functools.cached_property
    def sentence_end_ids(self) -> torch.Tensor:
        """The ids of the sentence-final tokens that occur in the corpus."""
        ids = self.ids.unique()
        token_strings = self.tokenizer.batch_decode(ids[:, None].tolist())
        return ids[torch.tensor([token.endswith((".", "!", "?", "。")) for token in token_strings])]
