"""Selects the key blocks in which some key would get at least `threshold` of some query's attention.

A block's row score is the largest weight of its keys for one query, estimated from the low-rank projection and relative
to the keys already attended to. It is at least the mean key's weight. A query's row scores are normalized if their sum
exceeds 1. A block's score for a tile is the maximum over the tile's rows.
"""

import math

import torch

from hf_rope_ext.attention.backends.block_sparse import BLOCK, BlockList, to_query_tiles
from hf_rope_ext.attention.inputs import AttentionInputs
from hf_rope_ext.sparse_prefill.projection import MAX_EXPONENT, project_low_rank
from hf_rope_ext.utils.memory import allocate_empty
from hf_rope_ext.utils.triton_support import use_triton

# The maximum number of row scores, and of dot products, held at once.
_CPU_ELEMENTS, _ACCELERATOR_ELEMENTS = 1 << 22, 1 << 27
_INTEGER_DTYPES = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def select_blocks(inputs: AttentionInputs, known_lse: torch.Tensor, threshold: float, rank: int) -> BlockList:
    """Select among all keys of one sequence. `known_lse` is the base-2 softmax LSE of the keys already attended to."""
    projected_q, projected_k, offset = project_low_rank(inputs, rank)
    kv_heads, keys, _ = projected_k.shape
    projected_q, base = (
        to_query_tiles(projected_q, kv_heads),
        to_query_tiles(offset - known_lse, kv_heads, -math.inf)[..., 0],
    )
    score_blocks = _compute_block_scores
    if use_triton(inputs.q):
        from hf_rope_ext.sparse_prefill.triton_kernel import compute_block_scores as score_blocks
    tiles = max(1, _get_max_elements(projected_q) // (kv_heads * projected_q.shape[2] * keys // BLOCK))
    batches = zip(projected_q.split(tiles, 1), base.split(tiles, 1), strict=True)
    scores = torch.cat([score_blocks(q, projected_k, batch_base) for q, batch_base in batches], 1)
    # A NaN key or query selects every block, so that the NaN propagates.
    counts = (~(scores < threshold) | base.isnan().any(2, keepdim=True)).sum(2)
    return BlockList(
        scores.argsort(dim=2, descending=True, stable=True), _round_up_counts(counts).clamp(1, keys // BLOCK)
    )


def _get_max_elements(like: torch.Tensor) -> int:
    return _CPU_ELEMENTS if like.is_cpu else _ACCELERATOR_ELEMENTS


def _round_up_counts(counts: torch.Tensor) -> torch.Tensor:
    """Round up to three significant bits, so that `attend_gathered` can batch tiles with equal counts."""
    granularity = 1 << (counts.clamp_min(4).float().log2().long() - 2)
    return counts + -counts % granularity


def _compute_block_scores(q: torch.Tensor, k: torch.Tensor, base: torch.Tensor) -> torch.Tensor:
    """(kv_heads, tiles, blocks), from q (kv_heads, tiles, rows, rank) and each row's offset minus its softmax LSE."""
    row_scores = torch.stack([_compute_max_products(*head) for head in zip(q.flatten(1, 2), k, strict=True)])
    row_scores = row_scores.to(base.dtype).clamp_min_(0).add_(base.flatten(1)[:, None])
    row_scores.clamp_(-MAX_EXPONENT, MAX_EXPONENT).exp2_()
    row_scores.div_(row_scores.sum(1, keepdim=True).clamp_min_(1))
    return row_scores.unflatten(2, base.shape[1:]).amax(3).mT


def _compute_max_products(q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
    """(blocks, rows), or some negative number where that is negative.

    Positive floats are in the same order as their bits, and a CPU compares 16-bit integers six times as fast.
    """
    size = max(1, _get_max_elements(q) // (len(q) * BLOCK))
    maxima = q.new_empty((len(k) // BLOCK, len(q)), dtype=_INTEGER_DTYPES[q.itemsize])
    products, columns = allocate_empty((min(len(k), size * BLOCK), len(q)), q), q.T.contiguous()
    for keys, out in zip(k.split(size * BLOCK), maxima.split(size), strict=True):
        bits = torch.mm(keys, columns, out=products[: len(keys)]).view(maxima.dtype)
        torch.amax(bits.view(-1, BLOCK, len(q)), 1, out=out)
    return maxima.view(q.dtype)
