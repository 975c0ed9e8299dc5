"""Reduces the default lengths to those that the text and the memory allow."""

import dataclasses
from collections.abc import Callable

from hf_rope_ext.evaluation.corpus import Corpus
from hf_rope_ext.evaluation.plan import Plan

_MIN_EXTENSION = 1.125  # closer to the native length, too few items are beyond it to separate the rope types


def fit_lengths(
    plan: Plan, native_length: int, corpus: Corpus, check_fits: Callable[[int], None]
) -> tuple[Plan, list[str]]:
    """Return `plan` without the lengths that cannot run, and a note on each. `check_fits` raises MemoryError."""
    window_count, lengths, notes = plan.windows or 1, list(plan.lengths), []
    text_limit = len(corpus.ids) // window_count
    if plan.needs_text and (skipped := [length for length in lengths if length > text_limit]):
        lengths = [length for length in lengths if length <= text_limit]
        notes.append(
            f"Skipped {' and '.join(f'{length:,}' for length in skipped)} tokens: the text has only "
            f"{len(corpus.ids):,}{f' for {window_count} windows' * (window_count > 1)}. Pass a longer text to run them."
        )
        if not lengths or (lengths[-1] <= native_length and text_limit >= _MIN_EXTENSION * native_length):
            corpus.check_token_count(window_count * Plan.MIN_LENGTH, "the shortest windows")
            lengths.append(text_limit)
    for length in reversed(lengths.copy()):
        try:
            check_fits(length)
            break
        except MemoryError as error:
            lengths.pop()
            if not lengths:
                raise
            notes.append(f"Skipped {length:,} tokens: {error}")
    return dataclasses.replace(plan, lengths=lengths), notes
