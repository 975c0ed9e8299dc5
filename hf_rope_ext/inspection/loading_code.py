"""Generates the code that `inspect --memory` prints."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from hf_rope_ext.inspection.device_map import ModelLayout
from hf_rope_ext.inspection.memory_budget import MemoryBudget, PrecisionOption
from hf_rope_ext.inspection.python_code import format_value


def generate_loading_code(
    model_name: str,
    budget: MemoryBudget,
    option: PrecisionOption,
    rope_scaling: Mapping[str, Any] | None,
    layer_ranges: Sequence[range],
    packages: Sequence[str],
) -> str:
    """Return code that defines `model` and `reader`. `layer_ranges` holds each device's layer indices."""
    auto_class = "AutoModelForCausalLM" if budget.is_causal_lm else "AutoModelForImageTextToText"
    imports, arguments = {"transformers": [auto_class]}, [format_value(model_name)]
    if rope_scaling:
        arguments.append(f"rope_scaling={format_value(rope_scaling)}")
    arguments.append(f"dtype={format_value(budget.description.dtype)}")
    if len(layer_ranges) > 1:
        device_map_lines = _generate_device_map_code(budget.layout, layer_ranges)
        arguments.append("device_map=device_map")
    else:
        device_map_lines = []
        arguments.append('device_map="cpu"' if budget.device.type == "cpu" else "device_map=0")
    if call := budget.weight_options[option.weights].call:
        for module, name in call.list_imports():
            imports.setdefault(module, []).append(name)
        keyword_lines = "".join(f"        {argument},\n" for argument in call.format_arguments())
        arguments.append(f"quantization_config={call.name}(\n{keyword_lines}    )")
    lines = [f"# pip install {shlex.join(packages)}"] * bool(packages) + ["import hf_rope_ext"]
    lines += [f"from {module} import {', '.join(names)}" for module, names in sorted(imports.items())]
    lines += ["", *device_map_lines, f"model = {auto_class}.from_pretrained("]
    lines += [*(f"    {argument}," for argument in arguments), ")"]
    bits = f"key_bits={option.cache.keys}, value_bits={option.cache.values}"
    cache = f", hf_rope_ext.CompactCache(model.config, {bits})" * option.cache.is_compact
    return "\n".join([*lines, f"reader = hf_rope_ext.Reader(model{cache})"])


def _generate_device_map_code(layout: ModelLayout, layer_ranges: Sequence[range]) -> list[str]:
    devices = dict.fromkeys(layout.first_modules, 0) | dict.fromkeys(layout.last_modules, len(layer_ranges) - 1)
    return [
        f"device_map = {format_value(devices)}",
        f"for device, layers in enumerate({format_value(list(layer_ranges))}):",
        f'    device_map |= {{f"{layout.layers_name}.{{index}}": device for index in layers}}',
    ]
