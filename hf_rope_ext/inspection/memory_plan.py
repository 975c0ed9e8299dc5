"""Builds the report of `inspect --memory`: the maximum length per precision, and code to load the best option."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from hf_rope_ext.inspection.advice import get_default_length, get_length_advice, select_rope_scaling
from hf_rope_ext.inspection.description import get_weight_caveats
from hf_rope_ext.inspection.loading_code import generate_loading_code
from hf_rope_ext.inspection.memory_budget import AS_SAVED, MemoryBudget, PrecisionOption
from hf_rope_ext.inspection.requirements import ComputeCapability, detect_compute_capability, list_required_packages
from hf_rope_ext.inspection.sources import SavedModel

_FP8_ADVICE = (
    "If the model's makers publish an FP8 checkpoint and the GPU has compute capability 8.9 or higher, run inspect on "
    "that too. It has FP8 kernels, whereas torchao dequantizes each matrix for each matmul."
)
_LLM_INT8_CAVEAT = (
    "This checkpoint uses LLM.int8, whose outputs depend on how a text is split into prefill chunks. Prefer the "
    "unquantized checkpoint, which torchao quantizes on load, or the makers' FP8 checkpoint."
)


def build_memory_plan(
    source: SavedModel,
    rope_scaling: Mapping[str, Any] | None,
    device_count: int,
    device_bytes: int,
    length: int | None,
    cpu: bool,
    compute_capability: ComputeCapability | None = None,
) -> dict[str, Any]:
    """Return the JSON-serializable report. `length` is the target sequence length, or None for the default."""
    if source.adapter:
        raise ValueError(f"--memory requires a checkpoint, but {source.name} is an adapter. Pass {source.base.name}.")
    capability = compute_capability or detect_compute_capability()
    budget = MemoryBudget(source.load_config(rope_scaling), device_bytes, device_count, cpu, capability)
    target_length = length or get_default_length(source, rope_scaling)
    best = budget.select_option(target_length)
    report: dict[str, Any] = {
        "cards": device_count,
        "card_bytes": device_bytes,
        "usable_bytes": device_count * budget.usable_device_bytes,
        "piece": budget.prefill_chunk_size,
        "wanted": target_length,
        "choices": [_serialize_option(budget, option) for option in budget.options],
        "best": None,
        "notes": get_weight_caveats(budget.config),
    }
    report["notes"] += filter(None, [budget.dequantization_note])
    report["notes"] += [_LLM_INT8_CAVEAT] * bool(budget.weight_options[AS_SAVED].quantization.get("load_in_8bit"))
    if supported_length := min(target_length, best.longest):
        devices = budget.plan_devices(best.weights, best.cache, supported_length)
        packages = list_required_packages(budget.meta_model, budget.weight_options[best.weights].quantization, cpu)
        override = select_rope_scaling(source, rope_scaling, supported_length)
        layer_ranges = [indices for indices, _ in devices]
        report["best"] = _serialize_option(budget, best) | {
            "tokens": supported_length,
            "need": dataclasses.asdict(budget.estimate_memory(best.weights, best.cache, supported_length)),
            "devices": [{"layers": len(indices), "bytes": estimate.total} for indices, estimate in devices],
            "packages": packages,
            "code": generate_loading_code(source.name, budget, best, override, layer_ranges, packages),
        }
        report["notes"] += [_FP8_ADVICE] * (best.weights == "8 bits" and not cpu)
        report["notes"] += [] if rope_scaling else get_length_advice(source, supported_length)
    return report


def _serialize_option(budget: MemoryBudget, option: PrecisionOption) -> dict[str, Any]:
    return dataclasses.asdict(option) | {
        "cache": str(option.cache),
        "weight_bytes": budget.weight_options[option.weights].total_bytes,
    }
