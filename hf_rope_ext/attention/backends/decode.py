"""Decode attention with Jordan's decay and shear, and ALiBi. It takes fewer ops and passes over K than `tiled`."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

from hf_rope_ext.attention.backends.sdpa import build_dense_mask
from hf_rope_ext.attention.backends.tiled import MIN_EXPONENT, saturate_distance
from hf_rope_ext.attention.backends.tiling import MAX_TILE_KEYS
from hf_rope_ext.attention.inputs import EMPTY_LSE, LOG2_E, MAX_ACCUMULATED_KEYS, AttentionInputs, AttentionOutput
from hf_rope_ext.attention.token_order import TokenOrder
from hf_rope_ext.utils.memoization import memoize
from hf_rope_ext.utils.memory import ScratchBuffers, get_compute_dtype, needs_grad

_TILE_ELEMENTS = 1 << 21
# Up to this many elements of K, per-op overhead costs more than the passes over K.
_MAX_UNTILED_ELEMENTS = 1 << 17
# Without an order, the decay is factored by blocks of keys, once there are enough blocks to repay the extra ops.
_DECAY_BLOCK_SIZE, _MIN_DECAY_BLOCKS = 128, 12


def supports_inputs(inputs: AttentionInputs) -> bool:
    q, k, v, shear, gamma = inputs[:5]
    return (
        not torch.compiler.is_compiling()
        and q.shape[2] == 1
        and k.shape[2] <= MAX_ACCUMULATED_KEYS
        and not needs_grad(q, k, v, shear, gamma)
        and not torch.is_autocast_enabled(q.device.type)
    )


class _Distances(NamedTuple):
    """Relative distances from the query to the keys, which all layers share."""

    distance: torch.Tensor  # (keys,), or (batch, 1, 1, keys) under an order
    column: torch.Tensor  # the same, (batch or 1, 1, keys, 1)
    saturated: torch.Tensor  # s(d)
    visible: torch.Tensor | None


def _compute_distances(
    order: TokenOrder | None, key_count: int, saturation: float, dtype: torch.dtype, device: torch.device
) -> _Distances:
    if order is None:
        distance, visible = torch.arange(key_count - 1, -1, -1, dtype=dtype, device=device), None
    else:
        distance = (order.queries - order.keys).clamp_min_(0).to(dtype).view(-1, 1, 1, key_count)
        visible = build_dense_mask(order)
    return _Distances(distance, distance.view(-1, 1, key_count, 1), saturate_distance(distance, saturation), visible)


def attend(inputs: AttentionInputs, layer_scope: object = None, scope: object = None) -> torch.Tensor:
    """Return the output only. Decay factors are at most 1, and one query's logits need no online softmax.

    `layer_scope` memoizes what derives from γ, and `scope` what derives from the distances.
    """
    q, k = inputs.q, inputs.k
    distances = memoize(
        scope, _compute_distances, inputs.order, k.shape[2], inputs.saturation, get_compute_dtype(q), q.device
    )
    is_short = k.is_cpu and k.numel() <= _MAX_UNTILED_ELEMENTS
    return _attend_with_sdpa(inputs, distances, layer_scope, scope) if is_short else _attend_tiled(inputs, distances)


def _compute_decay_rates(gamma: torch.Tensor, dim: int) -> torch.Tensor:
    """−γ in base 2 for each dim of a key, (kv_heads, 1, dim)."""
    return F.pad(gamma.repeat(1, 2) * -LOG2_E, (0, dim - 2 * gamma.shape[1])).unsqueeze(1)


def _attend_with_sdpa(
    inputs: AttentionInputs, distances: _Distances, layer_scope: object, scope: object
) -> torch.Tensor:
    """SDPA on damped keys, with everything else as its bias."""
    q, k, v, shear, gamma, slopes = inputs[:6]
    batch, kv_heads, key_count, dim = k.shape
    rows, dtype = q.reshape(batch, kv_heads, -1, dim), distances.distance.dtype
    if q.dtype != dtype:
        rows, k, v = rows.to(dtype), k.to(dtype), v.to(dtype)
    if gamma is not None:
        damping = (
            (distances.column * memoize(layer_scope, _compute_decay_rates, gamma, dim))
            .clamp_min_(MIN_EXPONENT * LOG2_E)
            .exp2_()
        )
        k = damping.mul_(k) if damping.shape == k.shape else damping * k
    bias = None
    if shear is not None:
        k_u = k.flatten(0, 1)[..., : 2 * shear.shape[3] : 2]
        coupled = torch.bmm(shear.reshape(batch * kv_heads, -1, shear.shape[3]), k_u.mT)
        bias = coupled.view(batch, kv_heads, -1, key_count).mul_(
            memoize(scope, torch.mul, distances.saturated, inputs.scale)
        )
    if slopes is not None:
        alibi = slopes.view(1, kv_heads, -1, 1) * -distances.distance
        bias = alibi if bias is None else bias.add_(alibi)
    if distances.visible is not None:
        bias = distances.visible if bias is None else bias.where(distances.visible, -math.inf)
    out = F.scaled_dot_product_attention(rows, k, v, bias, scale=inputs.scale).reshape(q.shape)
    return out if q.dtype == dtype else out.to(q.dtype)


def _attend_tiled(inputs: AttentionInputs, distances: _Distances) -> torch.Tensor:
    q = inputs.q
    sizes, scratch = _get_tile_sizes(inputs.k), ScratchBuffers(q)
    logits = _compute_logits(inputs, distances, sizes, scratch)
    return _apply_softmax(logits, inputs.v, distances.visible, sizes, scratch).view(q.shape).to(q.dtype)


def forward(inputs: AttentionInputs, scope: object = None, scratch: ScratchBuffers | None = None) -> AttentionOutput:
    """Like `attend`, but also return the softmax LSE. The output stays in the compute dtype, for merging."""
    q, k = inputs.q, inputs.k
    distances = memoize(
        scope, _compute_distances, inputs.order, k.shape[2], inputs.saturation, get_compute_dtype(q), q.device
    )
    sizes, scratch = _get_tile_sizes(k), scratch or ScratchBuffers(q)
    logits = _compute_logits(inputs, distances, sizes, scratch)
    out = _apply_softmax(logits, inputs.v, distances.visible, sizes, scratch)
    softmax_lse = logits.logsumexp(3).mul_(LOG2_E).clamp_min_(EMPTY_LSE)
    return AttentionOutput(out.view(q.shape), softmax_lse.view(*q.shape[:3], 1))


def _compute_logits(
    inputs: AttentionInputs, distances: _Distances, sizes: list[int], scratch: ScratchBuffers
) -> torch.Tensor:
    """(batch, kv_heads, query heads per KV head, keys), −inf for masked keys. `sizes` are the key tiles' lengths."""
    k, distance = inputs.k, distances.distance
    rows = _build_query_rows(inputs, k.shape[1], distance.dtype) * inputs.scale
    tiles = zip(_split(k, sizes, 2), _split(distance, sizes, -1), strict=True)
    products = [
        _compute_damped_products(rows, scratch.upcast("tile", keys), inputs.gamma, tile_distance)
        for keys, tile_distance in tiles
    ]
    logits = torch.cat(products, 3) if len(products) > 1 else products[0]
    if inputs.shear is not None:
        direct, coupled = logits.chunk(2, 2)
        logits = torch.addcmul(direct, coupled, distances.saturated)
    if inputs.slopes is not None:
        logits.addcmul_(inputs.slopes.view(logits.shape[1], -1, 1), distance, value=-1)
    return logits if distances.visible is None else logits.where(distances.visible, -math.inf)


