"""`ForwardPass`: the rotation and token order that all attention layers share in one forward pass."""

from typing import Any, NamedTuple

import torch

from hf_rope_ext.cache.access import CACHE_KEYWORD, get_static_capacity, release_dynamic_layers
from hf_rope_ext.cache.metadata import check_cache_settings, get_metadata
from hf_rope_ext.config.families import get_family
from hf_rope_ext.config.layers import SLIDING, get_layer_types
from hf_rope_ext.modeling.backends import uses_external_backend
from hf_rope_ext.modeling.batch import BatchMetadata
from hf_rope_ext.modeling.context import ForwardContext, get_context
from hf_rope_ext.modeling.encoding import AttentionMetadata, PositionEncoding, YarnFactorIndex
from hf_rope_ext.modeling.masks import build_placeholder_mask, build_wrapper_masks
from hf_rope_ext.modeling.packing import find_document_starts
from hf_rope_ext.modeling.partial_rotary import needs_partial_rotary
from hf_rope_ext.modeling.positions import check_consecutive_positions
from hf_rope_ext.modeling.sequence_shard import SequenceShard
from hf_rope_ext.modeling.types import Decoder
from hf_rope_ext.modeling.weights_version import (
    can_read_weights,
    check_cache_weights,
    compute_adapter_version,
    compute_weights_version,
    get_change_key,
)
from hf_rope_ext.modeling.yarn_factors import check_cache_factor, record_factor_index, select_yarn_factors
from hf_rope_ext.rotary.angles import Rotation
from hf_rope_ext.sparse_prefill.batch import SparseBatch
from hf_rope_ext.sparse_prefill.settings import parse_sparse_settings
from hf_rope_ext.utils.memoization import MemoizationScope, memoize


class LayerRole(NamedTuple):
    rotates: bool
    """Whether it uses the plugin's frequencies."""
    is_sliding: bool

    @property
    def uses_method(self) -> bool:
        return self.rotates and not self.is_sliding


def create_bypass_error(cause: str) -> RuntimeError:
    return RuntimeError(
        f"{cause}, which would lose the encoding. Call the model or its decoder, and disable any patch that "
        "replaces a layer or a forward without calling Transformers' attention interface and forwarding its "
        "keyword arguments."
    )


