"""Self-Extend as KV segments. docs/internals/formulas.md has the formula.

Segment 0 is the neighbor window. Each group size G that the queries use adds a segment for the keys before the window,
in which the query and the keys move to their grouped positions. It is empty for the queries that use another G.
"""

from typing import TypeVar

import torch
import torch.nn.functional as F

from hf_rope_ext.attention.segments import KVSegments
from hf_rope_ext.attention.token_order import TokenOrder
from hf_rope_ext.methods.self_extend.settings import SelfExtendSettings
from hf_rope_ext.rotary.angles import Rotation, compute_phases

_Index = TypeVar("_Index", int, torch.Tensor)


def get_group_size(settings: SelfExtendSettings, index: _Index) -> _Index:
    """Return G for a query at `index`, which is at least the native length."""
    return (index - settings.neighbor_window) // (settings.max_relative_distance - settings.neighbor_window) + 1


def get_first_index(settings: SelfExtendSettings, group_size: _Index) -> _Index:
    """Return the least index at which `get_group_size` gives `group_size`."""
    return (group_size - 1) * (settings.max_relative_distance - settings.neighbor_window) + settings.neighbor_window


def build_segments(
    settings: SelfExtendSettings,
    cycles_per_token: torch.Tensor,
    query_count: int,
    key_count: int,
    order: TokenOrder | None = None,
) -> KVSegments | None:
    """Return None if no query is beyond the native length. It reads no tensor's values."""
    native, window, device = settings.native, settings.neighbor_window, cycles_per_token.device
    if key_count <= native:
        return None
    # An upper bound on the number of distinct group sizes in one sequence, which is exact with no `order`.
    min_index = max(native, key_count - query_count if order is None else 0)
    group_count = get_group_size(settings, key_count - 1) - get_group_size(settings, min_index) + 1
    group_count = min(group_count, 1 - (1 - query_count) // (settings.max_relative_distance - window))
    if order is None:
        keys = torch.arange(key_count, device=device)[None]
        order = TokenOrder(keys, keys[:, key_count - query_count :], keys.new_zeros(1, query_count))

    index = (order.queries - order.first).clamp_min(0)  # within the query's document
    # Documents are packed only with no cache, where each key is also a query.
    key_index = order.keys - F.pad(order.first, (0, key_count - query_count))
    group_size = get_group_size(settings, index.clamp_min(native))
    segment_group_size = group_size.amin(1, keepdim=True) + torch.arange(group_count, device=device).view(-1, 1, 1)

    # Both bounds must ascend along the queries, so a segment is empty at 0 before its queries, and at its end after.
    last_index = get_first_index(settings, segment_group_size + 1) - 1
    stop = (torch.minimum(index, last_index) - window + 1) * ((index >= native) & (group_size >= segment_group_size))
    start = stop * (group_size > segment_group_size)
    key_shifts = key_index // segment_group_size - key_index
    phases = compute_phases(index // group_size + window - window // group_size - index, cycles_per_token)

    logit_scale = contrast = None
    if settings.contrast and key_count > settings.contrast_start:
        growth = ((index + 1).float() / settings.contrast_start).clamp_min(1).log()
        contrast = (settings.contrast * growth).expand(group_count, -1, -1)
        logit_scale = 1 + contrast
        if settings.sinks:  # they are grouped too, but count as near keys
            start, stop = (torch.cat([x.clamp_max(settings.sinks), x.clamp_min(settings.sinks)]) for x in (start, stop))
            key_shifts = key_shifts.repeat(2, 1, 1)

    start = torch.cat([((index - window + 1) * (index >= native))[None], start])
    last = torch.cat([order.queries[None], torch.minimum(order.first + stop - 1, order.queries)])
    cos, sin = (table.expand(len(start), -1, -1, -1) for table in Rotation.of(phases))
    if logit_scale is not None:
        scale = F.pad(logit_scale, (0, 0, 0, 0, len(start) - group_count, 0), value=1.0)[..., None]
        cos, sin = cos * scale, sin * scale
    return KVSegments(
        order.keys, order.first + start, last, cos, sin, logit_scale, None, contrast, key_shifts, cycles_per_token
    )
