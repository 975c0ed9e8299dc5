"""`PrefixCache`: one sequence in a cache, which is prefilled in chunks and rolled back in place."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import TracebackType
from typing import Any, NamedTuple

import torch
from accelerate.utils import has_offloaded_params
from transformers import Cache, DynamicCache, PreTrainedConfig, PreTrainedModel, StaticCache

from hf_rope_ext.cache.access import CACHE_KEYWORD, get_past_length, get_static_capacity, release_dynamic_layers
from hf_rope_ext.cache.compact import preallocate_layers
from hf_rope_ext.cache.metadata import reserve_capacity
from hf_rope_ext.cache.snapshot import CacheSnapshot
from hf_rope_ext.config.fields import get_rope_parameters
from hf_rope_ext.config.layers import get_layer_types, get_text_config
from hf_rope_ext.modeling.adapter_types import needs_full_input
from hf_rope_ext.modeling.chunking import get_default_chunk_size, plan_chunks, run_chunks
from hf_rope_ext.modeling.context import update_context
from hf_rope_ext.modeling.lookup import get_active_settings, get_decoder
from hf_rope_ext.modeling.yarn_factors import check_yarn_limit
from hf_rope_ext.settings.names import LENGTH_DEPENDENT_TYPES

ProgressCallback = Callable[[int], object]

# The most elements in the dense mask that upstream attention builds for a chunk, or in a chunk's logits.
_CPU_ELEMENTS, _ACCELERATOR_ELEMENTS = 1 << 26, 1 << 29


class _RollbackPoint(NamedTuple):
    snapshot: CacheSnapshot
    token_ids: torch.Tensor
    factor_index: int | None


class PrefixCache:
    """`model` may be a PEFT model. `cache` must be empty, and nothing else may write to it afterwards.

    A rollback point is recorded before any change, and cleared only once the change is committed or rolled back. So
    wherever an interrupt falls, `finish_rollback` recovers a consistent state.
    """

    def __init__(self, model: PreTrainedModel, cache: Cache | None = None) -> None:
        self.cache = DynamicCache(config=get_text_config(model.config)) if cache is None else cache
        _check_cache(self.cache, model.config)
        check_supports_chunked_prefill(model.config, getattr(model, "peft_config", {}).values())
        release_dynamic_layers(self.cache)
        self.model, self.decoder = model, get_decoder(model)
        self.max_cache_len = get_static_capacity(self.cache) or None
        self.length = self._reserved_capacity = 0
        self.factor_index: int | None = None  # under per_request, the YaRN factor of every chunk
        self._pending: _RollbackPoint | None = None
        self._layers = preallocate_layers(self.cache, model.config)
        if not self._layers:  # a static sliding layer's capacity is its window
            windows = {getattr(layer, "max_cache_len", None) for layer in self.cache.layers}
            self.max_cache_len = None if self.decoder.config.sliding_window in windows else self.max_cache_len
        with torch.inference_mode(False):
            # The owner's record of the sequence, which is rolled back with the cache. The cache may hold fewer tokens.
            self.token_ids = torch.empty(0, dtype=torch.long)
            for layer in self.cache.layers:  # a counter that was created in inference mode could not be restored
                vars(layer).update({name: x.clone() for name, x in vars(layer).items() if torch.is_tensor(x)})
            self._empty_snapshot = CacheSnapshot(self.cache, 0)

    @property
    def device(self) -> torch.device:
        return get_execution_device(self.decoder.get_input_embeddings())

    @property
    def capacity(self) -> int:
        """How many tokens fit without a reallocation."""
        return self.max_cache_len or min((layer.capacity for layer in self._layers), default=sys.maxsize)

    @property
    def committed_token_ids(self) -> torch.Tensor:
        pending = self._pending
        return self.token_ids if pending is None else pending.token_ids

    def get_factor_index(self, length: int) -> int | None:
        settings = get_active_settings(self.model)
        if settings is None or not settings.schedule.per_request:
            return None
        check_yarn_limit(self.decoder.rotary_emb, torch.tensor(length))
        return int(self.decoder.rotary_emb.get_factor_index(torch.tensor(length)))

    def select_yarn_factor(self, length: int) -> None:
        """Prepare for a sequence of `length` tokens. If that needs another YaRN factor, the cache is emptied."""
        if (factor_index := self.get_factor_index(length)) != self.factor_index:
            self._pending = _RollbackPoint(self._empty_snapshot, self.token_ids, factor_index)
            self.finish_rollback()

    def check_capacity(self, token_count: int) -> None:
        if self.max_cache_len is not None and token_count > self.max_cache_len:
            raise ValueError(
                f"This needs {token_count:,} KV cache slots, but the cache has max_cache_len={self.max_cache_len}. "
                "Use fewer tokens, a larger max_cache_len, or a cache that grows."
            )

    def reserve(self, capacity: int) -> None:
        """Up to `capacity` tokens are then appended in place."""
        self.check_capacity(capacity)
        if self.max_cache_len is None:
            for layer in self._layers:
                layer.reserve(capacity)
            reserve_capacity(self.cache, capacity)
        self._reserved_capacity = capacity

    def get_chunk_size(self, limit: int | None = None, logits_per_token: int = 0) -> int:
        elements = _CPU_ELEMENTS if self.device.type == "cpu" else _ACCELERATOR_ELEMENTS
        mask_width = 0 if get_active_settings(self.model) else self.max_cache_len or self._reserved_capacity
        return max(
            1, min(limit or get_default_chunk_size(self.device), elements // max(1, logits_per_token, mask_width))
        )

    def prefill(self, token_ids: torch.Tensor, chunk_size: int, on_progress: ProgressCallback | None = None) -> None:
        """Append 1D `token_ids` through the decoder alone, so that no logits are computed."""
        for _ in self.iter_outputs(token_ids, chunk_size, on_progress, with_logits=False):
            pass

    @torch.no_grad()
    def iter_outputs(
        self, token_ids: torch.Tensor, chunk_size: int, on_progress: ProgressCallback | None, with_logits: bool
    ) -> Iterator[tuple[slice, Any]]:
        """Append 1D `token_ids`, and yield each chunk's token slice and output."""
        self.check_caching_enabled()
        # Explicit positions: a vision-language model would add the offset left by its last image.
        positions = torch.arange(self.length, self.length + len(token_ids), device=self.device)
        inputs = {"input_ids": token_ids.to(self.device)[None], "position_ids": positions[None], "use_cache": True}
        inputs[CACHE_KEYWORD] = self.cache
        if self.factor_index is not None:
            inputs = update_context(inputs, factor_index=self.factor_index)
        chunks = plan_chunks(self.decoder, inputs, chunk_size, needs_all_logits=with_logits)
        for token_slice, output in run_chunks(
            self.model if with_logits else self.decoder, self.decoder, inputs, chunks
        ):
            self.length += token_slice.stop - token_slice.start
            if on_progress:
                on_progress(token_slice.stop - token_slice.start)
            yield token_slice, output

    def check_caching_enabled(self) -> None:
        if self.decoder.training and self.decoder.gradient_checkpointing:
            raise ValueError("In training mode, gradient checkpointing can drop the cache. Call model.eval() first.")

    def rollback_on_exit(self) -> contextlib.ExitStack:
        """Return a context whose changes are discarded, unless it calls `commit`. Such contexts do not nest."""
        self.finish_rollback()
        self._pending = _RollbackPoint(CacheSnapshot(self.cache, self.length), self.token_ids, self.factor_index)
        # Not a generator, whose cleanup an interrupt could defer to a later garbage collection.
        stack = contextlib.ExitStack()
        stack.push(self._exit_context)
        return stack

    def commit(self) -> None:
        self._pending = None

    def finish_rollback(self) -> None:
        """Restore the pending rollback point, if there is one. Call it before any use that may follow an interrupt."""
        if (pending := self._pending) is not None:
            pending.snapshot.restore()
            self.length, self.token_ids = pending.snapshot.length, pending.token_ids
            self.factor_index = pending.factor_index
            self._pending = None

    def _exit_context(self, error_type: Any, error: Any, error_traceback: TracebackType | None) -> None:
        # Frames that hold views of the keys would make a later crop reallocate them.
        traceback.clear_frames(error_traceback)
        self.finish_rollback()