class ForwardPass(MemoizationScope):
    """Built from a decoder's keyword arguments, which it edits so that the decoder builds no dense mask."""

    shard: SequenceShard | None = None
    sparse_batch: SparseBatch | None = None
    layer_count = 0

    def __init__(self, decoder: Decoder, inputs: dict[str, Any]) -> None:
        config, encoding, cache = decoder.config, decoder.rotary_emb, inputs.get(CACHE_KEYWORD)
        family, settings, context = get_family(config), encoding.settings, get_context(inputs)
        self.encoding: PositionEncoding = encoding
        self.has_indexer = family.indexer
        self.uses_external_backend = uses_external_backend(decoder, inputs)
        self.needs_partial_rotary = needs_partial_rotary(config, settings)
        self.deinterleaves_pairs = settings.replaces_attention and family.adjacent_pairs
        self.window: int = config.sliding_window if SLIDING in get_layer_types(config) else 0
        self.batch = batch = BatchMetadata(decoder, inputs)
        # None in a compiled step on a static cache, which attends to every slot.
        self.key_count: int | None = (
            None if torch.is_tensor(batch.past_length) else batch.past_length + batch.token_count
        )
        self.decode_scope = encoding.get_decode_scope(cache, batch.token_count, self.key_count)
        self.cache_metadata = get_metadata(cache, batch.past_length)
        self._check_cache()
        use_cache = inputs.get("use_cache")
        fills_cache = cache is not None or (getattr(config, "use_cache", False) if use_cache is None else use_cache)
        if fills_cache and can_read_weights():
            self._update_weights_version(decoder, context)
        if cache is not None and self.key_count == batch.token_count:
            release_dynamic_layers(cache)

        self.document_starts = find_document_starts(decoder, batch, inputs, self.uses_external_backend)
        if self.uses_external_backend and context.wrapper_mask is not None and context.wrapper_mask.is_builder_bypassed:
            inputs["attention_mask"] = build_wrapper_masks(config, batch, inputs, decoder.dtype)
        if not torch.compiler.is_compiling():
            vars(encoding)["has_run"] = True
            if self.document_starts is not None:
                self.cache_metadata["packed"] = True

        key_count, order = self.key_count or get_static_capacity(cache), None
        positions = batch.cache_positions.unsqueeze(0) if batch.positions is None else batch.positions
        if not self.uses_external_backend:
            order = batch.build_order(self.document_starts, key_count)
            inputs["attention_mask"] = build_placeholder_mask(config, batch)
        self.factor_index = self._select_factor_index(context) if settings.schedule.per_request else 0
        # After the factor's check, to which a cache with no settings is a rebuilt one. A compiled step that wrote to
        # the dict would guard on all of it.
        if self.cache_metadata.get("settings") != encoding.settings_json:
            self.cache_metadata["settings"] = encoding.settings_json
        if (native_length := settings.method_native_length) and key_count > native_length:
            check_consecutive_positions(batch, order, settings)
        self.metadata = encoding.build_metadata(positions, key_count, order, self.factor_index)
        self.window_rotation = self.metadata.rotation
        if self.window and settings.replaces_attention and not family.sliding_rope:
            self.window_rotation = encoding.compute_rotation(positions, self.factor_index)
        # Packed documents are dense, so that no block holds keys of two.
        if context.is_sparse and self.document_starts is None and self.key_count is not None:
            sparse_settings = parse_sparse_settings(config._attn_implementation)
            self.sparse_batch = SparseBatch(sparse_settings, batch.size, batch.token_count, self.key_count, batch.mask)

        if family.layout is None and batch.positions is not None:
            inputs["position_ids"] = batch.text_positions  # these decoders take one axis only
        elif batch.positions is not None and batch.positions.ndim == 2:
            inputs["position_ids"] = batch.positions.expand(
                4, batch.size, -1
            )  # these decoders detect packed documents in it

    def _select_factor_index(self, context: ForwardContext) -> YarnFactorIndex:
        index = context.factor_index
        index = select_yarn_factors(self.encoding, self.batch, self.document_starts) if index is None else index
        index = index if isinstance(index, int) else index.to(self.batch.device)
        if not context.is_cache_checked:
            check_cache_factor(self.encoding, self.cache_metadata, self.batch, index)
        record_factor_index(self.cache_metadata, self.batch, index)
        return index

    def _check_cache(self) -> None:
        metadata, past_length = self.cache_metadata, self.batch.past_length
        if metadata.get("packed"):
            raise ValueError(
                "The KV cache holds packed documents, so it cannot be continued. Use one sequence per document."
            )
        if not torch.is_tensor(past_length) and past_length:
            check_cache_settings(metadata, self.encoding.settings_json)

    def _update_weights_version(self, decoder: Decoder, context: ForwardContext) -> None:
        """Compare or record it once for each input, and in a decode step only if `get_change_key` has changed."""
        metadata, is_step = self.cache_metadata, self.batch.token_count == 1 and not context.is_cache_checked
        change_key = get_change_key(decoder) if is_step else None
        is_checked = context.is_cache_checked or (is_step and metadata.get("change_key") == change_key)
        if decoder.training and torch.is_grad_enabled():
            # A training step may continue a cache across weight updates, so only the adapters are compared.
            version = compute_adapter_version(decoder)
            check_cache_weights(metadata, version)
            metadata.setdefault("weights", version)
            change_key = None
        elif not (is_checked and "sample_hash" in metadata.get("weights", ())):
            version = compute_weights_version(decoder, self.encoding.has_run)
            check_cache_weights(metadata, version)
            metadata["weights"] = version
        metadata["change_key"] = change_key

    def get_rotation(self, role: LayerRole) -> Rotation:
        return self.window_rotation if role.is_sliding else self.metadata.rotation

    def get_metadata(self, role: LayerRole, k: torch.Tensor) -> AttentionMetadata:
        metadata = self.metadata
        if role.is_sliding:
            sizes = k.shape[2], self.window
            metadata = memoize(
                self, _build_window_metadata, metadata.rotation, self.batch, self.document_starts, *sizes
            )
        elif not role.rotates:
            metadata = memoize(self, AttentionMetadata, metadata.rotation, metadata.order)
        if metadata.rotation.cos.device == k.device:
            return metadata
        return memoize(self, AttentionMetadata.to, metadata, k.device)

    def select_filled_slots(self, states: torch.Tensor, role: LayerRole) -> torch.Tensor:
        """Return a cache's keys or values without a static cache's empty slots."""
        slot_count, key_count = states.shape[2], self.key_count
        if key_count is None or self.shard or slot_count == key_count:
            return states
        if slot_count < (min(key_count, self.window - 1 + self.batch.token_count) if role.is_sliding else key_count):
            raise ValueError(
                f"The cache returned {slot_count} of this sequence's {key_count} keys. hf-rope-ext needs them all, in "
                "order: use a DynamicCache or a large enough StaticCache, with no window or eviction."
            )
        return states[:, :, :key_count]

    def count_layer(self) -> None:
        """The decoder checks that no layer was bypassed. A checkpointed layer counts again, but only after that."""
        if torch.compiler.is_compiling():
            torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(_increment_layer_count, self)
        else:
            _increment_layer_count(self)


def _increment_layer_count(forward_pass: ForwardPass) -> None:
    forward_pass.layer_count += 1


def _build_window_metadata(
    rotation: Rotation, batch: BatchMetadata, document_starts: torch.Tensor | None, key_count: int, window: int
) -> AttentionMetadata:
    return AttentionMetadata(rotation, batch.build_order(document_starts, key_count, window))
