"""The settings common to all rope types, and the model properties that they are resolved against."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hf_rope_ext.settings.names import CHECKPOINT_SCALING_KEY, NATIVE_LENGTH_KEY, YARN_1M


@dataclass(frozen=True)
class Layout:
    """The M-RoPE assignment of rotary pairs to the time, height and width axes."""

    sections: tuple[int, ...]
    interleaved: bool

    def get_axes(self, pair_count: int) -> list[int]:
        if self.interleaved:
            return [pair % 3 if pair < 3 * self.sections[pair % 3] else 0 for pair in range(pair_count)]
        return [axis for axis, count in enumerate(self.sections) for _ in range(count)]

    def count_axis_pairs(self, pair_count: int) -> tuple[int, ...]:
        """Return the number of rotary pairs that each axis gets, which interleaving can make differ from `sections`."""
        return tuple(map(self.get_axes(pair_count).count, range(3)))


@dataclass(frozen=True)
class Architecture:
    """The model properties that settings are resolved against."""

    head_dim: int
    max_positions: int
    """The checkpoint's `max_position_embeddings`, ignoring later assignments."""
    builtin_layout: Layout | None = None
    config_native_length: int | None = None
    """The config's top-level `original_max_position_embeddings`."""
    requested_length: int | None = None
    """A `max_position_embeddings` that the user set before, with or after the settings."""
    chunk_config: Mapping[str, Any] | None = None
    """The checkpoint's `dual_chunk_attention_config`, if any."""
    scales_queries: bool = False
    """Whether its attention reads QUERY_SCALE and NATIVE_LENGTH_KEY from the settings."""
    model_card_lengths: Mapping[int, int] = field(default_factory=dict)
    """Maps an overstated `max_position_embeddings` to the trained length in the model card."""
    is_max_ambiguous: bool = False
    """Whether `max_positions` may be an extended length instead of the trained one."""


@dataclass(frozen=True)
class Schedule:
    """The base frequencies: an upstream type or `yarn-1M`, with that type's keys."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)
    per_request: bool = False
    min_factor: float = 1.0
    checkpoint_scaling: "Schedule | None" = None

    @property
    def native_length(self) -> int | None:
        return self.options.get(NATIVE_LENGTH_KEY)

    @property
    def extended_length(self) -> int | None:
        return (
            round(self.options["factor"] * self.options[NATIVE_LENGTH_KEY]) if self.name in ("yarn", YARN_1M) else None
        )

    @property
    def request_factors(self) -> list[float]:
        """`min_factor`, doubled until it reaches `factor`."""
        max_factor, min_factor = self.options["factor"], self.min_factor
        return [
            min_factor * 2**power for power in range(int(max_factor).bit_length()) if min_factor * 2**power < max_factor
        ] + [max_factor]

    @property
    def request_limits(self) -> list[int]:
        """The length that each of the request factors covers."""
        return [round(factor * self.options[NATIVE_LENGTH_KEY]) for factor in self.request_factors]

    def to_dict(self) -> dict[str, Any]:
        saved = dict(self.options)
        if self.name == YARN_1M:
            saved["per_request"] = self.per_request
        if self.min_factor > 1:
            saved["min_factor"] = self.min_factor
        if self.checkpoint_scaling:
            saved[CHECKPOINT_SCALING_KEY] = {
                "rope_type": self.checkpoint_scaling.name
            } | self.checkpoint_scaling.options
        return saved
