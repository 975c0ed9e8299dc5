"""The types `jordan` and `jordan_stabilized`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from hf_rope_ext.settings.method import ExportBlocker, MethodSettings
from hf_rope_ext.settings.names import TUNED_WITH
from hf_rope_ext.settings.records import Architecture, Schedule
from hf_rope_ext.settings.resolved import Settings
from hf_rope_ext.settings.values import (
    create_setting_error,
    is_list,
    parse_bool,
    parse_int,
    parse_number,
    parse_per_block,
)

JORDAN = "jordan"  # also the attribute of an attention layer that holds γ and η
JORDAN_TYPES = (JORDAN, "jordan_stabilized")
TUNING_KEYS = ("rope_type", "gamma", "eta", "length_scale", "scaled", "tie_frequencies", "drift", "drift_length")
LEARNED_NOTE = (
    "This model runs with learned γ and η: the settings' gamma and eta are only the initial values. "
    "`inspect --plot` draws them, and --drop-jordan sets them to 0 in `eval` and `export`."
)
_LEARNABLE = ("gamma", "eta")


@dataclass(frozen=True)
class JordanSettings(MethodSettings):
    rope_types = JORDAN_TYPES
    encoding_class = "hf_rope_ext.methods.jordan.encoding:JordanEncoding"
    learned_parameters = "γ and η"
    max_length_keys = ("drift_length",)
    sparse_prefill_unsupported_reason = (
        "it scores keys without the damping and shear, and would select the wrong blocks"
    )
    keys = ("gamma", "eta", "length_scale", "scaled", "tie_frequencies", "alibi", "learn", "drift", "drift_length")
    rotary_dim_multiple = 4  # a block is two rotary pairs

    stabilized: bool
    gamma: float | tuple[float, ...]
    eta: float | tuple[float, ...]
    length_scale: float
    scaled: bool
    tie_frequencies: bool
    alibi: bool
    learn: tuple[str, ...]
    drift: float | None
    drift_length: int | None
    """N in the bound drift/N. Stored so that extending a tuned model's context leaves γ and η unchanged."""

    @classmethod
    def parse(
        cls, raw: Mapping[str, Any], schedule: Schedule, pair_count: int, max_length: int, model: Architecture
    ) -> Self:
        learn = raw.get("learn", _LEARNABLE)
        if not is_list(learn) or any(name not in _LEARNABLE for name in learn):
            raise create_setting_error(
                "learn", learn, f"expected a list of values from {list(_LEARNABLE)}; [] freezes both."
            )
        drift, drift_length = raw.get("drift", 0.1), raw.get("drift_length")
        if drift_length is None:
            drift_length = model.requested_length or max_length
        drift_length = parse_int("drift_length", drift_length, at_least=1)
        return cls(
            stabilized=raw["rope_type"] == "jordan_stabilized",
            gamma=parse_per_block("gamma", raw.get("gamma", 0.0), pair_count // 2, at_least=0),
            eta=parse_per_block("eta", raw.get("eta", 0.0), pair_count // 2),
            length_scale=parse_number("length_scale", raw.get("length_scale", 1024), at_least=1),
            scaled=parse_bool("scaled", raw.get("scaled", False)),
            tie_frequencies=parse_bool("tie_frequencies", raw.get("tie_frequencies", False)),
            alibi=parse_bool("alibi", raw.get("alibi", False)),
            learn=tuple(name for name in _LEARNABLE if name in learn),
            drift=None if drift is None else parse_number("drift", drift, at_least=1e-6),
            drift_length=None if drift is None else drift_length,
        )

    def to_dict(self, base_type: str) -> dict[str, Any]:
        values = {key: getattr(self, key) for key in self.keys}
        return {key: list(value) if isinstance(value, tuple) else value for key, value in values.items()}

    def get_tuning_metadata(self) -> dict[str, Any]:
        """Return the settings that learned γ and η depend on."""
        parameters = {"rope_type": "jordan_stabilized" if self.stabilized else "jordan"} | self.to_dict("default")
        return {key: parameters[key] for key in TUNING_KEYS}

    @classmethod
    def upgrade(cls, saved: dict[str, Any], format_version: int) -> dict[str, Any]:
        if format_version > 1:
            return saved
        unbounded = {"drift": None, "drift_length": None}
        if isinstance(saved.get(TUNED_WITH), Mapping):
            saved[TUNED_WITH] = {**saved[TUNED_WITH], **unbounded}
        return unbounded | saved

    def get_source_pairs(self, pair_count: int) -> list[int]:
        return [pair - pair % 2 if self.tie_frequencies else pair for pair in range(pair_count)]

    def explain(self) -> list[str]:
        if not self.learn:
            return []
        if not self.drift:
            return ["With drift=null, tuning on short sequences can suppress long-range attention."]
        return [
            f"Tuning changes {'γ' if self.stabilized else 'γ and η'} by at most {self.drift:g}/{self.drift_length:,}, "
            "so that short training sequences cannot suppress long-range attention."
        ]

    def get_export_blocker(self, drop_learned: bool) -> ExportBlocker | None:
        has_nonzero_initial_value = any(
            any(value) if isinstance(value, tuple) else value for value in (self.gamma, self.eta)
        )
        if has_nonzero_initial_value and not drop_learned:
            return get_envelope_export_blocker("initial")
        for key in "alibi", "tie_frequencies":
            if getattr(self, key):
                alternative = f"""export another model, with --rope '{{"{key}": false}}'"""
                return ExportBlocker(f"{key}, which stock types lack", alternative)
        return None


def get_envelope_export_blocker(value_kind: Literal["initial", "learned"]) -> ExportBlocker:
    return ExportBlocker(
        f"Jordan's {value_kind} γ and η: damping and shear depend on the distance, and stock types only rotate",
        "export another model, with γ = η = 0, by --drop-jordan. `eval --drop-jordan` measures the effect",
    )


def get_jordan_settings(settings: Settings | None) -> JordanSettings | None:
    return settings.method if settings and isinstance(settings.method, JordanSettings) else None
