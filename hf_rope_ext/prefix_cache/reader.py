"""`Reader`."""

import functools
import operator
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Concatenate, NamedTuple, NoReturn, ParamSpec, Self, TypeVar

import torch
from transformers import Cache, PreTrainedModel
from transformers.generation.utils import GenerateDecoderOnlyOutput

from hf_rope_ext.cache.access import get_past_length
from hf_rope_ext.cache.buffer import add_growth_margin
from hf_rope_ext.cache.metadata import WeightsVersion, get_metadata, set_metadata
from hf_rope_ext.modeling.change_counters import AdapterSwitchMonitor
from hf_rope_ext.modeling.weights_version import (
    WEIGHTS_MISMATCH_MESSAGE,
    compute_weights_version,
    describe_version_difference,
    differs_only_in_counters,
)
from hf_rope_ext.prefix_cache import storage
from hf_rope_ext.prefix_cache.cache import PrefixCache
from hf_rope_ext.prefix_cache.completion import CompletionRequest
from hf_rope_ext.prefix_cache.fingerprint import (
    Fingerprint,
    compute_fingerprint,
    compute_weights_checksum,
    describe_difference,
    describe_model,
    warm_up_quantized_weights,
)
from hf_rope_ext.utils.progress import create_progress_bar

TokenIds = torch.Tensor | Sequence[int] | Sequence[Sequence[int]]
_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_Reader = TypeVar("_Reader", bound="Reader")

_MIN_RESERVE = 4096


class _ModelState(NamedTuple):
    """The model at the start of a call."""

    monitor: AdapterSwitchMonitor
    version: WeightsVersion


