"""`Request`: one call of `generate`, and the checks that run before its first token."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from transformers import Cache, GenerationConfig, PreTrainedModel

from hf_rope_ext.cache.access import get_past_length
from hf_rope_ext.cache.layer import PreallocatedLayer
from hf_rope_ext.cache.metadata import check_cache_settings, get_metadata
from hf_rope_ext.modeling.batch import BatchMetadata
from hf_rope_ext.modeling.lookup import get_decoder
from hf_rope_ext.modeling.positions import check_consecutive_positions
from hf_rope_ext.modeling.weights_version import check_cache_weights, compute_weights_version
from hf_rope_ext.settings.resolved import Settings


@dataclass(frozen=True)
class Request:
    model: PreTrainedModel
    config: GenerationConfig
    prompt: torch.Tensor
    """Token ids or embeddings. It may omit the cached tokens."""
    max_new_tokens: int
    inputs: dict[str, Any]
    """The `model_kwargs` dict that `generate` uses afterwards."""

    @property
    def slot_count(self) -> int:
        """The sequence length, including padding and cached tokens."""
        tensors = self.inputs.get("attention_mask"), self.inputs.get("position_ids")
        return max(self.prompt.shape[1], *(0 if tensor is None else tensor.shape[-1] for tensor in tensors))

    def build_batch(self) -> BatchMetadata:
        """Return the metadata of the full sequences, as in one forward pass with no cache."""
        mask, positions = self.inputs.get("attention_mask"), self.inputs.get("position_ids")
        batch_size = max(1 if mask is None else len(mask), 1 if positions is None else positions.shape[-2])
        if positions is not None:
            positions = F.pad(positions, (self.slot_count - positions.shape[-1], 0))
        empty_embeds = torch.empty(batch_size, self.slot_count, 0, device="cpu")
        full_inputs = {"inputs_embeds": empty_embeds, "attention_mask": mask, "position_ids": positions}
        return BatchMetadata(get_decoder(self.model), full_inputs)


def reject_mtp(request: Request, settings: Settings) -> None:
    if getattr(request.config, "use_mtp", False):
        raise ValueError(
            f"use_mtp drafts with the checkpoint's original attention layers, which cannot compute "
            f"{settings.rope_type}. Unset it, or draft with prompt_lookup_num_tokens or an assistant_model."
        )


def check_cache_origin(request: Request, cache: Cache) -> None:
    """Check that this model, as it is now, filled `cache`. A draft model's cache does not affect the result."""
    decoder, metadata = get_decoder(request.model), get_metadata(cache, get_past_length(cache, request.model.config))
    check_cache_settings(metadata, decoder.rotary_emb.settings_json)
    if "weights" in metadata and not request.config.is_assistant:
        check_cache_weights(metadata, compute_weights_version(decoder, decoder.rotary_emb.has_run))


def check_static_cache(request: Request, cache: Cache) -> None:
    slot_count = request.slot_count + request.max_new_tokens - 1
    for layer in cache.layers:
        if isinstance(layer, PreallocatedLayer) and slot_count > (layer.max_cache_len or slot_count):
            raise ValueError(
                f"The prompt and max_new_tokens={request.max_new_tokens} need {slot_count:,} KV cache slots, but the "
                f"cache has max_cache_len={layer.max_cache_len}. Increase max_cache_len, or omit it."
            )


def check_request_positions(request: Request, settings: Settings) -> None:
    """Check that `position_ids` are consecutive if the sequence may exceed the method's native length."""
    mask, positions = request.inputs.get("attention_mask"), request.inputs.get("position_ids")
    if positions is None or positions.shape[-1] != request.slot_count:
        return
    if request.config.is_assistant and mask is not None and positions.ndim == 2:  # its mask is inferred from pad ids
        request.inputs["position_ids"] = (mask.cumsum(-1) - 1).clamp_min(0)
    batch, future_token_count = request.build_batch(), request.max_new_tokens - 1 if request.config.use_cache else 0
    check_consecutive_positions(batch, batch.build_order(None, batch.token_count), settings, future_token_count)
