"""Validation of vLLM's options before loading: each is accepted, set to a safe value, or rejected."""

import json
import logging
import math
import os
from bisect import bisect_left
from collections.abc import Mapping
from typing import Any

from hf_rope_ext.config.edits import resolve_in_place_edits
from hf_rope_ext.config.families import find_family
from hf_rope_ext.config.fields import get_rope_parameters, get_settings
from hf_rope_ext.config.layers import get_text_config
from hf_rope_ext.settings.names import MODEL_KEYS, YARN_1M
from hf_rope_ext.settings.registry import is_plugin_rope
from hf_rope_ext.settings.resolved import Settings
from hf_rope_ext.utils import patching
from hf_rope_ext.utils.patching import Call

RELEASES = ("0.32", "0.36")
RELEASE_REQUIREMENTS = " or ".join(f"'vllm=={release}.*'" for release in reversed(RELEASES))
ANY_RELEASE_VARIABLE = "HF_ROPE_EXT_ANY_VLLM"
VISION_ARCHITECTURES = ("Qwen3_5ForConditionalGeneration", "Qwen3_5MoeForConditionalGeneration")
ARCHITECTURES = (
    *VISION_ARCHITECTURES,
    *(f"{name}ForCausalLM" for name in ("Qwen3_5", "Qwen3_5Moe", "Qwen3Next", "Qwen3", "Qwen3Moe", "Qwen2", "Llama")),
)
SECTION_KEYS = ("mrope_section", "mrope_interleaved")

logger = logging.getLogger("vllm.hf_rope_ext")  # under vLLM's own handler


def get_served_settings(config: Any) -> Settings | None:
    """Return None for an upstream model, whose config may have any structure."""
    return get_settings(config) if find_family(config) else None


def create_serving_error(settings: Settings, condition: str, remedy: str) -> ValueError:
    return ValueError(f"hf-rope-ext cannot serve {settings.rope_type} {condition}. {remedy}")


def _suggest_alternative(settings: Settings) -> str:
    return (
        "run the model in Transformers." if settings.replaces_attention else "serve a copy from `hf-rope-ext export`."
    )


def check_release(settings: Settings, version: str) -> None:
    if ".".join(version.split(".")[:2]) not in RELEASES and os.environ.get(ANY_RELEASE_VARIABLE) != "1":
        raise create_serving_error(
            settings,
            f"on vLLM {version}: it has only been run on {' and '.join(RELEASES)}",
            f"Install {RELEASE_REQUIREMENTS}, or set {ANY_RELEASE_VARIABLE}=1 and check the log-probabilities.",
        )


def apply_nested_override(call: Call, target: Any, updates: Mapping[str, Any]) -> None:
    """Assign a `text_config` override, which merges it. vLLM would write it into the checkpoint's dict."""
    if not find_family(target):
        return call()
    remaining = dict(updates)
    for key in "rope_parameters", "rope_scaling":
        if key in remaining and (is_plugin_rope(remaining[key]) or is_plugin_rope(get_rope_parameters(target))):
            setattr(target, key, remaining.pop(key))
    return call(updates=remaining)


def configure_model(call: Call, model_config: Any, /, max_model_len: int | None) -> int:
    """Return `max_model_len`. vLLM calls this after it applies the overrides and selects the architecture."""
    resolve_in_place_edits(model_config.hf_config)
    settings = get_served_settings(model_config.hf_config)
    if settings is None:
        return call()
    if model_config.runner_type != "generate":
        remedy = f"Serve it for generation, without --speculative-config, or {_suggest_alternative(settings)}"
        raise create_serving_error(settings, f"as a {model_config.runner_type} model", remedy)
    if model_config.architecture not in ARCHITECTURES:
        remedy = (
            f"Use vLLM's own implementation of one of {', '.join(ARCHITECTURES)}, or {_suggest_alternative(settings)}"
        )
        raise create_serving_error(settings, f"in {model_config.architecture}", remedy)
    if isinstance(model_config.hf_overrides, Mapping):
        for overrides in model_config.hf_overrides, model_config.hf_overrides.get("text_config", {}):
            _check_misplaced_keys(overrides, settings, get_rope_parameters(model_config.hf_config))
    if model_config.architecture not in VISION_ARCHITECTURES:  # text has 1D positions, but sections make vLLM expect 3D
        for key in SECTION_KEYS:
            get_rope_parameters(model_config.hf_config).pop(key, None)
    return get_max_model_len(settings, get_text_config(model_config.hf_config).max_position_embeddings, max_model_len)


def _check_misplaced_keys(overrides: Mapping[str, Any], settings: Settings, parameters: Mapping[str, Any]) -> None:
    """Reject overrides that vLLM sets as config attributes, which the plugin's types do not read."""
    if "max_position_embeddings" in overrides:
        remedy = "It could be mistaken for the native length. Remove it, and use --max-model-len."
        raise create_serving_error(settings, "with max_position_embeddings in --hf-overrides", remedy)
    for key in MODEL_KEYS:
        if key in overrides and overrides[key] != parameters.get(key):
            remedy = "It would be ignored there. Move it into rope_scaling, next to rope_type."
            raise create_serving_error(settings, f"with {key} outside rope_scaling in --hf-overrides", remedy)


