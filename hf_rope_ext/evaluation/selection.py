"""Selects the rope types to compare when the caller names none."""

from collections.abc import Callable

from hf_rope_ext.config.fields import get_rope_parameters, get_settings
from hf_rope_ext.evaluation.model_under_test import ALL_LENGTHS
from hf_rope_ext.evaluation.models import Candidate, Rope, list_untuned_types
from hf_rope_ext.settings.names import STOCK
from hf_rope_ext.settings.registry import is_plugin_rope


def select_candidates(
    create_candidate: Callable[[Rope], Candidate], check_candidate: Callable[[Candidate], None]
) -> tuple[list[Candidate], list[str]]:
    """Return the reference and the untuned types that the model accepts, and a note on each type that it refuses.

    A model that is saved with a plugin type is the only candidate. `check_candidate` raises ValueError to refuse one.
    """
    stock = create_candidate(STOCK)
    if is_plugin_rope(get_rope_parameters(stock.config)):
        return [stock], []
    native_length, candidates, notes = stock.description.native_length, [], []
    for rope_type in list_untuned_types():
        try:
            check_candidate(candidate := create_candidate(rope_type))
        except ValueError as error:
            notes.append(f"Skipped {rope_type}: {error}")
        else:
            # Only a per-request YaRN schedule rejects sequences beyond max_positions.
            is_bounded = (settings := get_settings(candidate.config)) and settings.schedule.per_request
            stop = candidate.description.max_positions + 1 if is_bounded else ALL_LENGTHS.stop
            candidate.length_range = range(native_length + 1, stop)
            candidates.append(candidate)
    if not candidates:
        return [stock], notes
    try:
        check_candidate(stock)
    except ValueError:  # a quantized cache or sparse prefill needs a plugin type, so one of those is the reference
        reference = max(candidates, key=lambda candidate: candidate.stock_length)
        reference.length_range = range(reference.length_range.stop)
        return candidates, notes
    stock.length_range = range(native_length + 1)
    return [stock, *candidates], notes
