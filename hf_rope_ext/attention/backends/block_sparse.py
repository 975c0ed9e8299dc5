"""Block-sparse attention without Triton: the selected key blocks are gathered and attended to densely."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from hf_rope_ext.attention.inputs import AttentionInputs, AttentionOutput

# Keys in a block, and queries in a tile.
BLOCK = TILE = 64
# The maximum number of elements of K gathered at once, unless a single tile needs more.
_CPU_ELEMENTS, _ACCELERATOR_ELEMENTS = 1 << 21, 1 << 25


class BlockList(NamedTuple):
    """Selects the first `counts` blocks of `ranking` for each KV head and query tile of one sequence."""

    ranking: torch.Tensor  # (kv_heads, tiles, blocks)
    counts: torch.Tensor  # (kv_heads, tiles), at least 1


def to_query_tiles(x: torch.Tensor, kv_heads: int, pad_value: float = 0.0) -> torch.Tensor:
    """(1, heads, queries, n) as (kv_heads, tiles, rows, n). Rows are a KV head's query heads, token by token."""
    by_token = x[0].unflatten(0, (kv_heads, -1)).transpose(1, 2)
    by_token = F.pad(by_token, (0, 0, 0, 0, 0, -x.shape[2] % TILE), value=pad_value)
    return by_token.reshape(kv_heads, -1, TILE * by_token.shape[2], x.shape[3])


def _from_query_tiles(tiles: torch.Tensor, queries: int) -> torch.Tensor:
    by_token = tiles.unflatten(2, (TILE, -1)).flatten(1, 2)[:, :queries]
    return by_token.transpose(1, 2).flatten(0, 1)[None]


def attend_gathered(
    inputs: AttentionInputs, blocks: BlockList, attend: Callable[[AttentionInputs], AttentionOutput]
) -> AttentionOutput:
    """Tiles with equal block counts share a call of `attend`: a tile is a batch entry, and its rows are heads."""
    (_, kv_heads, _, _), (_, _, queries, dim) = inputs.k.shape, inputs.q.shape
    q, tiles = to_query_tiles(inputs.q, kv_heads).flatten(0, 1), blocks.counts.shape[1]
    k, v = (x[0].unflatten(1, (-1, BLOCK)).unbind() for x in (inputs.k, inputs.v))
    ranking, counts = blocks.ranking.flatten(0, 1), blocks.counts.flatten()
    elements = _CPU_ELEMENTS if q.is_cpu else _ACCELERATOR_ELEMENTS

    def gather(heads: tuple[torch.Tensor, ...], batch: torch.Tensor, count: int) -> torch.Tensor:
        result = heads[0].new_empty(len(batch), count, *heads[0].shape[1:])
        for index, block_indices, out in zip(batch.tolist(), ranking[batch, :count], result, strict=True):
            torch.index_select(heads[index // tiles], 0, block_indices, out=out)
        return result.flatten(1, 2)[:, None]

    batches, results = [], []
    for count in counts.unique().tolist():
        for batch in (counts == count).nonzero()[:, 0].split(max(1, elements // (count * BLOCK * dim))):
            keys, values = gather(k, batch, count), gather(v, batch, count)
            results.append(attend(AttentionInputs.from_qkv(q[batch, :, None], keys, values, None, inputs.scale)))
            batches.append(batch)
    inverse_permutation = torch.cat(batches).argsort().view(kv_heads, tiles)
    return AttentionOutput(
        *(
            _from_query_tiles(torch.cat(outputs)[inverse_permutation, :, 0], queries)
            for outputs in zip(*results, strict=True)
        )
    )
