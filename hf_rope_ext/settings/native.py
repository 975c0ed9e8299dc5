"""The native length: the maximum sequence length that a checkpoint was trained on."""

from typing import NamedTuple

from hf_rope_ext.settings.names import DUAL_CHUNK_CONFIG_KEY, NATIVE_LENGTH_KEY
from hf_rope_ext.settings.records import Architecture, Schedule
from hf_rope_ext.settings.values import parse_int

_MAXIMUM_SOURCE = "the checkpoint's max_position_embeddings"


class AmbiguousNativeLengthError(ValueError):
    """The native length would default to a `max_position_embeddings` that may have been raised."""


class NativeLength(NamedTuple):
    length: int
    source: str
    """The origin of `length`, as `describe` prints it."""


def get_native_length(model: Architecture, scaling: Schedule | None = None) -> NativeLength:
    """Return the trained length under `scaling`, or under unscaled frequencies. Settings may override it."""
    maximum = NativeLength(model.max_positions, _MAXIMUM_SOURCE)
    if scaling and scaling.extended_length:
        return NativeLength(scaling.extended_length, f"its YaRN, {scaling.options['factor']:g} × {NATIVE_LENGTH_KEY}")
    if scaling and scaling.name != "default":
        return maximum  # the config's original length predates that scaling
    if model.config_native_length:
        return NativeLength(model.config_native_length, f"the checkpoint's {NATIVE_LENGTH_KEY}")
    chunk_config = model.chunk_config or {}
    if dual_chunk_length := chunk_config.get(NATIVE_LENGTH_KEY):
        return NativeLength(dual_chunk_length, f"the checkpoint's {DUAL_CHUNK_CONFIG_KEY}")
    if "chunk_size" in chunk_config:  # Qwen's method equals the upstream model up to that length
        key = f"{DUAL_CHUNK_CONFIG_KEY}.chunk_size"
        chunk_size = parse_int(key, chunk_config["chunk_size"], at_least=2)
        return NativeLength(min(chunk_size, model.max_positions), f"the checkpoint's {key}")
    if model_card_length := model.model_card_lengths.get(model.max_positions):
        return NativeLength(model_card_length, f"the model card, though the config says {model.max_positions:,}")
    return maximum


def require_native_length(model: Architecture, scaling: Schedule | None, key: str) -> int:
    """Return the default of the setting `key`. Raise ValueError if it would come from an ambiguous maximum."""
    length, source = get_native_length(model, scaling)
    if source == _MAXIMUM_SOURCE and model.is_max_ambiguous:
        raise AmbiguousNativeLengthError(
            f"The native length is ambiguous: max_position_embeddings={length} in config.json may be the length that "
            f'the model was trained at, or an extended one. Add "{key}" with the trained length next to rope_type, in '
            f"that file or in the settings that you pass. If the maximum was never raised, that is {length}."
        )
    return length