def get_default_reserve(prefix_length: int) -> int:
    """Return the number of cache slots to preallocate after a prefix, for a prompt and its completion."""
    return max(_MIN_RESERVE, prefix_length // 32)


def _with_lock(
    method: Callable[Concatenate[_Reader, _Parameters], _Result],
) -> Callable[Concatenate[_Reader, _Parameters], _Result]:
    """Not a generator-based context manager, which an interrupt could leave holding the lock."""

    def run_as_owner(reader: _Reader, /, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        try:
            reader._lock_owner = threading.get_ident()
            # Tensors that were created in inference mode could not be appended to outside it.
            with torch.inference_mode(False), torch.no_grad():
                reader._prefix.finish_rollback()
                return method(reader, *args, **kwargs)
        finally:
            reader._lock_owner = None

    @functools.wraps(method)
    def run_locked(reader: _Reader, /, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        if reader._lock.locked() and reader._lock_owner == threading.get_ident():
            raise RuntimeError(
                f"Reader.{method.__name__} was called from inside another call of this reader, as by a streamer or a "
                "hook. Call it after that call returns."
            )
        with reader._lock:
            return run_as_owner(reader, *args, **kwargs)

    return run_locked


class Reader:
    """Prefills a text once, and generates from that state any number of times.

    Args:
        model: a language model of a supported family, or a PEFT model around one.
        cache: an empty `CompactCache` or `StaticCache`. By default the cache grows, and has the model's dtype.
    """

    def __init__(self, model: PreTrainedModel, cache: Cache | None = None) -> None:
        self._prefix = PrefixCache(model, cache)
        with torch.inference_mode(False):
            warm_up_quantized_weights(model)
        self._reserved_tokens = 0
        self._model_description: Fingerprint | None = None
        self._weights_checksum: str | None = None  # of the weights that filled the cache
        # A streamer gets its last token before the generating thread has rolled the cache back.
        self._lock = threading.Lock()
        self._lock_owner: int | None = None

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError("A Reader cannot be copied or pickled. Use reader.save and Reader.load instead.")

    @_with_lock
    def _finish_rollback(self) -> None:
        """`_with_lock` completes an interrupted rollback."""

    @property
    def model(self) -> PreTrainedModel:
        return self._prefix.model

    @property
    def cache(self) -> Cache:
        if not self._lock.locked():
            self._finish_rollback()
        return self._prefix.cache

    @property
    def ids(self) -> torch.Tensor:
        """The token ids of the text, as (1, tokens)."""
        return self._prefix.committed_token_ids[None].clone()

    @_with_lock
    def read(self, ids: TokenIds) -> Self:
        """Append to the text. If that fails or is interrupted, the text stays as it was.

        Args:
            ids: token ids, as a list or a tensor of shape (tokens,) or (1, tokens).
        """
        new_ids = self._parse_ids(ids)
        self._prefill(torch.cat([self._prefix.token_ids, new_ids]), self._check_state())
        return self

    @_with_lock
    def reserve(self, tokens: int) -> Self:
        """Preallocate cache slots after the text. Once a text has been read, this reallocates its keys and values.

        Args:
            tokens: the most tokens of one prompt and its completion together.
        """
        self._check_state()
        prefix, token_count = self._prefix, operator.index(tokens)
        if token_count < 0:
            raise ValueError(f"tokens={token_count} must not be negative.")
        prefix.check_capacity(len(prefix.token_ids) + token_count)
        if len(prefix.token_ids) and prefix.capacity < len(prefix.token_ids) + token_count:
            prefix.reserve(len(prefix.token_ids) + token_count)
        self._reserved_tokens = token_count
        return self

    @_with_lock
    def generate(self, ids: TokenIds, **options: Any) -> torch.Tensor | GenerateDecoderOnlyOutput:
        """Generate from the text followed by a prompt. The text stays as it was.

        Args:
            ids: the prompt's token ids, as in `read`.
            options: those of `model.generate`.

        Returns:
            `ids` and the new tokens, as (1, tokens): what `model.generate` returns, without the text.
        """
        if not len(prompt_ids := self._parse_ids(ids)):
            raise ValueError("ids is empty. To continue the text, leave its last token out of read and pass it here.")
        state = self._check_state()
        prefix, length = self._prefix, len(self._prefix.token_ids)
        prefix.select_yarn_factor(length)
        request = CompletionRequest(prefix, torch.cat([prefix.token_ids, prompt_ids]), options)
        prefix.check_capacity(request.required_capacity)
        required = request.required_capacity - length
        if required > (available := max(self._get_reserve(length), prefix.capacity - length)):
            raise ValueError(
                f"len(ids) + max_new_tokens requires {required} KV cache slots, but {available} are preallocated. "
                f"Reduce max_new_tokens or call reader.reserve({required})."
            )
        self._prefill(prefix.token_ids, state)
        with prefix.rollback_on_exit():
            output = request.generate()
        self._check_model_unchanged(state)
        return output

    @_with_lock
    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write safetensors files and a reader.json.

        Args:
            folder: the output directory. A reader that is already there stays intact until this one is complete.
        """
        self._prefill(self._prefix.token_ids, state := self._check_state())
        fingerprint = compute_fingerprint(self.model)
        self._check_model_unchanged(state)
        self._check_weights_checksum(fingerprint["weights"])
        storage.save_prefix(Path(folder).expanduser(), self._prefix, fingerprint, self._reserved_tokens)

    @classmethod
    def load(cls, model: PreTrainedModel, folder: str | os.PathLike[str]) -> Self:
        """Load a saved reader, with the kind of cache that it had.

        Args:
            model: the model that read the text, with the same weights, adapters and settings.
            folder: the directory that `save` wrote.
        """
        saved = storage.SavedPrefix(Path(folder).expanduser())
        reader = cls(model, saved.create_cache(model.config))
        if difference := describe_difference(saved.index["model"], compute_fingerprint(model)):
            raise ValueError(f"The text in {folder} was read {difference}. Load that model, or read the text again.")
        reader._model_description, reader._reserved_tokens = describe_model(model), saved.index["reserved_tokens"]
        reader._weights_checksum = saved.index["model"]["weights"]
        with torch.inference_mode(False), torch.no_grad():
            token_ids = saved.read_token_ids()
            saved.load_into(reader._prefix, token_ids, len(token_ids) + reader._get_reserve(len(token_ids)))
        reader._record_version(compute_weights_version(reader._prefix.decoder))
        return reader

    def _check_state(self) -> _ModelState:
        prefix = self._prefix
        if get_past_length(prefix.cache, self.model.config) != prefix.length:
            raise ValueError(
                "Something else has written to this reader's cache, such as model.generate. Read the text with a new "
                "Reader, on a cache that nothing else uses."
            )
        state = _ModelState(AdapterSwitchMonitor(self.model), compute_weights_version(prefix.decoder))
        description = describe_model(self.model)
        if prefix.length and self._model_description:
            if difference := describe_difference(self._model_description, description):
                raise ValueError(f"The text was read {difference}. Undo that change, or read it with a new Reader.")
            recorded_version = get_metadata(prefix.cache, prefix.length)["weights"]
            if differs_only_in_counters(recorded_version, state.version):
                self._check_weights_checksum(compute_weights_checksum(self.model))
                self._record_version(state.version)
            elif difference := describe_version_difference(recorded_version, state.version):
                raise ValueError(f"The text was read {difference}. Read it with a new Reader.")
        self._model_description = description
        return state

    def _check_weights_checksum(self, checksum: str) -> None:
        if self._prefix.length and checksum != self._weights_checksum:
            raise ValueError(f"The text was read {WEIGHTS_MISMATCH_MESSAGE}. Read it with a new Reader.")

    def _check_model_unchanged(self, state: _ModelState) -> None:
        version = compute_weights_version(self._prefix.decoder)
        if describe_version_difference(state.version, version) or state.monitor.has_switched():
            raise _create_concurrent_change_error()

    def _record_version(self, version: WeightsVersion) -> None:
        """A model with an upstream rope type does not record it."""
        cache = self._prefix.cache
        set_metadata(cache, get_metadata(cache, self._prefix.length) | {"weights": version})

    def _get_reserve(self, length: int) -> int:
        if (max_cache_len := self._prefix.max_cache_len) is not None:
            return max_cache_len - length
        return max(self._reserved_tokens, get_default_reserve(length))

    def _prefill(self, token_ids: torch.Tensor, state: _ModelState) -> None:
        """Make `token_ids` the text. The cache holds a prefix of them, unless a new YaRN factor empties it."""
        prefix, length = self._prefix, len(token_ids)
        prefix.check_capacity(length)
        prefix.select_yarn_factor(length)
        if length and prefix.capacity < length + (reserve := self._get_reserve(length)):
            is_growing = 0 < prefix.length < length  # it may grow again, which should not reallocate each time
            prefix.reserve((add_growth_margin(length) if is_growing else length) + reserve)
        if prefix.length == length:
            return
        if _has_active_dropout(self.model):
            raise ValueError("In training mode, dropout would add noise to the cache. Call model.eval() first.")
        if not prefix.length:
            self._weights_checksum = compute_weights_checksum(self.model)
        chunk_size = prefix.get_chunk_size(self.model.generation_config.prefill_chunk_size)
        with create_progress_bar("Prefill", length - prefix.length) as progress, prefix.rollback_on_exit():
            for _ in prefix.iter_outputs(token_ids[prefix.length :], chunk_size, progress.update, with_logits=False):
                if state.monitor.has_switched():
                    raise _create_concurrent_change_error()
            self._check_model_unchanged(state)
            self._record_version(state.version)
            prefix.token_ids = token_ids
            prefix.commit()

    def _parse_ids(self, ids: TokenIds) -> torch.Tensor:
        remedy = "Pass token ids, as in tokenizer(text).input_ids"
        try:
            token_ids = torch.as_tensor(ids).cpu()
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(f"{remedy}, not this {type(ids).__name__}.") from None
        if token_ids.numel() and (token_ids.is_floating_point() or token_ids.dtype == torch.bool):
            raise TypeError(f"{remedy}, not a tensor of {token_ids.dtype}.")
        if token_ids.ndim not in (1, 2) or (token_ids.ndim == 2 and len(token_ids) != 1):
            raise ValueError(
                f"ids has shape {tuple(token_ids.shape)}, but a Reader takes one sequence. A batch would need a copy "
                "of the text's cache for each: pass one prompt per call."
            )
        token_ids, vocab_size = token_ids.flatten().long(), self._prefix.decoder.config.vocab_size
        if len(token_ids) and not 0 <= token_ids.min() <= token_ids.max() < vocab_size:
            raise ValueError(f"This model's token ids run from 0 to {vocab_size - 1:,}. Use its own tokenizer.")
        return token_ids


def _create_concurrent_change_error() -> RuntimeError:
    return RuntimeError(
        "The model's weights or active adapters changed during this call, as by disable_adapter() in another thread, "
        "so its result was discarded. Repeat the call while nothing else changes the model."
    )


def _has_active_dropout(model: PreTrainedModel) -> bool:
    return any(
        module.p if isinstance(module, torch.nn.Dropout) else vars(module).get("attention_dropout")
        for module in model.modules()
        if module.training
    )
