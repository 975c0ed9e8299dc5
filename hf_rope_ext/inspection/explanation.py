"""User-facing notes that explain a model's rope settings."""

from hf_rope_ext.methods.jordan.settings import LEARNED_NOTE
from hf_rope_ext.settings.names import YARN_1M
from hf_rope_ext.settings.resolved import Settings


def explain_settings(settings: Settings, learned: bool, sliding_layers: list[int]) -> tuple[str, ...]:
    """Return the notes. `sliding_layers` lists the sliding-window layers that apply `settings`."""
    schedule, notes = settings.schedule, [LEARNED_NOTE] * learned
    if schedule.name == YARN_1M:
        factor = schedule.options["factor"]
        notes.append(
            f"Texts of up to {schedule.request_limits[0]:,} tokens run, and train, unscaled: as the "
            f"checkpoint does. A longer one gets the smallest YaRN factor that covers it, up to {factor:g}. To tune "
            "for a length on shorter texts, set a factor."
            if schedule.per_request
            else f"Every text runs, and trains, with YaRN's factor of {factor:g}, however short it is."
        )
    if settings.method:
        notes += settings.method.explain()
    if settings.method and sliding_layers:
        notes.append(
            f"{settings.rope_type} acts on the full-attention layers only. The sliding ones, "
            f"{', '.join(map(str, sliding_layers))}, keep their window and only rotate."
        )
    return tuple(notes)
