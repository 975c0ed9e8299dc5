"""The dense fp64 reference. It shares no arithmetic with the backends that it checks."""

import torch

from hf_rope_ext.attention.lag_attention import Envelope


def reference_logits(
    q: torch.Tensor,
    k: torch.Tensor,
    phases: torch.Tensor,
    envelope: Envelope | None = None,
    *,
    mask: torch.Tensor | None = None,
    documents: torch.Tensor | None = None,
    amplitude: float = 1.0,
    scale: float | None = None,
) -> torch.Tensor:
    """(batch, heads, queries, keys) logits, −inf where the query does not see the key.

    Args:
        q, k: unrotated, (batch, heads, queries, dim) and (batch, kv_heads, keys, dim). The queries are the last keys.
        phases: (batch or 1, keys, rotary pairs), best computed in fp64 as position · ω.
        envelope: the decay and shear parameters, or None for plain attention.
        mask: (batch, keys), zero for padding.
        documents: (batch, keys), equal within a packed document.
        amplitude: the attention factor a.
        scale: 1/√dim by default.
    """
    batch, heads, queries, dim = q.shape
    group, keys, pair_count = heads // k.shape[1], k.shape[2], phases.shape[-1]
    q, k, phases = q.double(), k.double().repeat_interleave(group, 1), phases.double()
    mask = torch.ones(batch, keys, dtype=torch.bool, device=q.device) if mask is None else mask.bool()
    count = mask.cumsum(-1).double()
    distance = (count[:, -queries:, None] - count[:, None, :]).clamp_min(0)[:, None]

    def compute_pair_logits(query_pair: int, key_pair: int) -> torch.Tensor:
        """⟨q_x, k_y⟩ under `key_pair`'s phases, with each rotary pair as a complex number."""
        rotation = torch.polar(torch.ones_like(phases[..., 0]), phases[..., key_pair])[:, None]
        x = torch.complex(q[..., query_pair], q[..., query_pair + pair_count]) * rotation[..., -queries:]
        y = torch.complex(k[..., key_pair], k[..., key_pair + pair_count]) * rotation
        return amplitude**2 * (x[..., :, None] * y.conj()[..., None, :]).real

    logits = q[..., 2 * pair_count :] @ k[..., 2 * pair_count :].mT
    if envelope is None:
        logits = logits + sum(compute_pair_logits(pair_index, pair_index) for pair_index in range(pair_count))
    else:
        gamma, eta = (x.double().repeat_interleave(group, 0)[..., None, None] for x in envelope[:2])
        saturated = distance if envelope.length_scale is None else distance / (1 + distance / envelope.length_scale)
        for block in range(pair_count // 2):
            u, v = 2 * block, 2 * block + 1
            inner = (
                compute_pair_logits(u, u)
                + compute_pair_logits(v, v)
                + eta[:, block] * saturated * compute_pair_logits(v, u)
            )
            logits = logits + torch.exp(-gamma[:, block] * distance) * inner
    logits = logits * (dim**-0.5 if scale is None else scale)
    if envelope is not None and envelope.slopes is not None:
        logits = logits - envelope.slopes.to(logits)[:, None, None] * distance
    return mask_invisible_keys(logits, mask, documents)


def mask_invisible_keys(logits: torch.Tensor, mask: torch.Tensor, documents: torch.Tensor | None) -> torch.Tensor:
    queries, slots = logits.shape[2], torch.arange(logits.shape[3], device=logits.device)
    visible = (slots[-queries:, None] >= slots) & mask[:, None, :]
    if documents is not None:
        visible = visible & (documents[:, -queries:, None] == documents[:, None, :])
    return logits.masked_fill(~visible[:, None], -torch.inf)


def reference_attention(logits: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """softmax(logits) · v, with 0 for a fully masked query.

    Args:
        logits: from `reference_logits` or `reference_chunk_logits`.
        v: (batch, kv_heads, keys, dim).
    """
    fully_masked = logits.isneginf().all(-1, keepdim=True)
    weights = logits.masked_fill(fully_masked, 0).softmax(-1).masked_fill(fully_masked, 0)
    return weights @ v.double().repeat_interleave(logits.shape[1] // v.shape[1], 1)
