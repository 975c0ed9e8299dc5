"""The tensor that records the settings of the stored offsets, as JSON with one byte per element.

As a tensor, it is saved and loaded with the offsets. Byte values are exact in 16-bit floats, and a float dtype
tolerates state dict averaging, which would truncate integers.
"""

import json
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from hf_rope_ext.methods.jordan.settings import JordanSettings

METADATA_NAME = "meaning"


def encode_metadata(settings: JordanSettings, block_count: int) -> torch.Tensor:
    """Encode `settings`, padded to a size that depends only on `block_count`, since loaders compare shapes."""
    text = json.dumps(settings.get_tuning_metadata()).ljust(256 + 56 * block_count)
    return torch.tensor(list(text.encode()), dtype=torch.float32, device="cpu")


def check_metadata(
    source: str, metadata: torch.Tensor | None, offsets: Iterable[torch.Tensor], settings: JordanSettings
) -> None:
    """Raise ValueError if `offsets` are nonzero and `metadata` is corrupt or differs from `settings`."""
    saved, current = _decode_metadata(metadata), settings.get_tuning_metadata()
    if saved is None:
        if has_nonzero_offset(offsets):
            raise ValueError(
                f"{source} has learned γ and η, but the `{METADATA_NAME}` tensor that records their settings is "
                "corrupt, as after scaling it, casting it to 8 bits or averaging models with different settings. "
                f"Copy `{METADATA_NAME}` from the state_dict() of the model that they were learned in."
            )
    elif (
        mismatches := {key: value for key, value in saved.items() if current.get(key) != value}
    ) and has_nonzero_offset(offsets):
        raise ValueError(
            f"{source} has γ and η that were learned with {json.dumps(mismatches)}, and would mean something else with "
            f"{json.dumps({key: current.get(key) for key in mismatches})}. Pass the former values in rope_scaling."
        )


def create_missing_metadata_error(source: str) -> ValueError:
    return ValueError(
        f"{source} has learned γ and η, but not the `{METADATA_NAME}` buffer that records their settings, so they "
        "could be misread. Take them from state_dict(), not named_parameters(), or load the checkpoint or adapter "
        f"with from_pretrained. If this model has the settings that they were learned with, add the `{METADATA_NAME}` "
        "entries of its own state dict."
    )


def has_nonzero_offset(offsets: Iterable[torch.Tensor]) -> bool:
    """Return whether any offset is nonzero. A sharded tensor cannot be checked locally and counts as nonzero."""
    return any(
        hasattr(offset, "full_tensor") or (not offset.is_meta and bool(offset.float().any())) for offset in offsets
    )


def _decode_metadata(metadata: torch.Tensor | None) -> dict[str, Any] | None:
    """Return None if corrupt, and {} if absent or not loaded yet."""
    if metadata is None or metadata.is_meta:
        return {}
    text = bytes(metadata.float().round().byte().flatten().tolist())
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        # FSDP loads on rank 0, which reports the error, and may leave the other ranks' tensors uninitialized.
        is_other_rank = dist.is_available() and dist.is_initialized() and dist.get_rank() > 0
        return {} if is_other_rank and not text.startswith(b'{"') else None
