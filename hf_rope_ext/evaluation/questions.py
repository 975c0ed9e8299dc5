"""The user's questions about the whole text. It is prefilled once, and the cache is rolled back after each question."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from hf_rope_ext.evaluation.corpus import Corpus
from hf_rope_ext.evaluation.haystacks import create_chat_template
from hf_rope_ext.evaluation.intervals import estimate_bounded_mean, estimate_mean, estimate_proportion
from hf_rope_ext.evaluation.model_under_test import ModelUnderTest
from hf_rope_ext.evaluation.plan import QUESTIONS
from hf_rope_ext.evaluation.question_files import Question
from hf_rope_ext.evaluation.scorer import Scorer

_EXTRA_NEW_TOKENS = 64  # beyond the expected answer's length, since a reply may restate the question
_PUNCTUATION_TABLE = str.maketrans("\u2018\u2019\u02bc\u201c\u201d\u2010\u2212", "'''\"\"--")
_GROUPED_NUMBER_PATTERN = re.compile(r"(?<!\d)(?<!\d[.,])\d{1,3}(?:,\d{3})+(?!,?\d)")
# Latin, Greek and Cyrillic only, since scripts such as Chinese do not separate words.
_WORD_CHARACTER = r"[0-9a-z_\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u024f\u0300-\u052f\u1e00-\u1fff]"


class QuestionTask:
    """The first run is the baseline of the paired differences."""

    def __init__(self, corpus: Corpus, questions: Sequence[Question], chat: bool) -> None:
        self.corpus, self.questions = corpus, questions
        self.template = create_chat_template(corpus) if chat else None
        self.prefix_ids = torch.cat([self.template.prefix_ids if self.template else corpus.bos_ids, corpus.ids])
        self.token_pairs = [self._encode_question(question) for question in questions]
        self.length = len(self.prefix_ids) + _EXTRA_NEW_TOKENS + max(len(q) + len(a) for q, a in self.token_pairs)
        self.baseline: tuple[np.ndarray, np.ndarray] | None = None

    def count_tokens(self, model_under_test: ModelUnderTest) -> int:
        token_count = len(self.prefix_ids) + sum(2 * (len(q) + len(a)) + _EXTRA_NEW_TOKENS for q, a in self.token_pairs)
        return token_count if model_under_test.includes_length(self.length) else 0

    def measure(self, model_under_test: ModelUnderTest) -> dict[str, dict[str, Any]]:
        if not model_under_test.includes_length(self.length):
            return {QUESTIONS: {"lengths": []}}
        outcomes, is_reused = model_under_test.compute_once(
            QUESTIONS, self.length, lambda: self._answer_questions(model_under_test)
        )
        scores, losses = (np.array([outcome[key] for outcome in outcomes]) for key in ("score", "loss"))
        overall = {"correct": float(scores.sum()), "asked": len(scores), "accuracy": estimate_proportion(scores)}
        row = {"length": self.length, "factor": model_under_test.get_yarn_factor(self.length), "reused": is_reused}
        result: dict[str, Any] = row | {"overall": overall, "answer_loss": estimate_mean(losses), "items": outcomes}
        if self.baseline is None:
            self.baseline = scores, losses
        else:
            overall["difference"] = estimate_bounded_mean(scores - self.baseline[0], -1, 1)
            result["loss_difference"] = estimate_mean(losses - self.baseline[1])
        return {QUESTIONS: {"lengths": [result]}}

    def _encode_question(self, question: Question) -> tuple[torch.Tensor, torch.Tensor]:
        encode_text = self.corpus.encode_text
        if self.template:
            prompt_ids = torch.cat(
                [encode_text(f"\n\n{question.question}"), self.corpus.encode(self.template.separator)]
            )
            return prompt_ids, encode_text(question.answer)
        prompt = f"\n\nQuestion: {question.question}\nAnswer:"
        ids, prompt_length = encode_text(f"{prompt} {question.answer}"), len(encode_text(prompt))
        return ids[:prompt_length], ids[prompt_length:]

    def _answer_questions(self, model_under_test: ModelUnderTest) -> list[dict[str, Any]]:
        scorer, outcomes = model_under_test.create_scorer(self.length), []
        scorer.prefill(self.prefix_ids)
        for question, (prompt_ids, answer_ids) in zip(self.questions, self.token_pairs, strict=True):
            with scorer.rollback_on_exit():
                loss = float(scorer.score(torch.cat([prompt_ids, answer_ids]))[0][-len(answer_ids) :].sum())
            with scorer.rollback_on_exit():
                completion = self._generate_completion(scorer, prompt_ids, len(answer_ids) + _EXTRA_NEW_TOKENS)
            score = float(contains_answer(completion, question.answer))
            outcomes.append(question._asdict() | {"completion": completion, "score": score, "loss": loss})
        return outcomes

    def _generate_completion(self, scorer: Scorer, prompt_ids: torch.Tensor, max_new_tokens: int) -> str:
        tokenizer, token_ids, completion = self.corpus.tokenizer, [], ""
        eos_ids = {tokenizer.eos_token_id, *np.ravel(scorer.model.generation_config.eos_token_id).tolist()}
        for token_id in scorer.iter_greedy_tokens(prompt_ids, max_new_tokens):
            if token_id in eos_ids:
                break
            token_ids.append(token_id)
            completion = tokenizer.decode(token_ids)
            # Without a chat template, a model continues with questions of its own.
            if not self.template and "\nQuestion:" in completion:
                break
        return (completion if self.template else completion.partition("\nQuestion:")[0]).strip()


def contains_answer(completion: str, answer: str) -> bool:
    """Match whole words and numbers, ignoring case, spacing, quote style, thousands commas and a final period."""
    completion, answer = _normalize_answer(completion), _normalize_answer(answer)
    answer = answer.rstrip(".。") or answer
    pattern = re.escape(answer)
    if re.match(_WORD_CHARACTER, answer[0]):
        pattern = f"(?<!{_WORD_CHARACTER}){pattern}"
    if re.match(_WORD_CHARACTER, answer[-1]):
        pattern += f"(?!{_WORD_CHARACTER})"
    if answer[0].isdecimal():  # not after an integer part, a minus sign or a leading decimal point
        pattern = rf"(?<!\d[.,])(?<!(?<!{_WORD_CHARACTER})-)(?<!(?<![\w.)])\.){pattern}"
    if answer[-1].isdecimal():  # not before a nonzero fractional part
        pattern += r"(?![.,]0*[1-9])"
    return bool(re.search(pattern, completion))


def _normalize_answer(text: str) -> str:
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().translate(_PUNCTUATION_TABLE).split())
    return _GROUPED_NUMBER_PATTERN.sub(lambda match: match[0].replace(",", ""), text)
