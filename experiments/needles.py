"""Under dual_chunk, which heads stop attending to a far needle, and which keys do they attend to instead?

Far needles are compared with needles at the same relative distances within the native length. Each haystack is
prefilled once. Its questions are then scored with some keys masked, to find which mask restores the correct answer.
"""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from experiments.result_store import Record, ResultStore, hash_text
from hf_rope_ext import describe, ops
from hf_rope_ext.evaluation.corpus import Corpus
from hf_rope_ext.evaluation.haystacks import Haystack, Needle, build_haystacks
from hf_rope_ext.evaluation.plan import NEEDLES, Plan
from hf_rope_ext.evaluation.scorer import Scorer
from hf_rope_ext.methods.dual_chunk import encoding
from hf_rope_ext.settings.names import NATIVE_LENGTH_KEY

KEY_CATEGORIES = ("wanted number", "other numbers", "wanted words", "other words", "sinks", "near text", "far text")
TARGET_NUMBER, OTHER_NUMBERS, TARGET_WORDS, OTHER_WORDS, SINKS, NEAR_TEXT, FAR_TEXT = range(len(KEY_CATEGORIES))
MASKED_CATEGORIES = {"nothing": [], "far text": [FAR_TEXT], "other needles": [OTHER_NUMBERS, OTHER_WORDS]}
DIGITS = 5  # one token per digit in SmolLM's vocabulary
_DEPTHS, _REPORTED_HEAD_COUNT, _EXTRA_DIMS = 4, 5, 16


@dataclass(frozen=True)
class Profile:
    model: str = "HuggingFaceTB/SmolLM-135M"
    dtype: str = "bfloat16"
    keys: int = 28
    haystacks: int = 2
    ratio: int = 4


PROFILE = Profile()


def run_experiment(profile: Profile, output_directory: Path, text: str) -> Path:
    store = ResultStore(output_directory, "needles", asdict(profile) | {"text": hash_text(text)})
    store.run_missing([{"arm": "dual_chunk"}], lambda arm: _measure_needles(profile, text))
    return store.path


def _measure_needles(profile: Profile, text: str) -> Record:
    rope = {"rope_type": "dual_chunk"}
    model = AutoModelForCausalLM.from_pretrained(profile.model, dtype=profile.dtype, rope_scaling=rope)
    corpus, settings = Corpus(AutoTokenizer.from_pretrained(profile.model), text), describe(model).settings
    lengths = native_length, _ = settings[NATIVE_LENGTH_KEY], profile.ratio * settings[NATIVE_LENGTH_KEY]
    plan = Plan(lengths, depths=_DEPTHS, samples=profile.haystacks * profile.keys // _DEPTHS, keys=profile.keys)
    answers: dict[tuple[int, str], list[tuple[torch.Tensor, ...]]] = {}
    for haystack in build_haystacks(NEEDLES, corpus, plan):
        scorer = Scorer(model, haystack.length)
        scorer.prefill(haystack.ids)
        for needle in haystack.needles:
            categories = categorize_keys(haystack, needle, corpus, settings)
            if _is_at_far_distance(needle, len(categories), settings):
                for name, masked_categories in MASKED_CATEGORIES.items():
                    if haystack.length > native_length or FAR_TEXT not in masked_categories:
                        answers.setdefault((haystack.length, name), []).append(
                            score_needle(scorer, needle, categories, masked_categories)
                        )

    stacked = {key: [torch.stack(column) for column in zip(*rows, strict=True)] for key, rows in answers.items()}
    attention_mass = {length: stacked[length, "nothing"][2].mean(0) for length in lengths}
    target_mass = attention_mass[native_length][..., TARGET_NUMBER]
    top_heads = torch.unravel_index(
        target_mass.flatten().argsort(descending=True)[:_REPORTED_HEAD_COUNT], target_mass.shape
    )
    return {
        "answers": [
            {"length": length, "hidden": name, "asked": len(correct), "right": int(correct.sum())}
            | {"digit_losses": _round_values(losses.mean(0))}
            for (length, name), (correct, losses, _) in stacked.items()
        ],
        "heads": [
            {
                "layer": layer,
                "head": head,
                "length": length,
                "shares": _round_values(attention_mass[length][layer, head]),
            }
            for layer, head in torch.stack(top_heads, 1).tolist()
            for length in lengths
        ],
    }


def _get_far_key_count(token_count: int, settings: Record) -> int:
    """Returns the number of leading keys that are far keys for the last of `token_count` tokens."""
    if token_count <= settings[NATIVE_LENGTH_KEY]:
        return 0
    chunk_size = settings["chunk_size"]
    return ((token_count - 1) // chunk_size - (settings["reach"] - 1) // chunk_size) * chunk_size


def _is_at_far_distance(needle: Needle, token_count: int, settings: Record) -> bool:
    if token_count > settings[NATIVE_LENGTH_KEY]:
        return needle.position < _get_far_key_count(token_count, settings)
    return settings["reach"] - settings["chunk_size"] <= token_count - needle.position < settings["reach"]


def categorize_keys(haystack: Haystack, target: Needle, corpus: Corpus, settings: Record) -> torch.Tensor:
    """Returns an index into KEY_CATEGORIES for each token of the haystack, the question and the answer."""
    categories = torch.full((len(haystack.ids) + len(target.question) + len(target.answer),), NEAR_TEXT)
    categories[: _get_far_key_count(len(categories), settings)] = FAR_TEXT
    categories[: settings["sinks"]] = SINKS
    for needle in haystack.needles:
        stop = needle.position + len(corpus.encode(f" The secret number of the {needle.key} is {needle.number}."))
        categories[needle.position : stop] = TARGET_WORDS if needle is target else OTHER_WORDS
        categories[stop - 1 - DIGITS : stop - 1] = TARGET_NUMBER if needle is target else OTHER_NUMBERS
    return categories


def score_needle(
    scorer: Scorer, needle: Needle, categories: torch.Tensor, masked_categories: list[int]
) -> tuple[torch.Tensor, ...]:
    """Returns correctness, the loss per digit, and the first digit's attention mass as (layers, heads, categories)."""
    attend, attention_mass = ops.dual_chunk_attention, []
    # Extra non-rotary dims: in q and k they lower masked keys' logits, and in v they sum attention per category.
    penalties = torch.isin(categories, torch.tensor(masked_categories))[:, None].expand(-1, _EXTRA_DIMS) * -100.0
    category_one_hot = F.one_hot(categories, _EXTRA_DIMS)

    def append_dims(x: torch.Tensor, extra: torch.Tensor) -> torch.Tensor:
        return torch.cat([x, extra.to(x).expand(*x.shape[:3], _EXTRA_DIMS)], -1)

    def attend_and_record(
        q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *args: Any, **options: Any
    ) -> torch.Tensor:
        output = attend(
            append_dims(q, torch.ones(1)), append_dims(k, penalties), append_dims(v, category_one_hot), *args, **options
        )
        attention_mass.append(output[0, :, -1 - DIGITS, -_EXTRA_DIMS:][:, : len(KEY_CATEGORIES)].float())
        return output[..., :-_EXTRA_DIMS]

    with scorer.rollback_on_exit(), mock.patch.object(encoding, "dual_chunk_attention", attend_and_record):
        losses, predictions = scorer.score(torch.cat([needle.question, needle.answer]))
    return (predictions[-len(needle.answer) :] == needle.answer).all(), losses[-DIGITS:], torch.stack(attention_mass)


def _round_values(values: torch.Tensor) -> list[float]:
    return [round(value, 4) for value in values.tolist()]
