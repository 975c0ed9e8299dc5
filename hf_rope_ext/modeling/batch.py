"""`BatchMetadata`: the shape, padding mask and positions of one decoder call."""

from typing import Any

import torch

from hf_rope_ext.attention.token_order import TokenOrder
from hf_rope_ext.cache.access import CACHE_KEYWORD, get_past_length
from hf_rope_ext.modeling.context import get_context
from hf_rope_ext.modeling.types import Decoder
from hf_rope_ext.settings.resolved import Settings


def get_input_name(inputs: dict[str, Any]) -> str:
    return "inputs_embeds" if inputs.get("input_ids") is None else "input_ids"


class BatchMetadata:
    def __init__(self, decoder: Decoder, kwargs: dict[str, Any]) -> None:
        inputs = kwargs[get_input_name(kwargs)]
        (self.size, self.token_count), self.device = inputs.shape[:2], inputs.device
        past_length, mask = get_past_length(kwargs.get(CACHE_KEYWORD), decoder.config), kwargs.get("attention_mask")
        # A tensor for a static cache under torch.compile. Copied, because the cache increments it in place.
        self.past_length: Any = past_length.to(self.device, copy=True) if torch.is_tensor(past_length) else past_length
        self.has_prepared_mask = mask is not None and not (torch.is_tensor(mask) and mask.ndim == 2)
        self.is_padding_known = not self.has_prepared_mask
        if self.has_prepared_mask:
            wrapper_mask, mask = get_context(kwargs).wrapper_mask, None
            if wrapper_mask is not None and not wrapper_mask.is_builder_bypassed:
                self.is_padding_known, mask = True, wrapper_mask.attention_mask
        # (batch, slots), false for padding; None if there is none.
        self.mask = None if mask is None else self._parse_padding_mask(mask)
        # The positions for the rotation, and the text positions. Each is None if position_ids lacks it.
        self.positions, self.text_positions = self._parse_position_ids(
            kwargs.get("position_ids"), decoder.rotary_emb.settings
        )

    @property
    def cache_positions(self) -> torch.Tensor:
        """(tokens,): the cache slot of each new token."""
        return torch.arange(self.token_count, device=self.device) + self.past_length

    @property
    def new_token_mask(self) -> torch.Tensor:
        """The columns of `mask` for the new tokens."""
        assert self.mask is not None
        return (
            self.mask[:, self.cache_positions]
            if torch.is_tensor(self.past_length)
            else self.mask[:, self.past_length :]
        )

    def build_order(
        self, document_starts: torch.Tensor | None, key_count: int, window: int | None = None
    ) -> TokenOrder | None:
        """Return the order for attention to `key_count` slots. A sliding layer's cache holds only the last slots."""
        filled_count = self.past_length + self.token_count
        is_length_known = not torch.is_tensor(filled_count)
        if is_length_known and self.mask is None and document_starts is None and key_count <= (window or key_count):
            return None
        evicted_count = max(0, filled_count - key_count) if is_length_known else (filled_count - key_count).clamp_min(0)
        if is_length_known and self.mask is not None:
            mask = self.mask[:, evicted_count:]
        else:
            slots = torch.arange(key_count, device=self.device) + evicted_count
            mask = (slots < filled_count).expand(self.size, -1)
            mask = mask if self.mask is None else mask & self.mask[:, slots.clamp_max(self.mask.shape[1] - 1)]
        order = TokenOrder.of(mask, self.token_count, starts=document_starts, past=self.past_length - evicted_count)
        return order.within(window, self.past_length - evicted_count) if window else order

    def _parse_padding_mask(self, mask: torch.Tensor) -> torch.Tensor | None:
        if not torch.is_tensor(slot_count := self.past_length + self.token_count):
            # A static cache's mask may also cover its empty slots.
            if mask.shape[1] < slot_count or mask.shape[0] not in (1, self.size):
                raise ValueError(
                    f"attention_mask has shape {tuple(mask.shape)}, but the batch has "
                    f"{self.size} sequences of {slot_count} tokens. It must cover the cached tokens as well as the new "
                    "ones."
                )
            mask = mask[:, :slot_count]
        if not torch.compiler.is_compiling() and not mask.is_meta and mask.all():
            return None
        mask = mask.to(self.device, torch.bool).expand(self.size, -1)
        return (
            mask & (torch.arange(mask.shape[1], device=self.device) < slot_count)
            if torch.is_tensor(slot_count)
            else mask
        )

    def _parse_position_ids(
        self, position_ids: torch.Tensor | None, settings: Settings
    ) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        if position_ids is None:
            return None, None
        axis_count = position_ids.shape[0] if position_ids.ndim == 3 else 1
        is_shape_valid = (
            position_ids.ndim in (2, 3)
            and position_ids.shape[-2] in (1, self.size)
            and position_ids.shape[-1] == self.token_count
        )
        if not is_shape_valid or axis_count not in (1, 3, 4):
            raise ValueError(
                f"position_ids has shape {tuple(position_ids.shape)}, but the batch has "
                f"{self.size} sequences of {self.token_count} tokens. Pass (batch, tokens), (3, batch, tokens) for "
                "time, height and width, or (4, batch, tokens) with text positions first."
            )
        position_ids = position_ids.to(self.device)
        if axis_count == 1:
            position_ids = position_ids[0] if position_ids.ndim == 3 else position_ids
            return position_ids, position_ids
        if settings.layout is None:
            raise ValueError(
                "position_ids has time, height and width axes, but this model has no sections. Add mrope_section to "
                "rope_scaling, or use mrope-sectioned."
            )
        return position_ids[-3:], position_ids[0] if axis_count == 4 else None
