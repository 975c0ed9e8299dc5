"""Handles engines that interpret upstream settings differently from Transformers. tests/engines runs their code."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from hf_rope_ext.modeling.frequencies import compute_frequencies
from hf_rope_ext.settings.names import NATIVE_LENGTH_KEY
from hf_rope_ext.settings.resolved import Settings

_DEFAULT_BETAS = {"beta_fast": 32, "beta_slow": 1}
# vLLM enlarges its M-RoPE cache for video, and computes YaRN's ramp from the enlarged length.
_VLLM_MROPE_LENGTH_FACTOR = 4


def _get_attention_factor_ratio(settings: Settings) -> float:
    """Return the plugin's attention factor divided by the one that YaRN derives from `factor`."""
    return compute_frequencies(settings)[0].attention_factor / (1 + 0.1 * math.log(settings.schedule.options["factor"]))


def add_attn_factor(parameters: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
    """SGLang ignores `attention_factor`, and with sections fails on `mscale`. It multiplies by `attn_factor`."""
    if not parameters.keys() & {"attention_factor", "mscale"}:
        return dict(parameters)
    without_mscale = {key: value for key, value in parameters.items() if not key.startswith("mscale")}
    return without_mscale | {
        "attention_factor": compute_frequencies(settings)[0].attention_factor,
        "attn_factor": _get_attention_factor_ratio(settings),
    }


def get_engine_warnings(parameters: Mapping[str, Any], settings: Settings, family: str) -> Iterator[str]:
    """Yield a warning, with its remedy, for each difference that no single config can fix for all engines."""
    rope_type, has_sections = parameters["rope_type"], "mrope_section" in parameters
    if rope_type in ("linear", "llama3") and has_sections:
        yield f"vLLM and SGLang ignore mrope_section under {rope_type}, so image positions are wrong."
    if rope_type == "llama3" and family != "llama":
        yield "llama.cpp applies llama3 scaling only to Llama, so it computes other frequencies for this model."
    if rope_type != "yarn":
        return
    betas = {key: parameters.get(key, default) for key, default in _DEFAULT_BETAS.items()}
    if has_sections and (changed_count := _count_vllm_mismatches(settings)):
        remedy = " and ".join(f"{key} to {_VLLM_MROPE_LENGTH_FACTOR * value:g}" for key, value in betas.items())
        condition = "" if family.startswith("qwen2") else " with video pruning, and older releases such as 0.17 always,"
        yield (
            f"vLLM{condition} would compute other frequencies for {changed_count} of the "
            f"{settings.rotary_pair_count} rotary pairs. For that vLLM only, set {remedy}."
        )
    flags = [
        f"--yarn-{key.replace('_', '-')} {value:g}" for key, value in betas.items() if value != _DEFAULT_BETAS[key]
    ]
    if "attention_factor" in parameters:
        is_known = family.startswith(("llama", "qwen2", "qwen3"))
        architecture = family.replace("2_5", "2").replace("_", "") if is_known else "ARCHITECTURE"
        flags.append(
            f"--override-kv {architecture}.rope.scaling.attn_factor=float:{_get_attention_factor_ratio(settings):.7g}"
        )
    if flags:
        yield f"llama.cpp does not read these settings from a model. Run it with: {' '.join(flags)}"
    if parameters.get("truncate") is False:
        yield "llama.cpp ignores truncate=false, so it computes other frequencies."
    if "attention_factor" not in parameters and parameters.get("attn_factor", 1) != 1:
        yield f"SGLang scales by attn_factor={parameters['attn_factor']}, which Transformers and the plugin ignore."


def _count_vllm_mismatches(settings: Settings) -> int:
    options = settings.schedule.options
    vllm_schedule = replace(
        settings.schedule, options=options | {NATIVE_LENGTH_KEY: _VLLM_MROPE_LENGTH_FACTOR * options[NATIVE_LENGTH_KEY]}
    )
    plugin_inv_freq, vllm_inv_freq = (
        compute_frequencies(variant)[0].inv_freq for variant in (settings, replace(settings, schedule=vllm_schedule))
    )
    return int((~plugin_inv_freq.isclose(vllm_inv_freq, atol=0)).sum())
