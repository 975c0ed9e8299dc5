"""Retrieval prompts: numbers inserted at known depths of filler text (passkey) or corpus text (needles)."""

import functools
import random
from dataclasses import dataclass

import torch

from hf_rope_ext.evaluation.corpus import Corpus
from hf_rope_ext.evaluation.plan import NEEDLES, PASSKEY, Plan

# The filler of Mohtashami and Jaggi's passkey task (arXiv 2305.16300).
_FILLER = " The grass is green. The sky is blue. The sun is yellow. Here we go. There and back again."
_STATEMENTS = {PASSKEY: "The pass key for the {} is", NEEDLES: "The secret number of the {} is"}
_QUESTIONS = {PASSKEY: "What is the pass key for the {}?", NEEDLES: "What is the secret number of the {}?"}
_DEFAULT_KEY_COUNTS = {PASSKEY: 1, NEEDLES: 10}
_MESSAGE_PLACEHOLDER = "Haystack-And-Question"  # substituted for the user message in a chat template
_MAX_TOTAL_TOKENS = 1 << 29  # all prompts are in memory at once; this is 4 GiB of int64
# The counts are coprime, so cycling through both lists gives every pair once.
_ADJECTIVES = "amber brave calm dusty eager frozen gentle hollow iron jolly lucky misty noble orange proud quiet rusty"
_NOUNS = "anchor badger candle dolphin engine falcon guitar hammer island jacket kettle lemon magnet otter piano rocket"


@dataclass(frozen=True)
class Needle:
    key: str
    number: str
    band: int
    position: int
    question: torch.Tensor
    answer: torch.Tensor


@dataclass(frozen=True)
class Haystack:
    length: int
    """Token count of the haystack plus its longest question and answer."""
    ids: torch.Tensor
    needles: list[Needle]


@dataclass(frozen=True)
class PromptTemplate:
    """The tokens before the haystack, and the text between the question and the answer prefix."""

    prefix_ids: torch.Tensor
    separator: str


def get_prompt_vocabulary(task: str) -> str:
    """Return every word that `task` adds to a prompt, for building a small tokenizer."""
    return " ".join([_FILLER, _STATEMENTS[task].format(_ADJECTIVES), _QUESTIONS[task].format(_NOUNS), *"0123456789"])


def build_haystacks(task: str, corpus: Corpus, plan: Plan) -> list[Haystack]:
    bands, keys_per_haystack = list(range(plan.depths)) * plan.samples, plan.keys or _DEFAULT_KEY_COUNTS[task]
    if (token_count := -(-len(bands) // keys_per_haystack) * sum(plan.lengths)) > _MAX_TOTAL_TOKENS:
        raise ValueError(
            f"The {task} prompts total {token_count:,} tokens, above the limit of {_MAX_TOTAL_TOKENS:,}. "
            "Reduce samples or increase keys."
        )
    if task == NEEDLES:
        corpus.check_token_count(plan.max_length, "the longest haystack")
    else:
        corpus = Corpus(corpus.tokenizer, _FILLER)
        corpus.ids = corpus.ids.repeat(plan.max_length // len(corpus.ids) + 1)
    build_haystack = functools.partial(
        _build_haystack,
        task,
        corpus,
        create_chat_template(corpus) if plan.chat else PromptTemplate(corpus.bos_ids, " "),
    )
    return [
        # Each haystack has its own seed, so it does not depend on the other lengths or tasks in the plan.
        build_haystack(
            length, bands[i : i + keys_per_haystack], plan.depths, random.Random(f"{plan.seed} {length} {i}")
        )
        for length in plan.lengths
        for i in range(0, len(bands), keys_per_haystack)
    ]


def create_chat_template(corpus: Corpus) -> PromptTemplate:
    if not corpus.tokenizer.chat_template:
        raise ValueError(
            "chat=True, but the tokenizer has no chat template. Remove --chat, or use an instruction-tuned model."
        )
    # Disable thinking where the template supports it, since the first tokens of the reply are scored.
    chat = corpus.tokenizer.apply_chat_template(
        [{"role": "user", "content": _MESSAGE_PLACEHOLDER}],
        tokenize=False,
        add_generation_prompt=True,
        enable_thinking=False,
    )
    if chat.count(_MESSAGE_PLACEHOLDER) != 1:
        raise ValueError(
            "chat=True, but the chat template does not render the user message exactly once, unmodified. Remove --chat."
        )
    prefix, suffix = chat.split(_MESSAGE_PLACEHOLDER)
    return PromptTemplate(corpus.encode(prefix), suffix)


def sample_keys(key_count: int, rng: random.Random) -> list[str]:
    adjectives, nouns = (rng.sample(words, len(words)) for words in (_ADJECTIVES.split(), _NOUNS.split()))
    if key_count > len(adjectives) * len(nouns):
        raise ValueError(f"keys must be at most {len(adjectives) * len(nouns)}, got {key_count}.")
    return [f"{adjectives[index % len(adjectives)]} {nouns[index % len(nouns)]}" for index in range(key_count)]


def _build_haystack(
    task: str, corpus: Corpus, template: PromptTemplate, length: int, bands: list[int], depths: int, rng: random.Random
) -> Haystack:
    keys = sample_keys(len(bands), rng)
    numbers = [str(number) for number in rng.sample(range(10_000, 100_000), len(bands))]
    statement_ids, question_answer_pairs = [], []
    for key, number in zip(keys, numbers, strict=True):
        statement = _STATEMENTS[task].format(key)
        statement_ids.append(corpus.encode(f" {statement} {number}."))
        prompt = f"\n\n{_QUESTIONS[task].format(key)}{template.separator}{statement}"
        full_ids, prompt_length = corpus.encode(f"{prompt} {number}"), len(corpus.encode(prompt))
        question_answer_pairs.append((full_ids[:prompt_length], full_ids[prompt_length:]))

    reserved_length = (
        len(template.prefix_ids)
        + sum(map(len, statement_ids))
        + max(len(question) + len(answer) for question, answer in question_answer_pairs)
    )
    filler_length = length - reserved_length
    if filler_length < depths:
        raise ValueError(
            f"A {task} prompt with {len(keys)} keys needs at least {reserved_length + depths:,} tokens, "
            f"but length={length:,}. Increase lengths or reduce keys."
        )
    offset = rng.randrange(len(corpus.ids) - filler_length + 1)
    filler_ids = corpus.ids[offset : offset + filler_length]
    sentence_boundaries = torch.isin(filler_ids, corpus.sentence_end_ids).nonzero().flatten() + 1
    insertion_indices = [
        _sample_insertion_index(
            sentence_boundaries, filler_length * band // depths, filler_length * (band + 1) // depths, rng
        )
        for band in bands
    ]

    segments, needles, previous_index = [template.prefix_ids], [], 0
    for insertion_index, index in sorted(zip(insertion_indices, range(len(insertion_indices)), strict=True)):
        segments.append(filler_ids[previous_index:insertion_index])
        needles.append(
            Needle(keys[index], numbers[index], bands[index], sum(map(len, segments)), *question_answer_pairs[index])
        )
        segments.append(statement_ids[index])
        previous_index = insertion_index
    return Haystack(length, torch.cat([*segments, filler_ids[previous_index:]]), needles)


def _sample_insertion_index(sentence_boundaries: torch.Tensor, start: int, stop: int, rng: random.Random) -> int:
    """Sample an insertion index in [start, stop), at a sentence boundary if the range has one."""
    return rng.choice(
        sentence_boundaries[(sentence_boundaries >= start) & (sentence_boundaries < stop)].tolist()
        or range(start, stop)
    )
