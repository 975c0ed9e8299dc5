"""Selects the rope settings that `inspect` recommends for a sequence length."""

import json
import math
import shlex
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig

from hf_rope_ext.config.families import get_family
from hf_rope_ext.config.fields import get_architecture, get_rope_parameters
from hf_rope_ext.inspection.description import describe
from hf_rope_ext.inspection.sources import SavedModel
from hf_rope_ext.methods.dual_chunk.settings import DUAL_CHUNK
from hf_rope_ext.methods.extension import MAX_TESTED_EXTENSION
from hf_rope_ext.methods.jordan.settings import JORDAN_TYPES
from hf_rope_ext.methods.self_extend.settings import SELF_EXTEND
from hf_rope_ext.settings.names import CHECKPOINT_SCALING_KEY, NATIVE_LENGTH_KEY, YARN_1M
from hf_rope_ext.settings.registry import get_base_type, is_plugin_rope


def get_length_advice(source: SavedModel, length: int) -> list[str]:
    """Return recommendations for `length`, each validated on the saved config. Empty within the native length."""
    saved_config = source.load_config()
    parameters, native_length = get_rope_parameters(saved_config), describe(saved_config).native_length
    if length <= native_length:
        return []
    lines = [f"{length:,} tokens is beyond the native length, {native_length:,}."]
    is_jordan, has_yarn = parameters["rope_type"] in JORDAN_TYPES, YARN_1M in parameters.values()
    if has_yarn and length <= saved_config.get_text_config().max_position_embeddings:
        return [f"{lines[0]} The model's own YaRN setting covers it."]
    untuned_type = _select_untuned_type(saved_config)
    supports_untuned_type = not (is_jordan or has_yarn) and _try_override(source, {"rope_type": untuned_type})
    if supports_untuned_type:
        lines.append(f"  With no tuning: --rope {untuned_type}")
        if length > MAX_TESTED_EXTENSION * native_length:
            lines.append(
                f"    That is untested: it is {length / native_length:,.1f} times the native length, and "
                f"measurements, on small models, end at {MAX_TESTED_EXTENSION} times."
            )
    if extended_config := _try_override(source, yarn := _build_yarn_override(parameters, native_length, length)):
        is_exportable = (
            CHECKPOINT_SCALING_KEY not in get_rope_parameters(extended_config)
            and not get_family(saved_config).upstream_types_only
        )
        purpose = "To keep Jordan" if is_jordan else "To tune for that length" + ", or to export" * is_exportable
        lines.append(f"  {purpose}: --rope '{json.dumps(yarn)}'")
    if supports_untuned_type and not is_plugin_rope(parameters):  # `eval` runs a saved plugin type alone
        command = f"hf-rope-ext eval {shlex.quote(source.name)} --text PATH"
        lines.append(f"  The best type depends on the model. To compare them: {command}")
    return ["\n".join(lines)]


def select_rope_scaling(
    source: SavedModel, rope_scaling: Mapping[str, Any] | None, length: int
) -> Mapping[str, Any] | None:
    """Return a plugin override that supports `length` without tuning.

    Returns `rope_scaling` unchanged, even if it is None, when it already selects such settings.
    """
    config = source.load_config(rope_scaling)
    parameters, description = get_rope_parameters(config), describe(config)
    is_unbounded = parameters["rope_type"] in (SELF_EXTEND, DUAL_CHUNK)
    if is_plugin_rope(parameters) and (is_unbounded or length <= description.max_positions):
        return rope_scaling
    if rope_scaling:
        raise ValueError(
            f"--memory requires a plugin rope type that reaches {length:,} tokens, but --rope is {dict(rope_scaling)}. "
            "Omit --rope to select one automatically, or reduce --length."
        )
    # Also within the native length: it is the unchanged model there, and a `Reader` accepts prompts that cross it.
    override = {"rope_type": _select_untuned_type(config)}
    if not is_plugin_rope(parameters) and _try_override(source, override):
        return override
    yarn = _build_yarn_override(parameters, description.native_length, max(length, description.native_length))
    source.load_config(yarn)  # raises if the model rejects it
    return yarn


def get_default_length(source: SavedModel, rope_scaling: Mapping[str, Any] | None) -> int:
    """Return the maximum length under `rope_scaling` or a saved plugin type, and otherwise under the untuned type."""
    description = describe(config := source.load_config(rope_scaling))
    if rope_scaling or is_plugin_rope(description.settings):
        return description.max_positions
    extended_config = _try_override(source, {"rope_type": _select_untuned_type(config)})
    return int(extended_config.max_position_embeddings) if extended_config else description.max_positions


def _select_untuned_type(config: PreTrainedConfig) -> str:
    """Return `self_extend`, unless the checkpoint was published or saved for `dual_chunk`."""
    is_dual_chunk = get_architecture(config).chunk_config or get_rope_parameters(config)["rope_type"] == DUAL_CHUNK
    return DUAL_CHUNK if is_dual_chunk else SELF_EXTEND


def _build_yarn_override(parameters: Mapping[str, Any], native_length: int, length: int) -> dict[str, Any]:
    # For a YaRN checkpoint, `factor` is relative to the length before scaling.
    base_length = (
        parameters.get(NATIVE_LENGTH_KEY, native_length)
        if get_base_type(parameters) in ("yarn", YARN_1M)
        else native_length
    )
    key = "base_rope_type" if parameters["rope_type"] in JORDAN_TYPES else "rope_type"
    return {key: YARN_1M, "factor": math.ceil(length / base_length)}


def _try_override(source: SavedModel, rope_scaling: dict[str, Any]) -> PreTrainedConfig | None:
    """Return the text config with `rope_scaling` applied, or None if the model rejects it."""
    try:
        return source.load_config(rope_scaling).get_text_config()
    except ValueError:
        return None
