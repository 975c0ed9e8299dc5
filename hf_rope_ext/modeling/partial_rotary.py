"""`partial_rotary_factor` for a family whose layers rotate the full head, and so pair different dims.

Those layers get identity cos and sin. Keys are rotated in the cache update, and queries in the attention function.
"""

from typing import Any

import torch
from transformers import Cache, PreTrainedConfig

from hf_rope_ext.config.families import get_family
from hf_rope_ext.config.fields import get_architecture
from hf_rope_ext.rotary.angles import Rotation
from hf_rope_ext.rotary.rotation import rotate
from hf_rope_ext.settings.resolved import Settings


def needs_partial_rotary(config: PreTrainedConfig, settings: Settings) -> bool:
    if settings.partial_rotary_factor == 1 or get_family(config).partial_rotary:
        return False
    return 2 * settings.rotary_pair_count < get_architecture(config).head_dim


def build_identity_embeddings(upstream_cos: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    cos = upstream_cos.new_ones(*upstream_cos.shape[:2], 1)
    return cos, torch.zeros_like(cos)


class RotatingCache:
    def __init__(self, cache: Cache | None, rotation: Rotation) -> None:
        self.cache, self.rotation = cache, rotation

    def update(self, k: torch.Tensor, v: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, torch.Tensor]:
        k = rotate(k, self.rotation.to(k.device))
        return (k, v) if self.cache is None else self.cache.update(k, v, *args, **kwargs)
