"""Scoring a long sequence in chunks, so that neither all its logits nor all its activations are held at once."""

import contextlib
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from transformers import Cache, PreTrainedModel

from hf_rope_ext.config.layers import get_text_config
from hf_rope_ext.prefix_cache.cache import PrefixCache, ProgressCallback

_CPU_CHUNK_SIZE = 1024


class Scorer:
    """Scores one sequence of up to `length` tokens, left to right. `on_progress` receives each chunk's token count."""

    def __init__(
        self,
        model: PreTrainedModel,
        length: int,
        on_progress: ProgressCallback | None = None,
        cache: Cache | None = None,
    ) -> None:
        self.model, self.on_progress, self.prefix = model, on_progress, PrefixCache(model, cache)
        self.prefix.select_yarn_factor(length)
        self.prefix.reserve(length)

    def prefill(self, ids: torch.Tensor) -> None:
        self.prefix.prefill(ids, self._get_chunk_size(logits_per_token=0), self.on_progress)

    def score(self, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return, for each token after the first, its loss in nats and the greedy prediction for it."""
        chunk_size = self._get_chunk_size(logits_per_token=get_text_config(self.model.config).vocab_size)
        losses, predictions = [], []
        for token_slice, output in self.prefix.iter_outputs(ids, chunk_size, self.on_progress, with_logits=True):
            targets = ids[token_slice.start + 1 : token_slice.stop + 1]
            logits = output.logits[0, : len(targets)].float()
            losses.append(F.cross_entropy(logits, targets.to(logits.device), reduction="none").cpu())
            if not losses[-1].isfinite().all():
                raise ValueError(
                    f"The loss is not finite with dtype={self.model.dtype}. Use a dtype with a larger range, such as "
                    "float32."
                )
            predictions.append(logits.argmax(-1).cpu())
        return torch.cat(losses), torch.cat(predictions)

    def iter_greedy_tokens(self, prompt_ids: torch.Tensor, max_new_tokens: int) -> Iterator[int]:
        """Append `prompt_ids` and yield the greedy continuation, without the checkpoint's logits processors."""
        ids, chunk_size = prompt_ids, self._get_chunk_size(get_text_config(self.model.config).vocab_size)
        for _step in range(max_new_tokens):
            for _, output in self.prefix.iter_outputs(ids, chunk_size, self.on_progress, with_logits=True):
                token_id = int(output.logits[0, -1].argmax())
            yield token_id
            ids = torch.tensor([token_id])

    def rollback_on_exit(self) -> contextlib.AbstractContextManager[object]:
        return self.prefix.rollback_on_exit()

    def _get_chunk_size(self, logits_per_token: int) -> int:
        limit = _CPU_CHUNK_SIZE if self.prefix.device.type == "cpu" else None
        return self.prefix.get_chunk_size(limit, logits_per_token)
