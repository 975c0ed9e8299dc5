"""The block-sparse forward kernel, which reads the selected key blocks in place."""

import triton
import triton.language as tl

from hf_rope_ext.attention.backends.block_sparse import BLOCK, TILE
from hf_rope_ext.attention.backends.triton.forward import update_online_softmax
from hf_rope_ext.attention.backends.triton.scores import (
    INITIAL_MAX,
    KernelInputs,
    QueryRows,
    compute_tile_logits,
    create_kv_descriptors,
    get_program_context,
    load_queries,
    load_rows,
    store_vectors,
)
from hf_rope_ext.utils.triton_launch import StridedTensor, compute_pointers

_BLOCK, _TILE = tl.constexpr(BLOCK), tl.constexpr(TILE)


@triton.jit(do_not_specialize=["query_count", "key_count"])
def block_sparse_forward_kernel(
    inputs: KernelInputs,
    out: StridedTensor,
    softmax_lse: StridedTensor,
    ranking: tl.tensor,
    counts: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    META: tl.constexpr,
) -> None:
    """Each query attends to all keys in its tile's selected blocks. One tile may use several programs."""
    programs_per_tile: tl.constexpr = (_TILE * META.group_size + META.block_rows - 1) // META.block_rows
    steps_per_block: tl.constexpr = _BLOCK // META.block_keys
    tile_count = tl.cdiv(query_count, _TILE)
    ctx, program = get_program_context(tile_count * programs_per_tile, query_count, key_count, META)
    tile = program // programs_per_tile
    start = tile * _TILE * META.group_size + program % programs_per_tile * META.block_rows
    tile_rows = load_rows(inputs, ctx, start, tl.minimum((tile + 1) * _TILE, query_count) * META.group_size, 0, META)
    rows = QueryRows(
        tile_rows.mask,
        tile_rows.head,
        tile_rows.token,
        tl.zeros_like(tile_rows.token) + key_count,
        tile_rows.first_visible,
        tile_rows.offset,
        tile_rows.slope,
    )
    q, shear = load_queries(inputs, ctx, rows, (), META)

    list_index = ctx.kv_head * tile_count + tile
    block_indices = ranking + list_index.to(tl.int64) * (key_count // _BLOCK)
    row_max = tl.full((META.block_rows,), INITIAL_MAX, tl.float32)
    row_sum = tl.zeros((META.block_rows,), tl.float32)
    accumulator = tl.zeros((META.block_rows, META.padded_dim), tl.float32)
    descriptors = create_kv_descriptors(inputs, ctx, key_count, META)
    for step in range(tl.load(counts + list_index).to(tl.int32) * steps_per_block):
        index = tl.cast(step, tl.int32)  # in the interpreter, a loop variable is a Python int
        slot = (
            tl.load(block_indices + index // steps_per_block).to(tl.int32) * _BLOCK
            + index % steps_per_block * META.block_keys
        )
        logits, _shear_factor, _k, v = compute_tile_logits(
            inputs, ctx, rows, q, shear, (), 0, slot, key_count, descriptors, META
        )
        row_max, row_sum, accumulator = update_online_softmax(row_max, row_sum, accumulator, logits, v, META)
    store_vectors(
        compute_pointers(out, ctx.batch, rows.head, rows.token), accumulator / row_sum[:, None], rows.mask, META
    )
    tl.store(compute_pointers(softmax_lse, ctx.batch, rows.head, rows.token), row_max + tl.log2(row_sum), rows.mask)
