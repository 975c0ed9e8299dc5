"""Text windows. Perplexity and the copy task share one forward pass over each."""

import itertools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from hf_rope_ext.evaluation.copying import CopyTask
from hf_rope_ext.evaluation.corpus import Corpus
from hf_rope_ext.evaluation.model_under_test import ModelUnderTest
from hf_rope_ext.evaluation.perplexity import Perplexity
from hf_rope_ext.evaluation.plan import COPY, PERPLEXITY, Plan


class WindowTasks:
    """Non-overlapping windows, sampled from the corpus once and reused for every model."""

    def __init__(self, corpus: Corpus, plan: Plan, native_length: int | None = None) -> None:
        range_stops = plan.get_range_stops(native_length)
        window_length = plan.max_length - len(corpus.bos_ids)
        self.offsets = corpus.sample_offsets(plan.max_length, plan.windows, plan.seed)
        self.ids = torch.stack(
            [torch.cat([corpus.bos_ids, corpus.ids[offset : offset + window_length]]) for offset in self.offsets]
        )
        self.plan = plan
        self.copy_task = CopyTask(self.ids, corpus, plan, range_stops) if COPY in plan.tasks else None
        text_mask = self.copy_task.text_mask.numpy() if self.copy_task else np.ones(plan.max_length, bool)
        self.score_starts = dict.fromkeys(plan.lengths, 1)
        if plan.scored:
            for previous_length, length in itertools.pairwise([0, *plan.lengths]):
                end = min(length, int(self.copy_task.repeat_starts.min())) if self.copy_task else length
                self.score_starts[length] = start = max(1, min(end, max(previous_length, end - plan.scored)))
                text_mask = text_mask & ~(
                    (previous_length <= np.arange(plan.max_length)) & (np.arange(plan.max_length) < start)
                )
        self.perplexity = Perplexity(plan, text_mask, range_stops) if PERPLEXITY in plan.tasks else None

    def count_tokens(self, model_under_test: ModelUnderTest) -> int:
        return len(self.ids) * sum(self._get_pass_lengths(model_under_test))

    def measure(self, model_under_test: ModelUnderTest) -> dict[str, dict[str, Any]]:
        losses, is_correct = self._score(model_under_test, self.plan.max_length)
        for length in self._get_pass_lengths(model_under_test)[1:]:
            losses[:, : length - 1] = self._score(model_under_test, length)[0]
        factors = {length: model_under_test.get_yarn_factor(length) for length in self.plan.lengths}
        results = {}
        if self.perplexity:
            results[PERPLEXITY] = self.perplexity.summarize(losses.double().numpy(), factors)
        if self.copy_task:
            results[COPY] = {"factor": factors[self.plan.max_length]} | self.copy_task.summarize(is_correct)
        return {task: {"window_offsets": self.offsets} | result for task, result in results.items()}

    def _get_pass_lengths(self, model_under_test: ModelUnderTest) -> list[int]:
        """Return the lengths to run, descending. Without `plan.scored`, lengths with one YaRN factor share a pass."""
        lengths = self.plan.lengths if self.perplexity else [self.plan.max_length]
        if not self.plan.scored:
            lengths = list({model_under_test.get_yarn_factor(length): length for length in lengths}.values())
        return sorted(lengths, reverse=True)

    def _score(self, model_under_test: ModelUnderTest, length: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return loss and correctness of each token after the first. Unscored tokens get 0 and False."""
        prefill_length, scores = self.score_starts[length] - 1, []
        for window in self.ids:
            scorer = model_under_test.create_scorer(length)
            scorer.prefill(window[:prefill_length])
            scores.append(scorer.score(window[prefill_length:length]))
        losses, predictions = map(torch.stack, zip(*scores, strict=True))
        return F.pad(losses, (prefill_length, 0)), F.pad(
            predictions == self.ids[:, prefill_length + 1 : length], (prefill_length, 0)
        )
