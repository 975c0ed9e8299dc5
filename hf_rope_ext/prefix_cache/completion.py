"""One call of `generate` that continues from a cached prefix."""

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from transformers import GenerationMixin
from transformers.generation import BaseStreamer, GenerationMode

from hf_rope_ext.cache.access import CACHE_KEYWORD, get_past_length
from hf_rope_ext.config.families import get_family
from hf_rope_ext.modeling.lookup import get_active_settings
from hf_rope_ext.prefix_cache.cache import PrefixCache

_ARGUMENTS = {*inspect.signature(GenerationMixin.generate).parameters, "tokenizer", "assistant_tokenizer"}
_ARGUMENTS -= {"self", "inputs", "custom_generate", "kwargs"}
_SINGLE_SEQUENCE_MODES = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE, GenerationMode.ASSISTED_GENERATION)
# These override the checkpoint's generation config.
_FIXED_OPTIONS = {"use_cache": True, "cache_implementation": None, "prefill_chunk_size": None}


class CompletionRequest:
    """The constructor only validates. `token_ids` is the prefix followed by the prompt, in 1D."""

    def __init__(self, prefix: PrefixCache, token_ids: torch.Tensor, options: Mapping[str, Any]) -> None:
        self.prefix, self.token_ids, self.options = prefix, token_ids, dict(options)
        # The module whose `generate` and `forward` run, inside any wrapper such as PEFT's.
        modules: list[Any] = [each for each in prefix.model.modules() if isinstance(each, GenerationMixin)]
        self.model = modules[0]
        self.config, model_kwargs = self.model._prepare_generation_config(**{"generation_config": None} | self.options)
        self.mode = self.config.get_generation_mode(options.get("assistant_model"))
        self._check_options(model_kwargs.keys() - _ARGUMENTS - {"output_attentions", "output_hidden_states"})

    @property
    def max_input_length(self) -> int:
        """The most tokens that the model may process. The last generated token is never an input."""
        config, length = self.config, len(self.token_ids)
        if config.max_new_tokens is not None:
            return length + config.max_new_tokens - 1
        sources = self.options.get("generation_config"), self.model.generation_config
        is_explicit = self.options.get("max_length") or any(getattr(each, "max_length", None) for each in sources)
        return max(length, config.max_length - 1 + (0 if is_explicit else length))

    @property
    def required_capacity(self) -> int:
        """Draft tokens can run past the last generated one."""
        return self.max_input_length + (self.config.prompt_lookup_num_tokens or 0)

    def generate(self) -> Any:
        """Return what `generate` does for all of `token_ids`, without the prefix. The prompt stays in the cache."""
        prefix, start = self.prefix, self.prefix.length
        chunk_size = prefix.get_chunk_size(self.config.prefill_chunk_size)
        last_chunk_start = start + (len(self.token_ids) - start - 1) // chunk_size * chunk_size
        prefix.prefill(self.token_ids[start:last_chunk_start], chunk_size)
        input_ids = self.token_ids.to(prefix.device)[None]
        # Without these, pad ids in the prefix would be masked, and an earlier image would shift the positions.
        inputs = {
            "attention_mask": torch.ones_like(input_ids),
            "position_ids": torch.ones_like(input_ids).cumsum(1) - 1,
        }
        overrides = {key: value for key, value in _FIXED_OPTIONS.items() if getattr(self.config, key) != value}
        options: dict[str, Any] = self.options | overrides | {CACHE_KEYWORD: prefix.cache}
        if (streamer := options.get("streamer")) is not None:
            options["streamer"] = _PrefixSkippingStreamer(streamer, start)
        with contextlib.ExitStack() as stack:
            if self.mode == GenerationMode.ASSISTED_GENERATION:
                stack.enter_context(self.model.register_forward_pre_hook(self._drop_cached_tokens, with_kwargs=True))
            output = prefix.model.generate(input_ids=input_ids, **inputs, **options)  # type: ignore[operator]
        if torch.is_tensor(output):
            return output[:, start:].clone()
        fields = {key: value for key, value in output.items() if key != CACHE_KEYWORD}
        return type(output)(**fields | {"sequences": output.sequences[:, start:].clone()})

    def _drop_cached_tokens(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Assisted decoding first passes the full prompt to the model, whatever the cache holds."""
        if kwargs.get(CACHE_KEYWORD) is not self.prefix.cache:
            return None
        new_count = int(kwargs["position_ids"].max()) + 1 - get_past_length(self.prefix.cache, model.config)
        return args, kwargs | {key: kwargs[key][..., -new_count:] for key in ("input_ids", "position_ids")}

    def _check_options(self, unsupported: set[str]) -> None:
        config, options = self.config, self.options
        self.prefix.check_caching_enabled()
        if options.get("cache_implementation"):
            unsupported.add("cache_implementation")
        if options.get("use_cache") is False:
            unsupported.add("use_cache=False")
        if unsupported:
            raise ValueError(
                f"Reader.generate does not take {', '.join(sorted(unsupported))}. It takes a prompt's token ids and "
                "generate's options, and supplies the cache, the mask and the positions itself."
            )
        if self.mode not in _SINGLE_SEQUENCE_MODES or config.num_return_sequences > 1:
            cause = "num_return_sequences" if self.mode in _SINGLE_SEQUENCE_MODES else self.mode.value.replace("_", " ")
            raise ValueError(
                f"A Reader caches one copy of the prefix, and {cause} needs more. Generate one sequence per call."
            )
        if config.token_healing or getattr(config, "use_mtp", False) or getattr(config, "speculation_type", None):
            raise ValueError(
                "token_healing, use_mtp and speculation_type process the whole prompt again, which a Reader does not "
                "support. Omit them."
            )
        if self.prefix.get_factor_index(self.max_input_length) != self.prefix.factor_index:
            raise ValueError(
                f"The prefix, ids and max_new_tokens add up to {self.max_input_length:,} tokens, which need a larger "
                "YaRN factor than the KV cache was computed with: under per_request the factor depends on the length. "
                "Reduce max_new_tokens, or set a fixed factor in rope_scaling and read the text again."
            )
        if get_family(self.model.config).upstream_types_only and get_active_settings(self.model) is None:
            native_length = self.model.config.original_max_position_embeddings
            if self.prefix.length <= native_length < self.max_input_length:
                raise ValueError(
                    f"With its original settings this family drops its cache at {native_length:,} tokens, which ids "
                    "and max_new_tokens may exceed. Load it with one of this package's types."
                )


class _PrefixSkippingStreamer(BaseStreamer):
    """A streamer first gets the input. This removes the prefix from it."""

    def __init__(self, streamer: BaseStreamer, prefix_length: int) -> None:
        self.streamer, self.skip_count = streamer, prefix_length

    def put(self, value: torch.Tensor) -> None:
        skip_count, self.skip_count = self.skip_count, 0
        self.streamer.put(value[..., skip_count:])

    def end(self) -> None:
        self.streamer.end()
