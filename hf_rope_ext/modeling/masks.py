"""Decoder masks. With the plugin's attention, only recurrent layers need one, for padding."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig
from transformers.masking_utils import create_masks_for_generate

from hf_rope_ext.cache.access import CACHE_KEYWORD
from hf_rope_ext.config.families import get_family
from hf_rope_ext.config.layers import RECURRENT, get_layer_types
from hf_rope_ext.modeling.batch import BatchMetadata
from hf_rope_ext.modeling.context import WrapperMask, update_context
from hf_rope_ext.modeling.encoding import PositionEncoding
from hf_rope_ext.sparse_prefill.settings import SPARSE_PREFILL, is_sparse


def build_placeholder_mask(
    config: PreTrainedConfig, batch: BatchMetadata
) -> torch.Tensor | dict[str, torch.Tensor | None]:
    """Transformers treats any 4D tensor, or a dict by layer type, as a prepared mask, and builds none."""
    layer_types = set(get_layer_types(config))
    if not layer_types & RECURRENT:
        return torch.ones((1, 1, 1, 1), dtype=torch.bool, device=batch.device)
    padding = None if batch.mask is None or batch.token_count == 1 else batch.new_token_mask.contiguous()
    return {layer_type: padding if layer_type in RECURRENT else None for layer_type in layer_types}


def build_wrapper_masks(
    config: PreTrainedConfig, batch: BatchMetadata, kwargs: dict[str, Any], dtype: torch.dtype
) -> Any:
    """Build the external backend's masks. The decoder's own do not isolate documents once it has created a cache."""
    empty_embeds = torch.empty(batch.size, batch.token_count, 0, dtype=dtype, device=batch.device)
    mask_arguments = kwargs.get("attention_mask"), kwargs.get(CACHE_KEYWORD), batch.text_positions
    return create_masks_for_generate(config, empty_embeds, *mask_arguments)


def has_image_blocks(config: PreTrainedConfig, kwargs: dict[str, Any]) -> bool:
    """Whether the family's `mask_builder` will make attention within an image bidirectional."""
    token_type_ids = kwargs.get("token_type_ids")
    return get_family(config).mask_builder is not None and token_type_ids is not None and bool(token_type_ids.any())


def bypass_mask_builders(model: nn.Module, class_name: str) -> None:
    """Hook each module of class `class_name`, so that text inputs reach the decoder with their 2D mask."""
    for module in model.modules():
        is_builder = any(base.__name__ == class_name for base in type(module).__mro__)
        if is_builder and _hide_attention_mask not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_hide_attention_mask, with_kwargs=True)


def _hide_attention_mask(builder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    encoding, mask = builder.language_model.rotary_emb, kwargs.get("attention_mask")
    if not isinstance(encoding, PositionEncoding) or isinstance(mask, dict) or len(args) > 1:
        return None
    if not has_image_blocks(builder.config, kwargs):
        return args, update_context(kwargs | {"attention_mask": {}}, wrapper_mask=WrapperMask(mask, True))
    if encoding.settings.replaces_attention or is_sparse(builder.language_model.config._attn_implementation):
        feature = encoding.settings.rope_type if encoding.settings.replaces_attention else SPARSE_PREFILL
        raise ValueError(
            f"{feature} is causal, but {get_family(builder.config).name} attends bidirectionally between the tokens of "
            "an image. For images, use yarn-1M with attn_implementation='sdpa'."
        )
    return (
        (args, update_context(kwargs, wrapper_mask=WrapperMask(mask, False)))
        if mask is None or mask.ndim == 2
        else None
    )
