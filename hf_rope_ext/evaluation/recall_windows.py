"""Recall windows: corpus text with items inserted at evenly spaced depths, followed by one question for each item."""

import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from hf_rope_ext.evaluation.copying import PASSAGE_LENGTH, SCORED_TOKEN_COUNT, sample_passages
from hf_rope_ext.evaluation.corpus import Corpus
from hf_rope_ext.evaluation.haystacks import sample_keys

ITEM_KINDS = NEEDLE, LATEST, PASSAGE = "needles", "latest", "copied"
_MAX_ITEM_COUNTS = {NEEDLE: 64, LATEST: 24, PASSAGE: 32}
_DEFAULT_TOTAL_TOKENS = 32_768
_STATEMENT = "The special magic number for {} is: {}."
_MAX_SENTENCE_SHIFT = 32  # an insertion moves at most this many tokens to reach a sentence boundary


@dataclass(frozen=True)
class RecallItem:
    kind: str
    depth: float
    """The relative position in the text of the insertion that contains the answer, from 0 to 1."""
    position: int
    """The index of that insertion in the window."""
    answer_indices: torch.Tensor
    """The indices in the window of the question's scored tokens."""


@dataclass(frozen=True)
class RecallWindow:
    ids: torch.Tensor
    question_start: int
    text_mask: torch.Tensor
    """True at the positions that contain corpus text."""
    items: list[RecallItem]

    def score_questions(self, losses: torch.Tensor, predictions: torch.Tensor) -> list[dict[str, Any]]:
        """Return each item's outcome, given the result of `Scorer.score(ids[question_start:])`.

        Element i of `losses` and `predictions` is for `ids[question_start + 1 + i]`.
        """
        if not len(losses) == len(predictions) == (expected_count := len(self.ids) - self.question_start - 1):
            raise ValueError(
                f"losses and predictions must have {expected_count} elements, one per token after question_start; "
                f"got {len(losses)} and {len(predictions)}."
            )
        outcomes = []
        for item in self.items:
            indices = item.answer_indices - self.question_start - 1
            is_correct = predictions[indices] == self.ids[item.answer_indices]
            score = is_correct.double().mean() if item.kind == PASSAGE else is_correct.all()
            distance = int(item.answer_indices[0]) - item.position
            metadata = {"kind": item.kind, "depth": item.depth, "position": item.position, "distance": distance}
            outcomes.append(metadata | {"score": float(score), "loss": float(losses[indices].sum())})
        return outcomes


@dataclass(frozen=True)
class _ItemTokens:
    kind: str
    insertions: list[torch.Tensor]
    """In window order. The last one contains the answer."""
    question: torch.Tensor
    answer_indices: torch.Tensor
    """Relative to `question`."""

    def __len__(self) -> int:
        return sum(map(len, self.insertions)) + len(self.question)