def _apply_softmax(
    logits: torch.Tensor, v: torch.Tensor, visible: torch.Tensor | None, sizes: list[int], scratch: ScratchBuffers
) -> torch.Tensor:
    """softmax(logits) · v, or 0 for a fully masked query."""
    weights = logits.softmax(3) if visible is None else logits.softmax(3).where(visible, 0)
    tiles = zip(_split(weights, sizes, 3), _split(v, sizes, 2), strict=True)
    first, *rest = (tile_weights @ scratch.upcast("tile", values) for tile_weights, values in tiles)
    return sum(rest, first)


def _build_query_rows(inputs: AttentionInputs, kv_heads: int, dtype: torch.dtype) -> torch.Tensor:
    """(batch, kv_heads, rows, dim). The shear is appended as rows, which is cheaper than gathering K's u pairs."""
    q, shear = inputs.q, inputs.shear
    rows = q.reshape(len(q), kv_heads, -1, q.shape[3]).to(dtype)
    if shear is None:
        return rows
    coupling = torch.zeros_like(rows)
    coupling[..., : 2 * shear.shape[3] : 2] = shear.reshape(len(q), kv_heads, -1, shear.shape[3])
    return torch.cat([rows, coupling], 2)


def _get_tile_sizes(k: torch.Tensor) -> list[int]:
    """Return the remainder first, and then multiples of `_DECAY_BLOCK_SIZE` that fit in the processor's cache."""
    key_count = k.shape[2]
    max_keys = (_TILE_ELEMENTS if k.is_cpu else _TILE_ELEMENTS << 5) * key_count // k.numel()
    if key_count < _MIN_DECAY_BLOCKS * _DECAY_BLOCK_SIZE and key_count <= max_keys:
        return [key_count]
    width = max(_DECAY_BLOCK_SIZE, min(max_keys, MAX_TILE_KEYS) // _DECAY_BLOCK_SIZE * _DECAY_BLOCK_SIZE)
    return [
        size
        for size in (
            key_count % _DECAY_BLOCK_SIZE,
            key_count % width // _DECAY_BLOCK_SIZE * _DECAY_BLOCK_SIZE,
            *[width] * (key_count // width),
        )
        if size
    ]


def _split(x: torch.Tensor, sizes: list[int], dim: int) -> tuple[torch.Tensor, ...]:
    return x.split_with_sizes(sizes, dim) if len(sizes) > 1 else (x,)


def _compute_damped_products(
    rows: torch.Tensor, k: torch.Tensor, gamma: torch.Tensor | None, distance: torch.Tensor
) -> torch.Tensor:
    """rows · k with each rotary pair damped, (batch, kv_heads, rows, keys)."""
    if gamma is None:
        return rows @ k.mT
    width, block_count = 2 * gamma.shape[1], k.shape[2] / _DECAY_BLOCK_SIZE
    if distance.ndim == 1 and block_count >= _MIN_DECAY_BLOCKS and block_count.is_integer():
        # One table holds the decay within any block, and the query rows get the decay at each block's last key.
        gamma = torch.cat([gamma, gamma], 1)
        local_decay = _compute_decay(gamma, distance[-_DECAY_BLOCK_SIZE:] - distance[-1], MIN_EXPONENT / 2).unsqueeze(2)
        block_decay = _compute_decay(
            gamma, distance[_DECAY_BLOCK_SIZE - 1 :: _DECAY_BLOCK_SIZE], MIN_EXPONENT / 2
        ).unsqueeze(3)
        block_products = (rows[:, :, None, :, :width] * block_decay) @ (
            k[..., :width].unflatten(2, (-1, _DECAY_BLOCK_SIZE)) * local_decay
        ).mT
        products = block_products.transpose(2, 3).flatten(3)
    else:
        damping = _compute_decay(gamma, distance, MIN_EXPONENT).unsqueeze(3)
        products = rows[..., :width] @ (k[..., :width].unflatten(3, (2, -1)) * damping).flatten(3).mT
    return products if width == k.shape[3] else products.add_(rows[..., width:] @ k[..., width:].mT)


def _compute_decay(gamma: torch.Tensor, distance: torch.Tensor, min_exponent: float) -> torch.Tensor:
    """e^(−γd), (batch or 1, kv_heads, distances, γs)."""
    exponent = distance.view(-1, 1, distance.shape[-1], 1) * (gamma * -LOG2_E).unsqueeze(1)
    return exponent.clamp_min_(min_exponent * LOG2_E).exp2_()
