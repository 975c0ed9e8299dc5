"""Records the origin of a model's rope settings and learned parameters."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from hf_rope_ext.settings.resolved import Settings


@dataclass
class PreAdapterState:
    """The model's settings before adapters replaced them. They are restored when the last adapter is removed."""

    settings: Settings | None
    config_fields: dict[str, Any]
    adapters: set[str]


@dataclass
class Provenance:
    parameters: dict[str, Any] = field(default_factory=dict)
    """The `rope_parameters` of the checkpoint that the weights came from."""
    overrides: tuple[Any, ...] = ()
    """Overrides found in its config.json, as opposed to those that the caller passed."""
    offsets: dict[str, torch.Tensor] = field(default_factory=dict)
    """That checkpoint's learned γ and η, by `get_short_key`."""
    upstream_rotary_class: type | None = None
    pre_adapter_state: PreAdapterState | None = None


def get_provenance(decoder: nn.Module) -> Provenance:
    return vars(decoder).setdefault("_rope_ext_provenance", Provenance())  # type: ignore[no-any-return]
