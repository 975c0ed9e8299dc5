"""`self_extend`'s metadata for a forward pass. The cache holds the upstream model's keys."""

from collections.abc import Sequence

import torch

from hf_rope_ext.attention.segments import KVSegments
from hf_rope_ext.attention.token_order import TokenOrder
from hf_rope_ext.methods.self_extend.segments import build_segments, get_first_index, get_group_size
from hf_rope_ext.methods.self_extend.settings import SelfExtendSettings
from hf_rope_ext.modeling.encoding import AttentionMetadata, Frequencies, PositionEncoding, YarnFactorIndex
from hf_rope_ext.settings.resolved import Settings


class SelfExtendEncoding(PositionEncoding):
    def __init__(self, settings: Settings, frequencies: Sequence[Frequencies], head_count: int) -> None:
        super().__init__(settings, frequencies, head_count)
        assert isinstance(settings.method, SelfExtendSettings)
        self.method = settings.method

    def build_metadata(
        self,
        positions: torch.Tensor,
        key_count: int,
        order: TokenOrder | None = None,
        factor_index: YarnFactorIndex = 0,
    ) -> AttentionMetadata:
        cycles_per_token = self.get_cycles_per_token(positions.device)
        segments = build_segments(self.method, cycles_per_token, positions.shape[-1], key_count, order)
        return AttentionMetadata(self.compute_rotation(positions), order, segments)

    def build_segments(self, query_count: int, key_count: int) -> KVSegments | None:
        return build_segments(self.method, self.get_cycles_per_token(torch.device("cpu")), query_count, key_count)

    def get_segment_boundaries(self, key_count: int) -> list[int]:
        native = self.method.native
        group_sizes = range(get_group_size(self.method, native) + 1, get_group_size(self.method, key_count) + 1)
        return [native, *(get_first_index(self.method, group_size) for group_size in group_sizes)]
