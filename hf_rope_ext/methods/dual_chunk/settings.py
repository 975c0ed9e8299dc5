"""The settings of the rope type `dual_chunk`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from hf_rope_ext.methods.extension import MAX_NATIVE_SEGMENTS, ExtensionSettings
from hf_rope_ext.settings.names import DUAL_CHUNK_CONFIG_KEY, NATIVE_LENGTH_KEY
from hf_rope_ext.settings.native import get_native_length
from hf_rope_ext.settings.records import Architecture, Schedule
from hf_rope_ext.settings.values import create_setting_error, parse_int, parse_number

DUAL_CHUNK = "dual_chunk"
_DEFAULTS = {"temperature": 0, "thinning": 0, "contrast": 0.35, "sinks": 4}
_QWEN_DEFAULTS = {"temperature": 0.05, "thinning": 0, "contrast": 0, "sinks": 0}
# vLLM's default for a checkpoint that omits `local_size`.
_DEFAULT_LOCAL_SIZE = 1024


@dataclass(frozen=True)
class DualChunkSettings(ExtensionSettings):
    rope_types = (DUAL_CHUNK,)
    encoding_class = "hf_rope_ext.methods.dual_chunk.encoding:DualChunkEncoding"
    format_2_defaults: ClassVar = {"contrast": 0, "sinks": 0, "temperature": 0.05, "thinning": 0.5}
    length_keys = ("chunk_size", "reach")
    keys = (*length_keys, *_DEFAULTS)

    size: int
    reach: int
    temperature: float
    thinning: float
    contrast: float
    sinks: int

    @classmethod
    def upgrade(cls, saved: dict[str, Any], format_version: int) -> dict[str, Any]:
        return {"contrast": 0, "sinks": 0} | saved if format_version == 2 else saved

    @classmethod
    def parse(
        cls, raw: Mapping[str, Any], schedule: Schedule, pair_count: int, max_length: int, model: Architecture
    ) -> Self:
        native, trained_length = (
            cls.parse_native_length(raw, schedule, model),
            get_native_length(model, schedule).length,
        )
        size, reach = native // 2, 3 * native // 4
        chunk_config = model.chunk_config or {}
        has_config_length = bool(chunk_config.get(NATIVE_LENGTH_KEY))
        if "chunk_size" in chunk_config and (
            native == trained_length or (native > trained_length and not has_config_length)
        ):
            # Qwen's `chunk_size` includes the local window, and is the largest position that a query takes.
            reach = parse_int(f"{DUAL_CHUNK_CONFIG_KEY}.chunk_size", chunk_config["chunk_size"], at_least=2)
            size = reach - parse_int(
                f"{DUAL_CHUNK_CONFIG_KEY}.local_size", chunk_config.get("local_size", _DEFAULT_LOCAL_SIZE), at_least=1
            )
        size = parse_int("chunk_size", raw.get("chunk_size", size), at_least=1)
        reach = parse_int("reach", raw.get("reach", reach), at_least=1)
        if not size < reach <= native:
            raise create_setting_error(
                "chunk_size", size, f"reach is {reach}. Choose them so that chunk_size < reach ≤ {native}."
            )
        if size < (min_size := -(-native // MAX_NATIVE_SEGMENTS)) and "format_version" not in raw:  # saved configs load
            reason = f"time and memory grow with the number of chunks in the native length, {native}."
            raise create_setting_error(
                "chunk_size", size, f"{reason} Use at least {min_size}; the default is {native // 2}."
            )
        defaults = _QWEN_DEFAULTS if chunk_config else _DEFAULTS
        # Qwen's implementation scales the logits only if that config has a native length.
        values = {**defaults, **({} if has_config_length else {"temperature": 0}), **raw}
        temperature, thinning, contrast = (
            parse_number(key, values[key], at_least=0, at_most=10) for key in ("temperature", "thinning", "contrast")
        )
        return cls(
            native, size, reach, temperature, thinning, contrast, parse_int("sinks", values["sinks"], at_least=0)
        )

    def to_dict(self, base_type: str) -> dict[str, Any]:
        sizes = {self.get_native_length_key(base_type): self.native, "chunk_size": self.size, "reach": self.reach}
        return sizes | {key: getattr(self, key) for key in _DEFAULTS}

    def explain(self) -> list[str]:
        return [
            f"Up to {self.native:,} tokens this is the checkpoint's own attention. Beyond that, text is read in "
            f"chunks of {self.size:,}, and no token appears {self.reach:,} or more positions back, so the model "
            "meets only distances that it was trained on. It needs no tuning."
        ]
