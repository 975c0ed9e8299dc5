"""The formula of Dual Chunk Attention, dense and in fp64."""

import torch

from hf_rope_ext.attention.reference import mask_invisible_keys
from hf_rope_ext.methods.dual_chunk.attention import Chunks


def reference_chunk_logits(
    q: torch.Tensor,
    k: torch.Tensor,
    inv_freq: torch.Tensor,
    chunks: Chunks,
    *,
    mask: torch.Tensor | None = None,
    documents: torch.Tensor | None = None,
    amplitude: float = 1.0,
    scale: float | None = None,
    sink_logits: torch.Tensor | None = None,
) -> torch.Tensor:
    """`reference_logits` for Dual Chunk Attention.

    Args:
        q, k, mask, amplitude, scale: as in `reference_logits`.
        inv_freq: (rotary pairs,).
        chunks: the parameters of the method.
        documents: (batch, keys), non-decreasing, and equal within a packed document.
        sink_logits: (heads,), a model's learned sinks. They count towards the Z of `contrast`, but are not returned.
    """
    batch, heads, queries, dim = q.shape
    keys, pair_count, native = k.shape[2], len(inv_freq), chunks.native
    q, k = q.double(), k.double().repeat_interleave(heads // k.shape[1], 1)
    mask = torch.ones(batch, keys, dtype=torch.bool, device=q.device) if mask is None else mask.bool()
    count = mask.cumsum(-1)
    if documents is not None:
        documents = documents.contiguous()
        count = count - (count - mask.long()).gather(1, torch.searchsorted(documents, documents))
    index = (count - 1).clamp_min(0).double()
    i, j = index[:, None, -queries:, None], index[:, None, None, :]
    c_i, c_j = i - i % chunks.size, j - j % chunks.size
    distance = torch.minimum(i - c_j, torch.where(i < native, native - 1, chunks.reach - 1)) - (j - c_j)

    logits = q[..., 2 * pair_count :] @ k[..., 2 * pair_count :].mT
    for pair, omega in enumerate(inv_freq.tolist()):
        x, y = (torch.complex(z[..., pair], z[..., pair + pair_count]) for z in (q, k))
        logits = (
            logits + amplitude**2 * (x[..., :, None] * y.conj()[..., None, :] * torch.exp(1j * omega * distance)).real
        )
    log_extension = ((i + 1) / native).clamp_min(1).log()
    logits = logits * (1 + chunks.temperature * log_extension) ** 2 * (dim**-0.5 if scale is None else scale)

    far = mask_invisible_keys(c_i - c_j, mask, documents).ge(chunks.reach) & (i >= native)
    far_chunks = (far & (j == c_j)).sum(-1, keepdim=True).clamp_min(1).double()
    far = far & (j >= chunks.sinks)
    near_logits = (
        mask_invisible_keys(logits, mask, documents).masked_fill(far, -torch.inf).where(far.any(-1, keepdim=True), 0)
    )
    near_lse = near_logits.logsumexp(-1, keepdim=True)
    near_lse = near_lse if sink_logits is None else near_lse.logaddexp(sink_logits.double().view(-1, 1, 1))
    far_bias = chunks.contrast * log_extension * (logits - near_lse) - chunks.thinning * far_chunks.log()
    return mask_invisible_keys(logits + far * far_bias, mask, documents)
