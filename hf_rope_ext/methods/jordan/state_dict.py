"""Selects, reads and validates the Jordan tensors of a state dict."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

from hf_rope_ext.methods.jordan.metadata import (
    METADATA_NAME,
    check_metadata,
    create_missing_metadata_error,
    encode_metadata,
    has_nonzero_offset,
)
from hf_rope_ext.methods.jordan.parameters import OFFSET_NAMES, TENSOR_NAMES, iter_jordan_modules
from hf_rope_ext.methods.jordan.settings import JORDAN, JordanSettings


def is_jordan_key(key: str) -> bool:
    """Return whether `key` names an offset or the offsets' metadata."""
    return key.endswith(TENSOR_NAMES) and f".{JORDAN}." in key


def get_short_key(key: str) -> str:
    """Return the suffix, such as "3.self_attn.jordan.eta_offset". The prefix differs between a family's classes."""
    return key.rpartition("layers.")[2]


def select_jordan_tensors(state_dict: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Return the Jordan tensors. Indexing materializes a lazily loaded safetensors slice."""
    return {
        key: value if torch.is_tensor(value) else value[...] for key, value in state_dict.items() if is_jordan_key(key)
    }


def drop_jordan_tensors(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in state_dict.items() if not is_jordan_key(key)}


def select_offsets(state_dict: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {key: value for key, value in select_jordan_tensors(state_dict).items() if key.endswith(OFFSET_NAMES)}


def has_learned_offsets(stored: Mapping[str, Any]) -> bool:
    return has_nonzero_offset(select_offsets(stored).values())


def create_zero_offsets(layer_names: Iterable[str], kv_head_count: int, block_count: int) -> dict[str, torch.Tensor]:
    """Return zero offsets for the attention layers in `layer_names`."""
    keys = (f"{layer_name}.{JORDAN}.{name}" for layer_name in layer_names for name in OFFSET_NAMES)
    return {key: torch.zeros(kv_head_count, block_count, dtype=torch.float32, device="cpu") for key in keys}


def add_metadata(offsets: Mapping[str, torch.Tensor], jordan: JordanSettings) -> dict[str, torch.Tensor]:
    metadata = {_get_metadata_key(key): encode_metadata(jordan, value.shape[1]) for key, value in offsets.items()}
    return {**offsets, **metadata}


def check_stored_metadata(source: str, stored: Mapping[str, torch.Tensor], jordan: JordanSettings) -> None:
    for key, offset in select_offsets(stored).items():
        check_metadata(source, stored.get(_get_metadata_key(key)), [offset], jordan)


def require_stored_metadata(source: str, stored: Mapping[str, torch.Tensor], model: nn.Module) -> None:
    """Raise ValueError if learned offsets that no config describes have no metadata either."""
    unpaired = (offset for key, offset in select_offsets(stored).items() if _get_metadata_key(key) not in stored)
    if not any(module.allows_missing_metadata for module in iter_jordan_modules(model)) and has_nonzero_offset(
        unpaired
    ):
        raise create_missing_metadata_error(source)


def _get_metadata_key(offset_key: str) -> str:
    return f"{offset_key.rpartition('.')[0]}.{METADATA_NAME}"


def match_offsets(
    source: str,
    stored: Mapping[str, torch.Tensor],
    expected_offsets: Mapping[str, torch.Tensor],
    jordan: JordanSettings,
) -> dict[str, torch.Tensor]:
    """Return the stored offsets under the keys of `expected_offsets`, after checking shapes, values and metadata."""
    check_stored_metadata(source, stored, jordan)
    tensors_by_key = {get_short_key(key): value for key, value in stored.items()}
    for key, expected in expected_offsets.items():
        value = tensors_by_key.get(get_short_key(key))
        if value is None:
            problem = "is missing"
        elif value.shape != expected.shape:
            problem = f"has shape {tuple(value.shape)}, but this model expects {tuple(expected.shape)}"
        elif not value.isfinite().all():
            problem = "is not finite"
        else:
            continue
        raise ValueError(
            f"{source} was saved with learned γ and η, but {key} {problem}. The files are corrupt or belong to "
            "another model. Restore them, and keep the partial_rotary_factor that they were saved with."
        )
    return {key: tensors_by_key[get_short_key(key)] for key in expected_offsets}


def read_jordan_tensors(files: Iterable[Path]) -> dict[str, torch.Tensor]:
    """Read only the Jordan tensors from the safetensors `files`."""
    tensors_by_key: dict[str, torch.Tensor] = {}
    for file in files:
        with safe_open(file, "pt") as tensors:
            tensors_by_key |= {key: tensors.get_tensor(key) for key in filter(is_jordan_key, tensors.keys())}
    return tensors_by_key
