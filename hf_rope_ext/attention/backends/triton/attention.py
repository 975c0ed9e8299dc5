"""Host code of the Triton attention backend: allocation and launches, with no device-to-host sync."""

import functools
from typing import Any

import torch

from hf_rope_ext.attention.backends.block_sparse import TILE, BlockList
from hf_rope_ext.attention.backends.triton import plan
from hf_rope_ext.attention.backends.triton.backward import BackwardBuffers, key_value_grad_kernel, query_grad_kernel
from hf_rope_ext.attention.backends.triton.block_sparse import block_sparse_forward_kernel
from hf_rope_ext.attention.backends.triton.forward import attention_forward_kernel, merge_splits_kernel
from hf_rope_ext.attention.backends.triton.ranges import invert_key_indices_kernel
from hf_rope_ext.attention.backends.triton.scores import KernelInputs
from hf_rope_ext.attention.inputs import AttentionInputs, AttentionOutput, allocate_grads, allocate_output
from hf_rope_ext.attention.token_order import TokenOrder
from hf_rope_ext.quantization.kv import infer_quantization_spec, is_quantized
from hf_rope_ext.quantization.spec import get_quantized_layout
from hf_rope_ext.utils.triton_launch import (
    ceil_div,
    launch_kernel,
    launch_with_descriptors,
    next_power_of_two,
    to_constexpr,
    to_strided,
)

# Smaller splits do not repay their overhead, and `merge_splits_kernel` loads all of a row's splits at once.
_MIN_SPLIT_KEYS = 256
_MAX_SPLITS = 256
_MERGE_COLUMNS = 32
_INDEX_BLOCK = 1024
# The register limit of `key_value_grad_kernel`. Above it, k and v use separate launches.
_MAX_ACCUMULATOR_COLUMNS = 256
# From this key count on, a decode step needs KV splits to saturate the GPU.
_MIN_SPLIT_DECODE_KEYS = 4096


def prefers_triton_over_sdpa(q: torch.Tensor, k: torch.Tensor, order: TokenOrder | None) -> bool:
    """Whether attention without decay or shear should use these kernels: if SDPA needs a mask, or with a cache."""
    if plan.is_decode(q, k.shape[1]) and k.shape[2] >= _MIN_SPLIT_DECODE_KEYS:
        return True
    # The fp32 tiles are built for accuracy only.
    return q.dtype != torch.float32 and (order is not None or q.shape[2] < k.shape[2])


def _prepare_inputs(inputs: AttentionInputs) -> tuple[KernelInputs, plan.KernelConstants]:
    q, k, v, shear, gamma, slopes = inputs[:6]
    device, has_token_order = q.device, inputs.order is not None
    for name, x in zip(inputs._fields, inputs, strict=True):
        if isinstance(x, torch.Tensor) and x.device != device:
            raise ValueError(f"q is on {device}, but {name} is on {x.device}. Move all inputs to one device.")

    pair_count = max(0 if x is None else x.shape[-1] for x in (shear, gamma))
    shear_and_gamma: tuple[Any, Any] = None, None
    if pair_count:  # one kernel handles both decay and shear, so a missing one is replaced with zeros
        shear = q.new_zeros(pair_count, dtype=torch.float32).expand(*q.shape[:3], -1) if shear is None else shear
        gamma = shear.new_zeros(k.shape[1], pair_count) if gamma is None else gamma
        shear_and_gamma = to_strided(shear), gamma.contiguous()

    order: list[Any] = [None] * 4
    if inputs.order is not None:
        batch, key_count = inputs.order.keys.shape
        slots = q.new_full((batch, key_count), -1, dtype=torch.int32)
        order = [*(x.contiguous() for x in inputs.order), slots]
        grid = (batch * ceil_div(key_count, _INDEX_BLOCK),)
        launch_kernel(invert_key_indices_kernel, grid, q, order[0], slots, key_count, _INDEX_BLOCK)

    slopes = None if slopes is None else slopes.contiguous()
    fields = (
        to_strided(q),
        to_strided(k),
        to_strided(v),
        *shear_and_gamma,
        slopes,
        *order,
        float(inputs.scale),
        inputs.saturation,
    )
    constants = plan.build_constants(
        q, k.shape[1], 2 * pair_count, has_alibi=slopes is not None, has_token_order=has_token_order
    )
    if is_quantized(k):
        constants = constants._replace(
            is_quantized=True,
            key_layout=get_quantized_layout(k, infer_quantization_spec(k, constants.dim, is_key=True)),
            value_layout=get_quantized_layout(v, infer_quantization_spec(v, constants.dim, is_key=False)),
        )
    return KernelInputs(*fields), constants


@functools.cache
def _bind_tile_sizes(constants: plan.KernelConstants, tile: plan.TileConfig) -> plan.KernelConstants:
    return to_constexpr(constants._replace(block_rows=tile.block_rows, block_keys=tile.block_keys))


def _launch_attention(
    kernel: Any,
    grid: tuple[int, ...],
    kernel_inputs: KernelInputs,
    constants: plan.KernelConstants,
    tile: plan.TileConfig,
    *tensors: Any,
) -> None:
    q, k = kernel_inputs.q.data, kernel_inputs.k.data
    sizes = q.shape[2], k.shape[2], _bind_tile_sizes(constants, tile)
    launcher = launch_with_descriptors if constants.use_tma else launch_kernel
    launcher(kernel, grid, q, kernel_inputs, *tensors, *sizes, num_warps=tile.num_warps, num_stages=tile.num_stages)


def _count_row_programs(q: torch.Tensor, constants: plan.KernelConstants, tile: plan.TileConfig) -> int:
    return q.shape[0] * constants.kv_heads * ceil_div(q.shape[2] * constants.group_size, tile.block_rows)


