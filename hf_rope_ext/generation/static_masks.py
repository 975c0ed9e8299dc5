"""The mask that `generate` builds for a static cache."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.masking_utils import create_masks_for_generate

from hf_rope_ext.cache.access import CACHE_KEYWORD, get_static_capacity
from hf_rope_ext.config.fields import get_rope_parameters
from hf_rope_ext.settings.registry import is_plugin_rope


def use_2d_static_masks(model: PreTrainedModel) -> None:
    upstream_builder = getattr(type(model), "create_masks_for_generate", create_masks_for_generate)
    vars(model)["create_masks_for_generate"] = functools.partial(_build_static_mask, upstream_builder)


def _build_static_mask(
    upstream_builder: Callable[..., Any],
    config: PreTrainedConfig,
    inputs_embeds: torch.Tensor,
    attention_mask: torch.Tensor | None,
    **kwargs: Any,
) -> Any:
    """Replaces the dense mask that `generate` builds. All steps get one shape, so that they share one CUDA graph."""
    if not is_plugin_rope(get_rope_parameters(config)):
        return upstream_builder(config, inputs_embeds, attention_mask, **kwargs)
    if attention_mask is None or inputs_embeds.shape[1] > 1:
        return attention_mask
    return F.pad(attention_mask, (0, max(0, get_static_capacity(kwargs[CACHE_KEYWORD]) - attention_mask.shape[1])))
