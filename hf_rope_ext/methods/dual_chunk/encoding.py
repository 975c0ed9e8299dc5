"""`dual_chunk`'s metadata for a forward pass, and its attention."""

from collections.abc import Sequence

import torch

from hf_rope_ext.attention.segments import KVSegments
from hf_rope_ext.attention.token_order import TokenOrder
from hf_rope_ext.methods.dual_chunk.attention import ChunkPlan, Chunks, dual_chunk_attention
from hf_rope_ext.modeling.encoding import AttentionMetadata, Frequencies, LayerInputs, PositionEncoding, YarnFactorIndex
from hf_rope_ext.rotary.angles import Rotation
from hf_rope_ext.settings.resolved import Settings


class DualChunkMetadata(AttentionMetadata):
    def __init__(self, rotation: Rotation, plan: ChunkPlan) -> None:
        super().__init__(rotation, plan.order)
        self.plan = plan

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        scale: float,
        layer_inputs: LayerInputs = None,
        sink_logits: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return dual_chunk_attention(q, k, v, self.plan, scale, sink_logits=sink_logits)


class DualChunkEncoding(PositionEncoding):
    def __init__(self, settings: Settings, frequencies: Sequence[Frequencies], head_count: int) -> None:
        super().__init__(settings, frequencies, head_count)
        self.chunks = Chunks(**vars(settings.method))

    def build_metadata(
        self,
        positions: torch.Tensor,
        key_count: int,
        order: TokenOrder | None = None,
        factor_index: YarnFactorIndex = 0,
    ) -> AttentionMetadata:
        cycles = self.get_cycles_per_token(positions.device)
        plan = ChunkPlan.of(self.chunks, cycles, positions.shape[-1], key_count, order)
        return DualChunkMetadata(self.compute_rotation(positions - plan.shift), plan)

    def build_segments(self, query_count: int, key_count: int) -> KVSegments | None:
        return ChunkPlan.of(self.chunks, self.get_cycles_per_token(torch.device("cpu")), query_count, key_count).parts

    def get_segment_boundaries(self, key_count: int) -> list[int]:
        return [*range(0, key_count, self.chunks.size), self.chunks.native]
