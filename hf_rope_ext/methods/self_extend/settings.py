"""The settings of the rope type `self_extend`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from hf_rope_ext.methods.extension import MAX_NATIVE_SEGMENTS, ExtensionSettings
from hf_rope_ext.settings.records import Architecture, Schedule
from hf_rope_ext.settings.values import MAX_POSITION, create_setting_error, parse_int, parse_number

SELF_EXTEND = "self_extend"


@dataclass(frozen=True)
class SelfExtendSettings(ExtensionSettings):
    rope_types = (SELF_EXTEND,)
    encoding_class = "hf_rope_ext.methods.self_extend.encoding:SelfExtendEncoding"
    length_keys = ("neighbor_window", "max_relative_distance", "contrast_start")
    keys = (*length_keys, "contrast", "sinks")

    neighbor_window: int
    max_relative_distance: int
    contrast_start: int
    contrast: float
    sinks: int

    @classmethod
    def parse(
        cls, raw: Mapping[str, Any], schedule: Schedule, pair_count: int, max_length: int, model: Architecture
    ) -> Self:
        native = cls.parse_native_length(raw, schedule, model)
        defaults = {
            "neighbor_window": max(1, native // 16),
            "max_relative_distance": native,
            "contrast_start": min(4 * native, MAX_POSITION),
        }
        window, distance, contrast_start = (parse_int(key, raw.get(key, defaults[key]), at_least=1) for key in defaults)
        if distance > native:
            remedy = f"use at most the native length, {native}."
            raise create_setting_error("max_relative_distance", distance, remedy)
        if distance - window < (min_gap := -(-native // MAX_NATIVE_SEGMENTS)):
            remedy = f"max_relative_distance is {distance}, and must exceed neighbor_window by at least {min_gap}."
            raise create_setting_error("neighbor_window", window, remedy)
        contrast = parse_number("contrast", raw.get("contrast", 0.7), at_least=0, at_most=10)
        sinks = parse_int("sinks", raw.get("sinks", 4), at_least=0)
        return cls(native, window, distance, contrast_start, contrast, sinks)

    def to_dict(self, base_type: str) -> dict[str, Any]:
        return {self.get_native_length_key(base_type): self.native} | {key: getattr(self, key) for key in self.keys}

    def explain(self) -> list[str]:
        return [
            f"Up to {self.native:,} tokens this is the checkpoint's own attention. Beyond that, the last "
            f"{self.neighbor_window:,} tokens keep their positions, and earlier ones share positions in groups, so "
            f"that no relative distance exceeds {self.max_relative_distance:,}. It needs no tuning."
        ]
