"""Reading and writing config.json."""

from __future__ import annotations

import codecs
import contextlib
import copy
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hf_rope_ext.config.edits import resolve_in_place_edits
from hf_rope_ext.config.families import BY_MODEL_TYPE, find_family, get_family
from hf_rope_ext.config.fields import get_rope_parameters, select_full_attention_parameters
from hf_rope_ext.config.layers import get_text_config
from hf_rope_ext.config.overrides import (
    MAX_LENGTH_KEY,
    build_import_guard,
    get_default_rope,
    has_plugin_rope,
    mark_file_settings,
)
from hf_rope_ext.config.tokenizer_limit import extend_saved_limit, restore_saved_limit
from hf_rope_ext.settings.merge import flatten_settings
from hf_rope_ext.settings.registry import is_plugin_rope
from hf_rope_ext.utils.patching import Call

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def read_config_file(call: Call, config_class: type[PreTrainedConfig], file: str, /) -> dict[str, Any]:
    data = Path(file).read_bytes()  # Transformers cannot parse the UTF-8 BOM that some Windows editors add
    config_dict = config_class._decode_special_floats(json.loads(data)) if data.startswith(codecs.BOM_UTF8) else call()
    if not has_plugin_rope(config_dict):
        return config_dict
    config_dict = mark_file_settings(config_dict)
    text = config_dict.get("text_config") or config_dict
    parameters = select_full_attention_parameters(
        BY_MODEL_TYPE.get(config_dict.get("model_type", "")), text.get("rope_parameters")
    )
    if is_plugin_rope(parameters) and "rope_theta" not in flatten_settings(parameters) | text:
        raise ValueError(
            f"config.json has rope_parameters={parameters!r} and no rope_theta, so the checkpoint's own settings were "
            'overwritten. Restore them, and merge the new settings into them or add those under "rope_scaling".'
        )
    return config_dict


def save_config(call: Call, config: PreTrainedConfig, save_directory: str, /) -> Any:
    resolve_in_place_edits(config)
    if not is_plugin_rope(parameters := get_rope_parameters(config)):
        extended_length = _read_extended_length(save_directory) if find_family(config) else None
        result = call()
        if extended_length:
            max_length = get_text_config(config).max_position_embeddings
            restore_saved_limit(save_directory, config.name_or_path, extended_length, max_length)
        return result
    fields = vars(get_text_config(config))

    def validate_other_fields() -> None:
        del fields["validate"]  # before the fields are written out
        upstream_config = copy.copy(config)
        vars(upstream_config)["rope_parameters"] = get_default_rope(parameters)
        upstream_config.validate()

    fields["rope_scaling"] = build_import_guard(parameters["rope_type"])
    if get_family(config).upstream_types_only:
        fields["validate"] = validate_other_fields
    try:
        result = call()
    finally:
        del fields["rope_scaling"]
        fields.pop("validate", None)
    extend_saved_limit(save_directory, config.name_or_path, parameters, fields[MAX_LENGTH_KEY])
    return result


def _read_extended_length(directory: str) -> int | None:
    """Return the `max_position_embeddings` of the config.json in `directory`, if it has a plugin type."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):  # any program's file
        if has_plugin_rope(saved := json.loads(Path(directory, "config.json").read_bytes())):
            return int((saved.get("text_config") or saved)[MAX_LENGTH_KEY])
    return None
