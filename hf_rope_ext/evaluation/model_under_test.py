"""The model under test, with its KV cache precision and progress callbacks."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from hf_rope_ext.cache.compact import CompactCache
from hf_rope_ext.config.fields import get_rope_parameters, get_settings
from hf_rope_ext.evaluation.scorer import Scorer
from hf_rope_ext.precision import DEFAULT_CACHE_BITS, CacheBits
from hf_rope_ext.prefix_cache.cache import ProgressCallback
from hf_rope_ext.settings.names import YARN_1M

Result = TypeVar("Result")

ALL_LENGTHS = range(sys.maxsize)


@dataclass(frozen=True)
class ModelUnderTest:
    model: Any
    on_progress: ProgressCallback | None = None
    bits: CacheBits = DEFAULT_CACHE_BITS
    on_sequence_start: Callable[[int], None] | None = None
    """Called with the length of each sequence before it is prefilled."""
    length_range: range = ALL_LENGTHS
    """The lengths at which recall and questions run."""
    stock_length: int = 0
    """Up to this length, the model computes the same as its stock checkpoint."""
    stock_results: dict[tuple[str, int], Any] = field(default_factory=dict)
    """Shared by the runs with the same checkpoint, cache precision and attention."""

    def includes_length(self, length: int) -> bool:
        return length in self.length_range

    def compute_once(self, task: str, length: int, compute: Callable[[], Result]) -> tuple[Result, bool]:
        """Return the result of `compute`, and whether it is reused from an equivalent run."""
        if length > self.stock_length:
            return compute(), False
        if not (is_reused := (task, length) in self.stock_results):
            self.stock_results[task, length] = compute()
        return self.stock_results[task, length], is_reused

    def create_scorer(self, length: int) -> Scorer:
        if self.on_sequence_start:
            self.on_sequence_start(length)
        cache = CompactCache(self.model.config, *self.bits) if self.bits.is_compact else None
        return Scorer(self.model, length, self.on_progress, cache)

    def get_yarn_factor(self, length: int) -> float | None:
        """Return the YaRN factor used for a sequence of `length` tokens, or None without YaRN."""
        if (settings := get_settings(self.model.config)) is None:
            rope_parameters = get_rope_parameters(self.model.config) or {}
            return rope_parameters.get("factor") if rope_parameters.get("rope_type") == "yarn" else None
        schedule = settings.schedule
        if not schedule.per_request:
            return schedule.options["factor"] if schedule.name in ("yarn", YARN_1M) else None
        factor_index = sum(limit < length for limit in schedule.request_limits[:-1])
        return schedule.request_factors[factor_index]