def _allocate_splits(full: torch.Tensor, split_count: int) -> torch.Tensor:
    """A buffer for `split_count` partial results of `full`, or `full` itself if there is one split."""
    return full if split_count == 1 else full.new_empty((len(full) * split_count, *full.shape[1:]), dtype=torch.float32)


def forward(inputs: AttentionInputs) -> AttentionOutput:
    q = inputs.q
    kernel_inputs, constants = _prepare_inputs(inputs)
    tiles = plan.select_tiles(q, constants)
    tile = tiles.decode
    if not plan.is_decode(q, constants.kv_heads):
        tile = tiles.forward
        constants = constants._replace(use_tma=plan.supports_tma(kernel_inputs.k.data, kernel_inputs.v.data))
    program_count = _count_row_programs(q, constants, tile)
    split_count = plan.get_split_count(q.device, program_count, min(_MAX_SPLITS, inputs.k.shape[2] // _MIN_SPLIT_KEYS))

    results = allocate_output(inputs)
    split_buffers = [to_strided(_allocate_splits(full, split_count)) for full in results]
    _launch_attention(
        attention_forward_kernel, (program_count, split_count), kernel_inputs, constants, tile, *split_buffers
    )
    if split_count > 1:
        grid = q.shape[:3].numel(), ceil_div(constants.dim, _MERGE_COLUMNS)
        sizes = q.shape[2], split_count, next_power_of_two(split_count), _MERGE_COLUMNS
        launch_kernel(
            merge_splits_kernel, grid, q, *split_buffers, *map(to_strided, results), *sizes, to_constexpr(constants)
        )
    return results


def forward_block_sparse(inputs: AttentionInputs, blocks: BlockList) -> AttentionOutput:
    kernel_inputs, constants = _prepare_inputs(inputs)
    tile, results = plan.select_tiles(inputs.q, constants).forward, allocate_output(inputs)
    constants = constants._replace(use_tma=plan.supports_tma(kernel_inputs.k.data, kernel_inputs.v.data))
    grid = (blocks.counts.numel() * ceil_div(TILE * constants.group_size, tile.block_rows),)
    _launch_attention(
        block_sparse_forward_kernel,
        grid,
        kernel_inputs,
        constants,
        tile,
        *map(to_strided, results),
        *(tensor.contiguous() for tensor in blocks),
    )
    return results


def backward(
    inputs: AttentionInputs, out: torch.Tensor, softmax_lse: torch.Tensor, grad: torch.Tensor
) -> list[torch.Tensor]:
    q = inputs.q
    (batch, _, query_count, _), key_count = q.shape, inputs.k.shape[2]
    kernel_inputs, constants = _prepare_inputs(inputs)
    tiles = plan.select_tiles(q, constants)
    grads = grad_q, grad_k, grad_v, grad_shear, grad_gamma = allocate_grads(inputs)

    damped_buffers: list[Any] = [None, None]
    d_shear = None
    if constants.damped_slices:
        size = (*q.shape[:3], constants.damped_slices * constants.slice_width)
        dtype = torch.float32 if constants.upcast_damped else q.dtype
        damped_buffers = [to_strided(q.new_empty(size, dtype=dtype)) for _ in damped_buffers]
        d_shear = to_strided(
            grad_shear if inputs.shear is not None else softmax_lse.new_empty(kernel_inputs.shear.data.shape)
        )
    saved = BackwardBuffers(
        to_strided(grad), to_strided(softmax_lse), to_strided(torch.empty_like(softmax_lse)), *damped_buffers
    )

    program_count = _count_row_programs(q, constants, tiles.query_grad)
    query_moments = softmax_lse.new_empty(1, program_count, constants.rotary_dim)
    outputs = to_strided(grad_q), d_shear, query_moments if constants.damped_slices else None
    _launch_attention(
        query_grad_kernel,
        (program_count,),
        kernel_inputs,
        constants,
        tiles.query_grad,
        saved,
        to_strided(out),
        *outputs,
    )

    program_count = batch * constants.kv_heads * ceil_div(key_count, tiles.key_value_grad.block_keys)
    split_count = plan.get_split_count(q.device, program_count, query_count // constants.max_band_size)
    key_moments = softmax_lse.new_empty(split_count, program_count, constants.rotary_dim)
    split_buffers = [_allocate_splits(full, split_count) for full in (grad_k, grad_v)]
    d_k, d_v = map(to_strided, split_buffers)
    key_columns = (constants.slice_count + constants.damped_slices) * constants.slice_width
    fits_one_launch = key_columns + constants.padded_dim <= _MAX_ACCUMULATOR_COLUMNS
    for grad_outputs in [(d_k, d_v)] if fits_one_launch else [(d_k, None), (None, d_v)]:
        _launch_attention(
            key_value_grad_kernel,
            (program_count, split_count),
            kernel_inputs,
            constants,
            tiles.key_value_grad,
            saved,
            *grad_outputs,
            key_moments if constants.damped_slices else None,
        )

    if split_count > 1:
        for full, split_buffer in zip((grad_k, grad_v), split_buffers, strict=True):
            torch.sum(split_buffer.unflatten(0, (batch, split_count)), 1, out=full)
    if grad_gamma.numel():
        # (split, batch, KV head, tile, the two dims of a rotary pair, rotary pair)
        moments = (
            buffer.view(len(buffer), batch, constants.kv_heads, -1, 2, constants.rotary_dim // 2)
            for buffer in (query_moments, key_moments)
        )
        torch.add(*(moment.sum((0, 1, 3, 4)) for moment in moments), out=grad_gamma)
    return grads
