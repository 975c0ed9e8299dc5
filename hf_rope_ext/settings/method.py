"""The interface of a method: a rope type that acts inside attention.

This class is its settings, which import no torch. `encoding_class` names the `PositionEncoding` subclass that builds
its metadata for a forward pass and computes its attention.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

from hf_rope_ext.settings.records import Architecture, Schedule


class ExportBlocker(NamedTuple):
    """Two clauses of the error that `export` raises."""

    cause: str
    alternative: str


class MethodSettings(ABC):
    """A method's validated settings, apart from its frequencies. `base_type` is the name of their schedule."""

    rope_types: ClassVar[tuple[str, ...]]
    """The values of `rope_type` that select it."""
    keys: ClassVar[tuple[str, ...]]
    encoding_class: ClassVar[str]
    """As "module:Class", so that it is imported only for a model that uses it."""
    rotary_dim_multiple: ClassVar[int] = 2
    learned_parameters: ClassVar[str | None] = None
    """The parameters that it adds to each layer, as error messages name them."""
    max_length_keys: ClassVar[tuple[str, ...]] = ()
    """The keys that follow `max_position_embeddings` until the model is tuned."""
    sparse_prefill_unsupported_reason: ClassVar[str | None] = None
    format_2_defaults: ClassVar[Mapping[str, Any]] = {}
    """The defaults that have changed since format 2, whose sharded checkpoints stored no config."""

    @classmethod
    @abstractmethod
    def parse(
        cls, raw: Mapping[str, Any], schedule: Schedule, pair_count: int, max_length: int, model: Architecture
    ) -> Self:
        """Validate merged `rope_parameters`. `max_length` is the length that `schedule` covers."""

    @abstractmethod
    def to_dict(self, base_type: str) -> dict[str, Any]:
        """Return its keys as they are saved."""

    @abstractmethod
    def explain(self) -> list[str]:
        """Return the notes that `describe` prints."""

    @abstractmethod
    def get_export_blocker(self, drop_learned: bool) -> ExportBlocker | None:
        """Return why no upstream rope type computes the same, or None if these settings only rotate."""

    @property
    def native_length(self) -> int | None:
        """The length up to which it equals the upstream model, if it has one.

        Beyond it, relative distances come from token counts, so `position_ids` must be consecutive.
        """
        return None

    @staticmethod
    def get_native_length_key(base_type: str) -> str | None:
        return None

    @classmethod
    def get_inherited_keys(
        cls, current: Mapping[str, Any], override: Mapping[str, Any], base_type: str
    ) -> tuple[str, ...]:
        """Return the keys that an `override` of this type inherits from the `current` parameters."""
        return cls.keys

    @classmethod
    def upgrade(cls, saved: dict[str, Any], format_version: int) -> dict[str, Any]:
        """Add the keys that `format_version` lacked, with values that leave the saved model's output unchanged."""
        return saved

    def extend_max_length(self, max_length: int) -> int:
        """Return `max_position_embeddings`, given the length that the schedule covers."""
        return max_length

    def get_source_pairs(self, pair_count: int) -> list[int]:
        """Return, for each rotary pair, the index of the pair whose frequency and axis it uses."""
        return list(range(pair_count))

    def get_tuning_metadata(self) -> dict[str, Any]:
        """Return the settings that define the values of its learned parameters."""
        return {}

    def check_sliding_window(self, window: int) -> None:  # noqa: B027
        """Raise ValueError if layers with this window cannot share its frequencies."""