def get_execution_device(module: torch.nn.Module) -> torch.device:
    """For offloaded weights, this is not the device that stores them."""
    if offloaded := next(filter(has_offloaded_params, module.modules()), None):
        return torch.device(offloaded._hf_hook.execution_device)
    return next(module.parameters()).device


def check_supports_chunked_prefill(config: PreTrainedConfig, adapters: Iterable[Any] = ()) -> None:
    """Raise ValueError if prefilling in chunks would not equal one forward pass."""
    if (rope_type := (get_rope_parameters(config) or {}).get("rope_type")) in LENGTH_DEPENDENT_TYPES:
        raise ValueError(
            f"rope_type={rope_type!r} changes its frequencies as the sequence grows, so it cannot be prefilled in "
            "chunks. Use a type whose frequencies are fixed."
        )
    if any(needs_full_input(adapter) or adapter.peft_type == "XLORA" for adapter in adapters):
        raise ValueError(
            "Prompt-learning, aLoRA and X-LoRA adapters need the whole input at once, so it cannot be prefilled in "
            "chunks. Pass it to the model's own forward or generate."
        )


def _check_cache(cache: Cache, config: PreTrainedConfig) -> None:
    if not isinstance(cache, DynamicCache | StaticCache) or cache.offloading:
        kind = "An offloaded cache" if getattr(cache, "offloading", False) else f"A {type(cache).__name__}"
        raise ValueError(f"{kind} cannot be rolled back in place. Pass a CompactCache, a StaticCache or no cache.")
    if len(cache.layers) != len(get_layer_types(config)):
        raise ValueError("This cache does not have the model's layers. Build it from model.config.")
    if past_length := get_past_length(cache, config):
        raise ValueError(f"This cache already holds {past_length:,} tokens. Pass an empty one.")
