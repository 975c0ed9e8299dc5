"""A method with a native length uses token indices. Beyond that length, `position_ids` must be consecutive."""

import torch

from hf_rope_ext.attention.token_order import TokenOrder
from hf_rope_ext.modeling.batch import BatchMetadata
from hf_rope_ext.settings.resolved import Settings
from hf_rope_ext.utils.checks import require_all


def check_consecutive_positions(
    batch: BatchMetadata, order: TokenOrder | None, settings: Settings, future_token_count: int = 0
) -> None:
    """`future_token_count` is the maximum number of tokens that will be appended through a cache."""
    native_length = settings.method_native_length
    if native_length is None or (batch.positions is None and batch.mask is None):
        return
    slots = batch.cache_positions.unsqueeze(0)
    token_indices = slots if order is None else order.queries - order.first
    offsets = ((slots if batch.positions is None else batch.positions) - token_indices).expand(3, batch.size, -1)
    is_unmasked = torch.ones_like(offsets[0], dtype=torch.bool) if batch.mask is None else batch.new_token_mask
    # Any constant offset is valid. With a cache, the offset is known only if it is 0 or the left padding.
    first_offset = offsets[0].gather(1, is_unmasked.int().argmax(1, keepdim=True))
    left_padding = 0 if batch.mask is None else batch.mask.int().argmax(1, keepdim=True)
    is_consecutive = (offsets == first_offset).all(0) & (
        (first_offset == 0) | (first_offset == left_padding) | (batch.past_length + future_token_count == 0)
    )
    require_all(
        is_consecutive | ~is_unmasked | (token_indices.amax(1, keepdim=True) + future_token_count < native_length),
        f"Beyond the native length, {native_length:,} tokens, {settings.rope_type} needs position_ids that count the "
        "unmasked tokens consecutively. Images, video and skipped positions do not: use yarn-1M for them, or "
        "reduce max_new_tokens to stay within the native length. For a mask with gaps, pass "
        "position_ids=attention_mask.cumsum(-1) - 1, or under prompt tuning use sequences with no padding.",
    )
