"""The formula of `self_extend`, dense and in fp64. It shares no code with the package's segments."""

import torch

from hf_rope_ext.attention.reference import mask_invisible_keys


def compute_reference_logits(
    q, k, inv_freq, rope, mask=None, documents=None, amplitude=1.0, scale=None, sink_logits=None
):
    """`rope` has every key. The other arguments are those of `ops.reference_chunk_logits`."""
    native, window = rope["original_max_position_embeddings"], rope["neighbor_window"]
    (batch, heads, query_count, dim), pair_count = q.shape, len(inv_freq)
    q, k = q.double(), k.double().repeat_interleave(heads // k.shape[1], 1)
    mask = torch.ones(batch, k.shape[2], dtype=torch.bool) if mask is None else mask.bool()
    earlier = torch.ones(k.shape[2], k.shape[2]).tril(-1).bool() & mask[:, None]
    if documents is not None:
        earlier = earlier & (documents[:, :, None] == documents[:, None])
    index = (earlier.sum(2) - (~mask).long()).clamp_min(0).double()  # a masked query repeats the index before it
    i, j = index[:, None, -query_count:, None], index[:, None, None, :]

    group = ((i + 1 - window) / (rope["max_relative_distance"] - window)).ceil().clamp_min(1)
    is_grouped = (i >= native) & (i - j >= window)
    grouped_distance = (i / group).floor() - (j / group).floor() + window - (window / group).floor()
    distance = torch.where(is_grouped, grouped_distance, i - j)
    assert distance[is_grouped].le(rope["max_relative_distance"]).all()

    logits = q[..., 2 * pair_count :] @ k[..., 2 * pair_count :].mT
    for pair, omega in enumerate(inv_freq.tolist()):
        x, y = (torch.complex(each[..., pair], each[..., pair + pair_count]) for each in (q, k))
        logits = logits + amplitude**2 * (x[..., None] * y.conj()[..., None, :] * torch.exp(1j * omega * distance)).real
    logits = logits * (scale or dim**-0.5)

    is_far = is_grouped & (j >= rope["sinks"])
    near = mask_invisible_keys(logits, mask, documents).masked_fill(is_far, -torch.inf)
    near_lse = near.where(is_far.any(-1, keepdim=True), 0).logsumexp(-1, keepdim=True)
    if sink_logits is not None:
        near_lse = near_lse.logaddexp(sink_logits.double().view(-1, 1, 1))
    growth = ((i + 1) / rope["contrast_start"]).clamp_min(1).log()
    return mask_invisible_keys(logits + is_far * rope["contrast"] * growth * (logits - near_lse), mask, documents)
