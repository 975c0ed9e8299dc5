"""The plugin's cos and sin for vLLM's models: in vLLM's `cos_sin_cache`, or as a Transformers `rotary_emb`."""

from collections.abc import Sequence

import torch
from torch import nn

from hf_rope_ext.integrations.vllm.paged import PagedAttention
from hf_rope_ext.modeling.encoding import PositionEncoding
from hf_rope_ext.modeling.partial_rotary import build_identity_embeddings

_POSITIONS_PER_CHUNK = 1 << 16  # bounds the temporary memory


def build_cos_sin_table(encoding: PositionEncoding, length: int) -> torch.Tensor:
    """Return (length, 2·rotary pairs): each position's cosines, then its sines."""
    return torch.cat(
        [
            torch.cat(encoding.compute_rotation(positions[None]), 2)[0]
            for positions in torch.arange(length).split(_POSITIONS_PER_CHUNK)
        ]
    )


def replace_table(upstream: nn.Module, encoding: PositionEncoding, length: int) -> None:
    """Replace `cos_sin_cache`, so that vLLM's kernels apply the encoding in every mode at no extra cost."""
    # The module was built for a length of 1, so its row count is vLLM's length multiplier.
    table = build_cos_sin_table(encoding, length * len(upstream.get_buffer("cos_sin_cache")))
    for name, buffer in list(upstream.named_buffers(recurse=False)):
        if name.startswith("cos_sin_cache"):
            setattr(upstream, name, table.to(buffer))


class TableRotaryEmbedding(nn.Module):
    """A Transformers decoder's `rotary_emb`, in a form that vLLM can compile and capture."""

    def __init__(self, table: torch.Tensor) -> None:
        super().__init__()
        self.table = nn.Buffer(table, persistent=False)

    def forward(self, hidden_states: torch.Tensor, position_ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        cos, sin = self.table[position_ids].chunk(2, -1)
        return torch.cat([cos, cos], -1), torch.cat([sin, sin], -1)


class IdentityRotaryEmbedding(nn.Module):
    """A Transformers decoder's `rotary_emb` that passes the positions to `PagedAttention`, which rotates."""

    def __init__(self, layers: Sequence[PagedAttention]) -> None:
        super().__init__()
        self.layers = tuple(layers)

    def forward(self, hidden_states: torch.Tensor, position_ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        positions = position_ids[0]
        for layer in self.layers:
            layer.positions = positions
        return build_identity_embeddings(hidden_states)