def get_max_model_len(settings: Settings, max_positions: int, max_model_len: int | None) -> int:
    """Replaces vLLM's rule, which would multiply the already scaled `max_positions` by the factor again."""
    schedule, requested_length = settings.schedule, max(max_model_len or 0, 0)  # −1 makes vLLM auto-fit it later
    if schedule.per_request and len(schedule.request_factors) > 1:
        max_positions = schedule.request_limits[0]
        remedy = _suggest_fixed_factor(settings, max(requested_length, max_positions + 1))
        if requested_length > max_positions:
            raise create_serving_error(settings, f"with per_request beyond {max_positions:,} tokens", remedy)
        if not requested_length:
            logger.warning("hf-rope-ext serves per_request up to %d tokens. %s", max_positions, remedy)
    if requested_length > max_positions and os.environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "").strip().lower() not in (
        "1",
        "true",
    ):
        remedy = "Lower --max-model-len, or set VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 to go beyond it."
        raise create_serving_error(
            settings, f"at {requested_length:,} tokens: max_position_embeddings is {max_positions:,}", remedy
        )
    return requested_length or max_positions


def _suggest_fixed_factor(settings: Settings, length: int) -> str:
    """Return the remedy for `per_request`: a self-contained override with the factor that covers `length`."""
    schedule, native_length = settings.schedule, settings.schedule.native_length or 1
    sufficient_factors = schedule.request_factors[bisect_left(schedule.request_limits, length) :]
    factor = sufficient_factors[0] if sufficient_factors else math.ceil(length / native_length)
    base = {} if settings.rope_type == YARN_1M else {"base_rope_type": YARN_1M}
    override = {"rope_scaling": {"rope_type": settings.rope_type, **base, "factor": factor}}
    return (
        "vLLM shares cached keys between requests, so they need one factor. "
        f"For up to {round(factor * native_length):,} tokens, pass --hf-overrides '{json.dumps(override)}', "
        "with any other settings that you have there."
    )


def configure_engine(call: Call, vllm_config: Any, /) -> None:
    model_config = vllm_config.model_config
    if model_config is not None and (settings := get_served_settings(model_config.hf_config)):
        import vllm

        check_release(settings, vllm.__version__)
        patching.check_compatibility()
        _check_engine_options(vllm_config, settings)
        native_length = settings.method_native_length
        if native_length and model_config.max_model_len > native_length and model_config.multimodal_config:
            _disable_multimodal_inputs(model_config.multimodal_config, settings, native_length)
        if settings.replaces_attention and not model_config.enforce_eager:
            logger.warning("hf-rope-ext runs %s eagerly, without compilation or CUDA graphs.", settings.rope_type)
            model_config.enforce_eager = True
    return call()


def _check_engine_options(vllm_config: Any, settings: Settings) -> None:
    parallel, multimodal_config = vllm_config.parallel_config, vllm_config.model_config.multimodal_config
    unsupported_options = {
        "--speculative-config": vllm_config.speculative_config,
        "--video-pruning-rate": multimodal_config and multimodal_config.is_multimodal_pruning_enabled(),
    }
    if settings.replaces_attention:
        unsupported_options |= {
            "--pipeline-parallel-size": parallel.pipeline_parallel_size > 1,
            "--decode-context-parallel-size": (parallel.decode_context_parallel_size or 1) > 1,
            "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
            "--enable-dbo or --ubatch-size": parallel.use_ubatching,
            "--kv-transfer-config or --kv-offloading-size": vllm_config.kv_transfer_config
            or vllm_config.cache_config.kv_offloading_size,
        }
        check_cache_dtype(settings, vllm_config.cache_config.cache_dtype, vllm_config.model_config.dtype)
    for option in filter(unsupported_options.get, unsupported_options):
        raise create_serving_error(
            settings, f"with {option}", f"Remove that option, or {_suggest_alternative(settings)}"
        )


def check_cache_dtype(settings: Settings, cache_dtype: str, dtype: Any) -> None:
    if cache_dtype not in ("auto", str(dtype).removeprefix("torch.")):
        remedy = "Its attention reads keys in the model's dtype: pass --dtype bfloat16 --kv-cache-dtype bfloat16."
        raise create_serving_error(settings, f"with a {cache_dtype} KV cache", remedy)


def _disable_multimodal_inputs(multimodal_config: Any, settings: Settings, native_length: int) -> None:
    """Beyond the native length the method requires consecutive positions, which image tokens do not have."""
    remedy = f"For images and video, pass --max-model-len {native_length} or use yarn-1M."
    if multimodal_config.enable_mm_embeds or any(
        map(multimodal_config.get_limit_per_prompt, multimodal_config.limit_per_prompt)
    ):
        raise create_serving_error(settings, f"with images or video beyond {native_length:,} tokens", remedy)
    if not multimodal_config.language_model_only:
        logger.warning(
            "hf-rope-ext serves %s beyond %d tokens on text only. %s", settings.rope_type, native_length, remedy
        )
        multimodal_config.language_model_only = True
