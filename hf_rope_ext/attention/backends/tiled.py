"""The tiled torch backend: an online softmax over key tiles, whose logits are recomputed in backward.

Inside a tile e^(−γ(i−j)) is factored around the query tile's center c, as e^(−γ(i−c)) on queries and e^(γ(j−c)) on
keys. Nothing depends on absolute position, and distant keys decay toward 0 instead of overflowing. Scores are fp32 and
in base 2, because exp2 is the cheaper exponential.

Shapes in a tile: b batch rows, h KV heads, g query heads per KV head, t queries, s keys, d head dim, R rotary dims.
"""

import math
from typing import Any

import torch

from hf_rope_ext.attention.backends.tiling import MAX_EXPONENT, KeyTile, QueryTile, plan_tiles
from hf_rope_ext.attention.inputs import (
    EMPTY_LSE,
    LOG2_E,
    AttentionInputs,
    AttentionOutput,
    allocate_grads,
    allocate_output,
)
from hf_rope_ext.utils.memory import ScratchBuffers, get_compute_dtype

# A smaller decay factor is below fp32 rounding error, and would produce slow denormals.
MIN_EXPONENT = -60.0


def saturate_distance(distance: torch.Tensor, saturation: float) -> torch.Tensor:
    """s(d), for d ≥ 0."""
    return distance / (distance * saturation).add_(1) if saturation else distance


def _damp(x: torch.Tensor, factor: torch.Tensor | None) -> None:
    """Scale each rotary pair of `x` by its factor, in place."""
    if factor is not None:
        x[..., : 2 * factor.shape[-1]].unflatten(-1, (2, -1)).mul_(factor.unsqueeze(-2))


