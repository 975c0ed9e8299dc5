"""`per_request`: each sequence gets the smallest YaRN factor that covers its tokens and its positions so far."""

import torch

from hf_rope_ext.cache.metadata import CacheMetadata
from hf_rope_ext.modeling.batch import BatchMetadata
from hf_rope_ext.modeling.encoding import PositionEncoding, YarnFactorIndex
from hf_rope_ext.utils.checks import require_all


def collapse_factor_index(factor_index: torch.Tensor) -> YarnFactorIndex:
    """Return an int if all indices are equal, which makes the pass as cheap as with a fixed factor."""
    if torch.compiler.is_compiling() or factor_index.is_meta or factor_index.min() != factor_index.max():
        return factor_index
    return int(factor_index.max())


def select_yarn_factors(
    encoding: PositionEncoding, batch: BatchMetadata, document_starts: torch.Tensor | None = None
) -> YarnFactorIndex:
    lengths = get_sequence_lengths(batch, document_starts)
    if not batch.is_padding_known and batch.positions is None:
        require_all(
            encoding.get_factor_index(lengths) == 0,
            "Beyond the native length, per_request needs sequence lengths. Pass a 2D attention_mask or position_ids.",
        )
    check_yarn_limit(encoding, lengths)
    return collapse_factor_index(encoding.get_factor_index(lengths))


def check_yarn_limit(encoding: PositionEncoding, lengths: torch.Tensor) -> None:
    require_all(
        lengths <= encoding.max_request_length,
        f"The sequence length exceeds the {encoding.max_request_length} tokens that per_request's largest YaRN "
        "factor covers. Shorten the input, reduce max_new_tokens, or set a larger factor in rope_scaling.",
    )


def cache_matches_factor(
    encoding: PositionEncoding,
    cache_metadata: CacheMetadata,
    past_length: int | torch.Tensor,
    lengths: torch.Tensor,
    factor_index: YarnFactorIndex,
) -> torch.Tensor:
    """Whether each sequence's cached keys, of these `lengths`, are known to be computed with `factor_index`."""
    cached_index = encoding.get_factor_index(lengths)
    if torch.is_tensor(past_length):  # compiled: reading cache_metadata would add a guard to the graph
        return (cached_index == factor_index) | (past_length == 0)
    if "choice" in cache_metadata:
        return torch.full_like(cached_index, cache_metadata["choice"]) == factor_index
    return (cached_index == factor_index) & (past_length >= cache_metadata.get("mixed_from", 0))


def check_cache_factor(
    encoding: PositionEncoding, cache_metadata: CacheMetadata, batch: BatchMetadata, factor_index: YarnFactorIndex
) -> None:
    if torch.is_tensor(batch.past_length) or batch.past_length:
        new_token_counts = batch.token_count if batch.mask is None else batch.new_token_mask.sum(-1, keepdim=True)
        require_all(
            cache_matches_factor(
                encoding,
                cache_metadata,
                batch.past_length,
                get_sequence_lengths(batch) - new_token_counts,
                factor_index,
            ),
            "The sequence needs another YaRN factor than its KV cache was computed with: under per_request the factor "
            "depends on the sequence length. Pass the full sequence to generate or with an empty cache, or set a "
            "fixed factor in rope_scaling.",
        )


def record_factor_index(cache_metadata: CacheMetadata, batch: BatchMetadata, factor_index: YarnFactorIndex) -> None:
    if isinstance(factor_index, int):
        cache_metadata["choice"] = factor_index
    elif not torch.is_tensor(batch.past_length) and (batch.token_count > 1 or not batch.past_length):
        cache_metadata["mixed_from"] = batch.past_length + batch.token_count
    elif batch.token_count > 1:  # a compiled step cannot detect whether the cache was reset
        cache_metadata.pop("choice", None)


def get_sequence_lengths(batch: BatchMetadata, document_starts: torch.Tensor | None = None) -> torch.Tensor:
    """Return (batch, 1) sequence lengths, or with `document_starts` (batch, tokens) document lengths."""
    token_counts = torch.ones(batch.size, batch.token_count, dtype=torch.long, device=batch.device)
    token_counts = token_counts if batch.mask is None else batch.new_token_mask.long()
    position_lengths = token_counts
    if (positions := batch.positions) is not None:
        position_lengths = token_counts * ((positions.amax(0) if positions.ndim == 3 else positions).long() + 1)
    if document_starts is not None and not (torch.is_tensor(batch.past_length) or batch.past_length):
        document_ids, zeros = document_starts.cumsum(-1), torch.zeros_like(token_counts)
        return (
            zeros.scatter_add(1, document_ids, token_counts)
            .scatter_reduce(1, document_ids, position_lengths, "amax")
            .gather(1, document_ids)
        )
    position_lengths = position_lengths.amax(-1, keepdim=True)
    if not batch.is_padding_known and positions is not None:
        return position_lengths
    return position_lengths.clamp_min(
        batch.past_length + batch.token_count if batch.mask is None else batch.mask.sum(-1, keepdim=True)
    )
