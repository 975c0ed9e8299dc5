"""Block scores for `sparse_prefill.selection`. Each block's matmul and maximum are fused, so logits are not stored."""

import torch
import triton
import triton.language as tl

from hf_rope_ext.attention.backends.block_sparse import BLOCK
from hf_rope_ext.attention.backends.triton import plan
from hf_rope_ext.sparse_prefill.projection import MAX_EXPONENT
from hf_rope_ext.utils.triton_launch import ceil_div, launch_kernel

_MAX_EXPONENT = tl.constexpr(MAX_EXPONENT)
# Key blocks per program of `row_scores_kernel`, and of `tile_scores_kernel`.
_BLOCKS_PER_SPLIT, _BLOCKS_PER_REDUCTION = 256, 32


def compute_block_scores(q: torch.Tensor, k: torch.Tensor, base: torch.Tensor) -> torch.Tensor:
    (kv_heads, tile_count, tile_rows, rank), block_count = q.shape, k.shape[1] // BLOCK
    row_count = tile_count * tile_rows
    split_count = ceil_div(block_count, _BLOCKS_PER_SPLIT)
    tile = plan.select_scoring_tile(q)
    row_scores = q.new_empty(
        (kv_heads, block_count, row_count), dtype=torch.float32 if q.itemsize == 4 else torch.bfloat16
    )
    sums, scores = base.new_empty(kv_heads, split_count, row_count), base.new_empty(kv_heads, tile_count, block_count)

    tensors = q.contiguous(), k.contiguous(), base.contiguous(), row_scores, sums
    sizes = row_count, block_count, rank, tile.block_rows, BLOCK, _BLOCKS_PER_SPLIT
    grid = ceil_div(row_count, tile.block_rows), split_count, kv_heads
    launch_kernel(row_scores_kernel, grid, q, *tensors, *sizes, num_warps=tile.num_warps, num_stages=tile.num_stages)
    grid = ceil_div(block_count, _BLOCKS_PER_REDUCTION), tile_count, kv_heads
    launch_kernel(
        tile_scores_kernel,
        grid,
        q,
        row_scores,
        sums.sum(1),
        scores,
        block_count,
        tile_rows,
        BLOCK,
        _BLOCKS_PER_REDUCTION,
    )
    return scores


@triton.jit(do_not_specialize=["block_count"])
def row_scores_kernel(
    q: tl.tensor,
    k: tl.tensor,
    base: tl.tensor,
    row_scores: tl.tensor,
    sums: tl.tensor,
    row_count: tl.tensor,
    block_count: tl.tensor,
    RANK: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCKS_PER_SPLIT: tl.constexpr,
) -> None:
    """Each row's score for every key block of one split, and their sum. The grid is (rows, splits, KV heads)."""
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    split = tl.program_id(1)
    head = tl.program_id(2).to(tl.int64)
    mask, columns = row < row_count, tl.arange(0, RANK)[None, :]
    queries = tl.load(q + (head * row_count + row)[:, None] * RANK + columns, mask[:, None], 0.0)
    offset = tl.load(base + head * row_count + row, mask, 0.0)
    row_sum = tl.zeros((BLOCK_ROWS,), tl.float32)
    for block in range(split * BLOCKS_PER_SPLIT, tl.minimum(block_count, (split + 1) * BLOCKS_PER_SPLIT)):
        keys = tl.load(
            k + (head * block_count + block) * BLOCK_KEYS * RANK + tl.arange(0, BLOCK_KEYS)[:, None] * RANK + columns
        )
        max_logit = tl.max(tl.dot(queries, tl.trans(keys), input_precision="ieee"), 1)
        row_score = tl.exp2(tl.minimum(tl.maximum(max_logit, 0.0) + offset, _MAX_EXPONENT))
        tl.store(row_scores + (head * block_count + block) * row_count + row, row_score, mask)
        row_sum += row_score
    tl.store(sums + (head * tl.num_programs(1) + split) * row_count + row, row_sum, mask)


@triton.jit(do_not_specialize=["block_count"])
def tile_scores_kernel(
    row_scores: tl.tensor,
    sums: tl.tensor,
    scores: tl.tensor,
    block_count: tl.tensor,
    TILE_ROWS: tl.constexpr,
    ROW_STEP: tl.constexpr,
    BLOCKS_PER_PROGRAM: tl.constexpr,
) -> None:
    """The maximum normalized score over a tile's rows, ROW_STEP at a time. The grid is (blocks, tiles, KV heads)."""
    block = tl.program_id(0) * BLOCKS_PER_PROGRAM + tl.arange(0, BLOCKS_PER_PROGRAM)
    tile = tl.program_id(1)
    head = tl.program_id(2).to(tl.int64)
    mask, row_count = block < block_count, tl.num_programs(1) * TILE_ROWS
    max_score = tl.zeros((BLOCKS_PER_PROGRAM, ROW_STEP), tl.float32)
    for start in tl.static_range(0, TILE_ROWS, ROW_STEP):
        row = tile * TILE_ROWS + start + tl.arange(0, ROW_STEP)[None, :]
        row_score = tl.load(row_scores + (head * block_count + block)[:, None] * row_count + row, mask[:, None], 0.0)
        max_score = tl.maximum(max_score, row_score * (1 / tl.maximum(tl.load(sums + head * row_count + row), 1.0)))
    tl.store(scores + (head * tl.num_programs(1) + tile) * block_count + block, tl.max(max_score, 1), mask)