class _PreparedQueries:
    """A scaled and damped query tile, which is scored against each key tile."""

    def __init__(self, inputs: AttentionInputs, tile: QueryTile, scratch: ScratchBuffers) -> None:
        self.inputs, self.tile, self.scratch = inputs, tile, scratch
        self.order = inputs.order
        self.dtype = get_compute_dtype(inputs.q)
        self.kv_heads = inputs.k.shape[1]
        q = self.get_tile(inputs.q)
        self.shape = q.shape[:4]

        length = self.shape[3]
        if self.order is None:
            self.center: Any = inputs.k.shape[2] - inputs.q.shape[2] + tile.queries.start + length // 2
            self.offset = self._arange(-(length // 2), length)
        else:
            query_indices = self.order.queries[tile.rows, tile.queries]
            self.center = (query_indices[:, :1] + query_indices[:, -1:]) // 2
            self.offset = (query_indices - self.center).to(self.dtype)

        # A single query is at the center, so its damping is 1.
        self.damping = (
            self.compute_damping(-self.offset).unsqueeze(2) if inputs.gamma is not None and length > 1 else None
        )
        self.q = self._scale_and_damp(q, "q", self.damping)
        self.shear = None
        if inputs.shear is not None:
            self.shear = self._scale_and_damp(self.get_tile(inputs.shear), "shear", self.block_damping)

    @property
    def block_damping(self) -> torch.Tensor | None:
        return None if self.damping is None else self.damping[..., ::2]

    def get_tile(self, x: torch.Tensor) -> torch.Tensor:
        """This tile of a (batch, heads, queries, ...) tensor, as (b, h, g, t, ...)."""
        return x[self.tile.rows, :, self.tile.queries].unflatten(1, (self.kv_heads, -1))

    def to_matrices(self, x: torch.Tensor) -> torch.Tensor:
        """(b, h, g, t, n) as (b·h, g·t, n): a KV head's query heads are rows of one matmul."""
        return x.reshape(-1, self.shape[2] * self.shape[3], x.shape[-1])

    def compute_damping(self, offset: torch.Tensor) -> torch.Tensor:
        """e^(γ·offset), (b, h, tokens, R/2)."""
        assert self.inputs.gamma is not None
        exponent = offset[:, None, :, None] * (self.inputs.gamma[:, None] * LOG2_E)
        return exponent.clamp_(MIN_EXPONENT * LOG2_E, 2 * MAX_EXPONENT * LOG2_E).exp2_()

    def get_key_offsets(self, keys: slice) -> torch.Tensor:
        if self.order is None:
            return self._arange(keys.start - self.center, keys.stop - keys.start)
        return (self.order.keys[self.tile.rows, keys] - self.center).to(self.dtype)

    def _arange(self, start: int, length: int) -> torch.Tensor:
        return torch.arange(start, start + length, dtype=self.dtype, device=self.inputs.q.device).unsqueeze(0)

    def _scale_and_damp(self, x: torch.Tensor, name: str, damping: torch.Tensor | None) -> torch.Tensor:
        scaled = self.scratch(name, *x.shape).copy_(x).mul_(self.inputs.scale * LOG2_E)
        _damp(scaled, damping)
        return self.to_matrices(scaled)


class _TileScores:
    """The base-2 logits of one query tile against one key tile, and what backward needs of them."""

    def __init__(self, queries: _PreparedQueries, tile: KeyTile) -> None:
        inputs, scratch, rows = queries.inputs, queries.scratch, queries.tile.rows
        self.offset = queries.get_key_offsets(tile.keys)
        self.damping = None if inputs.gamma is None else queries.compute_damping(self.offset)
        k, v = inputs.k[rows, :, tile.keys], inputs.v[rows, :, tile.keys]
        if self.damping is not None or k.dtype != queries.dtype:
            k = scratch("k", *k.shape).copy_(k)
            _damp(k, self.damping)
        self.k, self.v = k.flatten(0, 1), scratch.upcast("v", v).flatten(0, 1)

        shape = (*queries.q.shape[:2], k.shape[2])
        self.logits = torch.bmm(queries.q, self.k.mT, out=scratch("logits", *shape))
        logits = self.logits.view(*queries.shape, -1)
        if queries.shear is not None or inputs.slopes is not None or tile.masked_from is not None:
            distance = queries.offset[:, None, None, :, None] - self.offset[:, None, None, None]
        if inputs.slopes is not None:
            logits.addcmul_(inputs.slopes.view(queries.kv_heads, -1, 1, 1), distance, value=-LOG2_E)
        if queries.shear is not None:
            self.saturated = saturate_distance(
                distance if tile.masked_from is None else distance.clamp_min(0), inputs.saturation
            )
            self.k_u = self.k[..., : 2 * queries.shear.shape[-1] : 2].contiguous()
            coupling = torch.bmm(queries.shear, self.k_u.mT, out=scratch("temporary", *shape))
            logits.addcmul_(coupling.view_as(logits), self.saturated)
        if tile.masked_from is not None:
            if queries.order is None:
                visible = distance[..., tile.masked_from :] >= 0
            else:
                masked = slice(tile.keys.start + tile.masked_from, tile.keys.stop)
                visible = queries.order.visible(rows, queries.tile.queries, masked)[:, None, None]
            logits[..., tile.masked_from :].add_(torch.where(visible, 0.0, -math.inf))


def forward(inputs: AttentionInputs) -> AttentionOutput:
    out, softmax_lse = allocate_output(inputs)
    scratch = ScratchBuffers(inputs.q)
    with torch.autocast(out.device.type, enabled=False):
        for tile in plan_tiles(inputs.q, inputs.k, inputs.order, inputs.gamma):
            queries = _PreparedQueries(inputs, tile, scratch)
            if not tile.key_tiles:
                queries.get_tile(out).zero_()
                queries.get_tile(softmax_lse).fill_(EMPTY_LSE)
                continue
            row_max: Any = None
            for key_tile in tile.key_tiles:
                scores = _TileScores(queries, key_tile)
                previous_max, row_max = (
                    row_max,
                    scores.logits.amax(-1, keepdim=True).clamp_min_(EMPTY_LSE if row_max is None else row_max),
                )
                weights = scores.logits.sub_(row_max).exp2_()
                if previous_max is None:
                    row_sum = weights.sum(-1, keepdim=True)
                    accumulator = torch.bmm(weights, scores.v, out=scratch("accumulator", *queries.q.shape))
                else:
                    rescale = previous_max.sub_(row_max).exp2_()
                    row_sum = weights.sum(-1, keepdim=True).addcmul_(row_sum, rescale)
                    # Not baddbmm, which would run one fp32 sum over all keys.
                    tile_out = torch.bmm(weights, scores.v, out=scratch("tile_out", *accumulator.shape))
                    torch.addcmul(tile_out, accumulator, rescale, out=accumulator)
            # The maximum's weight is 1, so only a fully masked query is clamped; its output is 0.
            row_sum.clamp_min_(1)
            queries.get_tile(out).copy_(accumulator.div_(row_sum).view(*queries.shape, -1))
            queries.get_tile(softmax_lse).copy_(row_sum.log2_().add_(row_max).view(*queries.shape, 1))
    return AttentionOutput(out, softmax_lse)


def _compute_gamma_grad(x: torch.Tensor, grad: torch.Tensor, offset: torch.Tensor, width: int) -> torch.Tensor:
    """Σ offset · x · grad over rows, tokens and a rotary pair's dims: (h, width). Inputs are (b, h, g, tokens, ·)."""
    products = (x[..., : 2 * width] * grad[..., : 2 * width]).mul_(offset[:, None, None, :, None])
    return products.sum((0, 2, 3)).unflatten(-1, (2, width)).sum(1)


def backward(
    inputs: AttentionInputs, out: torch.Tensor, softmax_lse: torch.Tensor, grad: torch.Tensor
) -> list[torch.Tensor]:
    grads = grad_q, grad_k, grad_v, grad_shear, grad_gamma = allocate_grads(inputs)
    for accumulated in grad_k, grad_v, grad_gamma:
        accumulated.zero_()
    scratch = ScratchBuffers(inputs.q)
    pair_count = grad_gamma.shape[-1]
    with torch.autocast(out.device.type, enabled=False):
        for tile in plan_tiles(inputs.q, inputs.k, inputs.order, inputs.gamma):
            queries = _PreparedQueries(inputs, tile, scratch)
            tile_shape, by_head = (*queries.shape, -1), queries.shape[:2]
            grad_out = queries.to_matrices(queries.get_tile(grad).to(queries.dtype)).contiguous()
            delta = (grad_out * queries.to_matrices(queries.get_tile(out))).sum(-1, keepdim=True)
            tile_lse = queries.to_matrices(queries.get_tile(softmax_lse))
            d_q = torch.zeros_like(queries.q)
            d_shear = None if queries.shear is None else torch.zeros_like(queries.shear)

            for key_tile in tile.key_tiles:
                scores = _TileScores(queries, key_tile)
                weights = scores.logits.sub_(tile_lse).exp2_()
                d_v = torch.bmm(weights.mT, grad_out, out=scratch("d_kv", *scores.v.shape))
                grad_v[tile.rows, :, key_tile.keys].add_(d_v.unflatten(0, by_head))
                d_logits = torch.bmm(grad_out, scores.v.mT, out=scratch("temporary", *weights.shape))
                d_logits.sub_(delta).mul_(weights)
                d_q.baddbmm_(d_logits, scores.k)
                d_k = torch.bmm(d_logits.mT, queries.q, out=d_v)
                if d_shear is not None and queries.shear is not None:
                    d_logits.view(tile_shape).mul_(scores.saturated)
                    d_shear.baddbmm_(d_logits, scores.k_u)
                    d_k[..., : 2 * d_shear.shape[-1] : 2].add_(torch.bmm(d_logits.mT, queries.shear))
                d_k = d_k.unflatten(0, by_head)
                if scores.damping is not None:
                    grad_gamma += _compute_gamma_grad(
                        scores.k.view_as(d_k)[:, :, None], d_k[:, :, None], scores.offset, pair_count
                    )
                    _damp(d_k, scores.damping)
                grad_k[tile.rows, :, key_tile.keys].add_(d_k, alpha=1 / LOG2_E)

            d_q = d_q.view(tile_shape)
            if queries.damping is not None:
                grad_gamma -= _compute_gamma_grad(queries.q.view(tile_shape), d_q, queries.offset, pair_count)
                _damp(d_q, queries.damping)
            queries.get_tile(grad_q).copy_(d_q.mul_(inputs.scale))
            if d_shear is not None and queries.shear is not None:
                d_shear = d_shear.view(tile_shape)
                if queries.damping is not None:
                    grad_gamma[:, ::2] -= _compute_gamma_grad(
                        queries.shear.view(tile_shape), d_shear, queries.offset, pair_count // 2
                    )
                    _damp(d_shear, queries.block_damping)
                queries.get_tile(grad_shear).copy_(d_shear.mul_(inputs.scale))
    grad_gamma /= LOG2_E
    return grads