def build_recall_windows(
    corpus: Corpus, length: int, window_count: int | None = 1, seed: int = 0
) -> list[RecallWindow]:
    """Return windows of exactly `length` tokens, from disjoint parts of `corpus`.

    A `window_count` of None means as many as total 32,768 tokens, at most 4, or fewer if the corpus is too short.
    """
    offsets = corpus.sample_offsets(length, window_count, seed)[: window_count or -(-_DEFAULT_TOTAL_TOKENS // length)]
    return [
        _build_window(corpus, offset, length, random.Random(f"{seed} {length} {index}"))
        for index, offset in enumerate(offsets)
    ]


def _build_window(corpus: Corpus, offset: int, length: int, rng: random.Random) -> RecallWindow:
    items_by_kind = _limit_items(_sample_items(corpus, rng), length)
    items = [item for kind_items in items_by_kind for item in kind_items]
    text_ids = corpus.ids[offset : offset + length - len(corpus.bos_ids) - sum(map(len, items))]
    boundaries = torch.isin(text_ids, corpus.sentence_end_ids).nonzero().flatten().numpy() + 1
    # Each kind is stratified over depth. The two values of a key are half of the text apart.
    fractions = [(index + rng.random()) / len(group) for group in items_by_kind for index in range(len(group))]
    insertions = [
        ((order + fraction) / len(item.insertions), item_index, order)
        for item_index, (item, fraction) in enumerate(zip(items, fractions, strict=True))
        for order in range(len(item.insertions))
    ]
    segments, locations, text_index = [(corpus.bos_ids, False)], {}, 0
    for depth, item_index, order in sorted(insertions):
        stop = max(text_index, _find_insertion_index(boundaries, int(depth * len(text_ids))))
        segments.append((text_ids[text_index:stop], True))
        locations[item_index], text_index = (depth, sum(len(ids) for ids, _ in segments)), stop
        segments.append((items[item_index].insertions[order], False))
    segments.append((text_ids[text_index:], True))

    question_start = position = sum(len(ids) for ids, _ in segments)
    recall_items = []
    for item_index in rng.sample(range(len(items)), len(items)):
        item = items[item_index]
        recall_items.append(RecallItem(item.kind, *locations[item_index], position + item.answer_indices))
        segments.append((item.question, False))
        position += len(item.question)
    text_mask = torch.cat([torch.full((len(ids),), is_text) for ids, is_text in segments])
    return RecallWindow(torch.cat([ids for ids, _ in segments]), question_start, text_mask, recall_items)


def _sample_items(corpus: Corpus, rng: random.Random) -> list[list[_ItemTokens]]:
    needle_count, latest_count, passage_count = _MAX_ITEM_COUNTS.values()
    keys = (key.replace(" ", "-") for key in sample_keys(needle_count + latest_count, rng))
    numbers = iter(rng.sample(range(10**6, 10**7), needle_count + 2 * latest_count))

    def create_key_item(kind: str, value_count: int) -> _ItemTokens:
        key = next(keys)
        statements = [_STATEMENT.format(key, next(numbers)) for _ in range(value_count)]
        question = corpus.encode(f"\n{statements[-1]}")
        tokens = corpus.tokenizer.batch_decode(question[:, None].tolist())
        digit_indices = [index for index, token in enumerate(tokens) if any(map(str.isdigit, token))]
        if not digit_indices:
            raise ValueError("The recall task needs a tokenizer that encodes digits. Use tasks=perplexity,copy.")
        return _ItemTokens(
            kind, [corpus.encode(f" {text}") for text in statements], question, torch.tensor(digit_indices)
        )

    passages = sample_passages(corpus.tokenizer, passage_count, np.random.default_rng(rng.getrandbits(64)))
    scored_indices = torch.arange(PASSAGE_LENGTH - SCORED_TOKEN_COUNT, PASSAGE_LENGTH)
    return [
        [create_key_item(NEEDLE, 1) for _ in range(needle_count)],
        [create_key_item(LATEST, 2) for _ in range(latest_count)],
        [_ItemTokens(PASSAGE, [passage], passage, scored_indices) for passage in passages],
    ]


def _limit_items(items_by_kind: list[list[_ItemTokens]], length: int) -> list[list[_ItemTokens]]:
    """Scale the item counts so that items and questions take about half of `length`, with at least one per kind."""
    scale = length / 2 / sum(len(item) for items in items_by_kind for item in items)
    if length < (min_length := 3 * sum(len(items[0]) for items in items_by_kind) // 2):
        raise ValueError(
            f"The recall task needs about {min_length:,} tokens or more, but length={length:,}. "
            "Increase lengths, and use a text that is at least as long."
        )
    return [items[: max(1, int(scale * len(items)))] for items in items_by_kind]


def _find_insertion_index(boundaries: np.ndarray, index: int) -> int:
    nearby = boundaries[abs(boundaries - index) <= _MAX_SENTENCE_SHIFT]
    return int(nearby[abs(nearby - index).argmin()]) if len(nearby) else index
