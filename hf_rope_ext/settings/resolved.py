"""The complete, validated settings of a model."""

import json
from dataclasses import dataclass, field
from typing import Any

from hf_rope_ext.settings.method import MethodSettings
from hf_rope_ext.settings.names import FORMAT_VERSION, YARN_1M
from hf_rope_ext.settings.native import NativeLength, get_native_length
from hf_rope_ext.settings.records import Architecture, Layout, Schedule


@dataclass(frozen=True)
class Settings:
    rope_type: str
    rope_theta: float
    partial_rotary_factor: float
    rotary_pair_count: int
    layout: Layout | None
    schedule: Schedule
    method: MethodSettings | None
    query_scale: dict[str, Any]
    """The keys by which the family's attention scales its queries, if it does."""
    max_positions: int = field(compare=False)
    """The `max_position_embeddings` that a config gets when it takes these settings."""

    @property
    def replaces_attention(self) -> bool:
        """Whether the type acts inside attention. The others only rotate."""
        return self.method is not None

    @property
    def method_native_length(self) -> int | None:
        """See `MethodSettings.native_length`."""
        return self.method.native_length if self.method else None

    @property
    def learned_parameters(self) -> str | None:
        """See `MethodSettings.learned_parameters`."""
        return self.method.learned_parameters if self.method else None

    @property
    def source_pairs(self) -> list[int]:
        """See `MethodSettings.get_source_pairs`."""
        pair_count = self.rotary_pair_count
        return self.method.get_source_pairs(pair_count) if self.method else list(range(pair_count))

    def resolve_native_length(self, model: Architecture) -> NativeLength:
        """Return the native length that these settings extend, and its origin."""
        schedule, explicit_length = self.schedule, self.method_native_length
        if schedule.name != YARN_1M or explicit_length:
            inferred = get_native_length(model, schedule)
        elif schedule.min_factor > 1:
            inferred = get_native_length(model, Schedule("yarn", schedule.options | {"factor": schedule.min_factor}))
        else:
            inferred, explicit_length = get_native_length(model, schedule.checkpoint_scaling), schedule.native_length
        return (
            NativeLength(explicit_length, "the settings")
            if explicit_length and explicit_length != inferred.length
            else inferred
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the complete `rope_parameters`, as saved. Parsing them yields equal settings."""
        saved: dict[str, Any] = {
            "rope_type": self.rope_type,
            "rope_theta": self.rope_theta,
            "partial_rotary_factor": self.partial_rotary_factor,
        }
        if self.layout:
            saved |= {"mrope_section": list(self.layout.sections), "mrope_interleaved": self.layout.interleaved}
        if self.rope_type != YARN_1M:
            saved["base_rope_type"] = self.schedule.name
        saved |= self.schedule.to_dict() | self.query_scale
        if self.method:
            saved |= self.method.to_dict(self.schedule.name)
        return saved | {"format_version": FORMAT_VERSION}

    def get_tuning_metadata(self) -> dict[str, Any]:
        """Return the settings that define the values of the method's learned parameters."""
        return {"rope_type": self.rope_type} | (self.method.get_tuning_metadata() if self.method else {})

    def __str__(self) -> str:
        return json.dumps(self.to_dict())
