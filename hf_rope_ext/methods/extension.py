"""What the methods that extend a model without tuning have in common."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from hf_rope_ext.settings.method import ExportBlocker, MethodSettings
from hf_rope_ext.settings.names import (
    ALTERNATE_NATIVE_LENGTH_KEY,
    LENGTH_1M,
    NATIVE_LENGTH_KEY,
    SCHEDULE_KEYS,
    STOCK,
    YARN_1M,
)
from hf_rope_ext.settings.native import require_native_length
from hf_rope_ext.settings.records import Architecture, Schedule
from hf_rope_ext.settings.registry import get_base_type, get_method
from hf_rope_ext.settings.values import create_setting_error, parse_int

# The largest tested multiple of the native length.
MAX_TESTED_EXTENSION = 16
# Each KV segment costs a call of attention and a rotation table, so one may cover no less than 1/this of that length.
MAX_NATIVE_SEGMENTS = 256


@dataclass(frozen=True)
class ExtensionSettings(MethodSettings):
    """A method that is the upstream model up to `native` tokens, and maps longer distances into that range."""

    length_keys: ClassVar[tuple[str, ...]]
    """The keys whose defaults follow from the native length."""

    native: int

    @property
    def native_length(self) -> int:
        return self.native

    @staticmethod
    def get_native_length_key(base_type: str) -> str:
        is_taken = NATIVE_LENGTH_KEY in SCHEDULE_KEYS.get(str(base_type), ())
        return ALTERNATE_NATIVE_LENGTH_KEY if is_taken else NATIVE_LENGTH_KEY

    @classmethod
    def get_inherited_keys(
        cls, current: Mapping[str, Any], override: Mapping[str, Any], base_type: str
    ) -> tuple[str, ...]:
        is_same_method = current.get("rope_type") in cls.rope_types
        if base_type != get_base_type(current) or override.keys() & {NATIVE_LENGTH_KEY, ALTERNATE_NATIVE_LENGTH_KEY}:
            return tuple(key for key in cls.keys if is_same_method and key not in cls.length_keys)
        # Another method of this kind has raised the maximum, so the native length must be inherited from it.
        method = get_method(current.get("rope_type"))
        has_native_length = method is not None and issubclass(method, ExtensionSettings)
        return (*cls.keys * is_same_method, *[cls.get_native_length_key(base_type)] * has_native_length)

    @classmethod
    def parse_native_length(cls, raw: Mapping[str, Any], schedule: Schedule, model: Architecture) -> int:
        if schedule.per_request:
            reason = f"{cls.rope_types[0]} serves every length with one set of frequencies."
            remedy = f'To replace {YARN_1M}, add "base_rope_type": "default". To keep it, set a fixed factor.'
            raise create_setting_error("per_request", True, f"{reason} {remedy}")
        key = cls.get_native_length_key(schedule.name)
        return parse_int(key, raw[key] if key in raw else require_native_length(model, schedule, key), at_least=3)

    def extend_max_length(self, max_length: int) -> int:
        return max(max_length, min(MAX_TESTED_EXTENSION * self.native, LENGTH_1M))

    def check_sliding_window(self, window: int) -> None:
        if window > self.native:
            raise ValueError(
                f"{self.rope_types[0]} does not change sliding-window layers, and sliding_window={window} exceeds the "
                f"native length, {self.native}. Reduce sliding_window, or use {YARN_1M}."
            )

    def get_export_blocker(self, drop_learned: bool) -> ExportBlocker:
        return ExportBlocker(
            f"{self.rope_types[0]}: it changes relative distances inside attention, and stock types only rotate",
            f"export the same model for up to {self.native:,} tokens, with --rope {STOCK}. YaRN (--rope {YARN_1M} and "
            "--length) goes further, but is another model: compare the two with `eval`",
        )
