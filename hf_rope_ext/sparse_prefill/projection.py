"""A low-rank projection of queries and keys whose dot products approximate the logits."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from hf_rope_ext.attention.backends.kv_splits import get_max_split_elements
from hf_rope_ext.attention.inputs import LOG2_E, AttentionInputs
from hf_rope_ext.quantization.kv import dequantize_kv, infer_quantization_spec, is_quantized
from hf_rope_ext.utils.memory import ScratchBuffers, allocate_empty, get_compute_dtype

# The approximate sample sizes for estimating the covariances.
_SAMPLED_QUERIES, _SAMPLED_KEYS = 512, 2048
_ITERATIONS = 3
# Exponentials of projected logits are clamped to 2^±MAX_EXPONENT, to keep their sum finite and avoid denormals.
MAX_EXPONENT = 60.0


class LowRankProjection(NamedTuple):
    """A logit in base 2 is about `q` · `k` + `offset`."""

    q: torch.Tensor  # (1, heads, queries, rank)
    k: torch.Tensor  # (kv_heads, keys, rank). The mean key's is 0.
    offset: torch.Tensor  # (1, heads, queries, 1): the mean key's logit


def project_low_rank(inputs: AttentionInputs, rank: int) -> LowRankProjection:
    q, (_, kv_heads, keys, _) = inputs.q, inputs.k.shape
    compute_dtype, scratch = get_compute_dtype(q), ScratchBuffers(q)
    rows = q[0].unflatten(0, (kv_heads, -1)).to(compute_dtype) * (inputs.scale * LOG2_E)
    sample = get_float_keys(inputs, _get_sample_slice(keys, _SAMPLED_KEYS), scratch).to(compute_dtype)
    mean = sample.mean(1, keepdim=True).to(q.dtype)
    query_map, key_map = _compute_projections(
        rows[:, :, _get_sample_slice(q.shape[2], _SAMPLED_QUERIES)].flatten(1, 2), sample - mean, rank
    )

    width = max(16, 1 << (rank - 1).bit_length())  # as a GPU's matmuls need
    query_map, key_map = (F.pad(matrix, (0, width - rank)) for matrix in (query_map, key_map.to(q.dtype)))
    projected_k = allocate_empty((kv_heads, keys, width), q)
    size = max(1, get_max_split_elements(q.device) // (kv_heads * q.shape[3]))
    for start in range(0, keys, size):
        token_slice = slice(start, start + size)
        projected_k[:, token_slice] = (get_float_keys(inputs, token_slice, scratch) - mean) @ key_map
    projected_q = (rows.flatten(1, 2) @ torch.cat([query_map, mean.mT], 2)).view(*q.shape[:3], -1)
    return LowRankProjection(projected_q[..., :-1].to(q.dtype), projected_k, projected_q[..., -1:])


def get_float_keys(inputs: AttentionInputs, token_slice: slice, scratch: ScratchBuffers) -> torch.Tensor:
    """Return the keys in `token_slice`, as (kv_heads, keys, dim) in the queries' dtype."""
    k, dim = inputs.k[:, :, token_slice], inputs.q.shape[3]
    if is_quantized(k):
        k = dequantize_kv(
            k, infer_quantization_spec(k, dim, is_key=True), allocate_empty((*k.shape[:3], dim), inputs.q), scratch
        )
    return k[0]


def _get_sample_slice(token_count: int, sample_size: int) -> slice:
    return slice(None, None, token_count // sample_size | 1)  # an odd stride avoids aliasing with powers of two


def _compute_projections(queries: torch.Tensor, keys: torch.Tensor, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The two maps, (kv_heads, dim, rank), that keep most of q · k. `keys` have a mean of 0.

    With Q and K their second moments, the keys' map A spans the leading eigenvectors of QK and has AᵀKA = I, and the
    queries' is KA. Subspace iteration finds A, since torch's eigensolvers synchronize the GPU with the host.
    """
    device = "cpu" if queries.is_mps else queries.device  # which has no fp64
    query_moment, key_moment = (
        _add_ridge((x.mT @ x / x.shape[1]).to(device).double(), 1e-5, 1e-8) for x in (queries, keys)
    )
    product = query_moment @ key_moment
    initial_dims = (query_moment * key_moment).diagonal(dim1=1, dim2=2).topk(rank).indices
    basis = product.gather(2, initial_dims[:, None].expand(-1, product.shape[1], -1))
    for iteration in range(_ITERATIONS):
        basis = product @ basis if iteration else basis
        root = torch.linalg.cholesky_ex(_add_ridge(basis.mT @ key_moment @ basis, 1e-13, 0.0), upper=True).L
        basis = torch.linalg.solve_triangular(root, basis, upper=True, left=False)
    return (key_moment @ basis).to(queries.dtype).to(queries.device), basis.to(keys.dtype).to(keys.device)


def _add_ridge(matrices: torch.Tensor, relative: float, absolute: float) -> torch.Tensor:
    """Make `matrices` positive definite in place, even if the input is one repeated token."""
    diagonal = matrices.diagonal(dim1=1, dim2=2)
    diagonal += relative * diagonal.mean(1, keepdim=True) + absolute
    return matrices
