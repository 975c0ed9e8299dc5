"""Loads a checkpoint, or an adapter on the model class it was trained with, and merges adapters."""

import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, load_peft_weights
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors import safe_open
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
)
from transformers.quantizers import AutoHfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils.quantization_config import QuantizationConfigMixin

import hf_rope_ext
from hf_rope_ext.conversion.copying import add_tensors, copy_files
from hf_rope_ext.conversion.source import WEIGHTS_INDEX_NAME, Source
from hf_rope_ext.inspection.on_load_quantization import build_quantization_call
from hf_rope_ext.inspection.requirements import SKIP_LIST_REQUIREMENT, find_prefix_skipped_modules
from hf_rope_ext.inspection.sources import SavedModel
from hf_rope_ext.inspection.weights import build_meta_model, get_quantization_config
from hf_rope_ext.modeling.adapter_types import needs_full_input


def load_model(source: SavedModel, rope_scaling: Mapping[str, Any] | None = None, **options: Any) -> Any:
    """Load `source` with `rope_scaling` applied. `options` are passed to `from_pretrained`."""
    return _load_with_unused_keys(source, rope_scaling, options)[0]


def create_quantization_config(
    bits: int, config: PreTrainedConfig, dtype: str | torch.dtype | None
) -> QuantizationConfigMixin | None:
    """Return the `quantization_config` that quantizes weights to `bits` on load, or None for 16."""
    if bits not in (16, 8, 4):
        raise ValueError(f"weights must be 16, 8 or 4 bits, got {bits!r}.")
    if bits == 16:
        return None
    if get_quantization_config(config):
        raise ValueError(f"weights={bits}, but {config.name_or_path} is already quantized. Remove --weights.")
    dtype_name = str(dtype or config.get_text_config().dtype or torch.float32).removeprefix("torch.")
    try:
        quantization: QuantizationConfigMixin = build_quantization_call(
            build_meta_model(config), bits, dtype_name
        ).create_instance()
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        raise ValueError(f"weights={bits} requires {package}. Run `pip install {package}`.") from error
    return quantization


def check_quantizer_available(name: str, quantization: Mapping[str, Any], device_map: str) -> None:
    """Raise ValueError if `quantization` needs a package or a device that is missing."""
    if not quantization or not AutoHfQuantizer.supports_quant_method(dict(quantization)):
        return
    try:
        AutoHfQuantizer.from_config(dict(quantization)).validate_environment(device_map={"": device_map})
    except (ImportError, RuntimeError) as error:
        raise ValueError(f"Cannot load {name} with quantized weights. {error}") from error


def _check_skip_list(name: str, config: PreTrainedConfig) -> None:
    """Raise ValueError if the installed Transformers would load a quantized layer without its scales."""
    quantization = get_quantization_config(config)
    if not (patterns := quantization.get("modules_to_not_convert")):
        return
    for module_name in find_prefix_skipped_modules(build_meta_model(config), quantization):
        if not should_convert_module(module_name, patterns):
            raise ValueError(
                f"This version of Transformers matches {name}'s modules_to_not_convert by prefix, and would load "
                f"{module_name} without its scales. Run `pip install '{SKIP_LIST_REQUIREMENT}'`."
            )


def _load_with_unused_keys(
    source: SavedModel, rope_scaling: Mapping[str, Any] | None, options: Mapping[str, Any]
) -> tuple[Any, set[str]]:
    """Return the model and the checkpoint's unexpected keys."""
    # Loading an adapter applies its settings and learned γ and η, so the override is applied afterwards.
    config = source.load_base_config() if source.adapter_settings else source.load_config(rope_scaling)
    check_language_model(source, config)
    _check_skip_list(source.base.name, config)
    tensors = load_peft_weights(source.name, "cpu") if source.adapter else {}
    is_text_adapter = tensors and not any(".language_model." in key or ".visual." in key for key in tensors)
    is_causal_lm = config.get_text_config() is config or (
        is_text_adapter and type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    )
    auto_class = AutoModelForCausalLM if is_causal_lm else AutoModelForImageTextToText
    loaded: Any = auto_class.from_pretrained(
        source.base.name, revision=source.base.revision, config=config, output_loading_info=True, **options
    )
    model, unused_keys = loaded[0], set(loaded[1]["unexpected_keys"])
    if source.adapter is None:
        return model, unused_keys
    for key, tensor in tensors.items():
        if key.endswith(("embed_tokens.weight", "embed_tokens.base_layer.weight")):  # tokens may have been added
            model.resize_token_embeddings(len(tensor), mean_resizing=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "(?s).*Found missing adapter keys")
        try:
            model = PeftModel.from_pretrained(model, source.name)
        except UserWarning as warning:
            raise ValueError(f"{source.name} does not fit {source.base.name}. {str(warning)[:200]}") from None
    return hf_rope_ext.apply(model, rope_scaling) if source.adapter_settings and rope_scaling else model, unused_keys


def check_language_model(source: SavedModel, config: PreTrainedConfig) -> None:
    """Reject models without an LM head: their head would be replaced by a randomly initialized one."""
    task = getattr(source.adapter, "task_type", None) or "CAUSAL_LM"
    other_architectures = [
        name for name in config.architectures or () if not name.endswith(("ForCausalLM", "Generation"))
    ]
    if other_architectures or task != "CAUSAL_LM":
        raise ValueError(
            f"{source.name} is a {other_architectures[0] if other_architectures else task} model, but `eval` and "
            "--merge require a causal language model. To merge it, load it with its own class and call PEFT's "
            "merge_and_unload."
        )


def _untie_embeddings(model: Any) -> None:
    """Untie the embeddings and the LM head if either has a LoRA, which would otherwise be merged into both."""
    modules: tuple[Any, Any] = model.get_input_embeddings(), model.get_output_embeddings()
    if any(isinstance(entry, BaseTunerLayer) for entry in modules):
        embedding, head = (getattr(entry, "base_layer", entry) for entry in modules)
        if head.weight is embedding.weight:
            head.weight = torch.nn.Parameter(head.weight.detach().clone())
            for config in model.config, model.config.get_text_config():
                config.tie_word_embeddings = False


def merge_adapter(source: Source, output_directory: Path) -> Source:
    """Merge an adapter into its base model and save the result to `output_directory`."""
    if needs_full_input(source.adapter) or getattr(source.base.load_config(), "quantization_config", None):
        raise ValueError("Prompt-learning and aLoRA adapters, and adapters on quantized weights, cannot be merged.")
    model, unused_keys = _load_with_unused_keys(source, None, {"dtype": "auto"})
    _untie_embeddings(model)
    model = model.merge_and_unload(safe_merge=True)
    for entry in source.base, source:  # the adapter's tokenizer, if it has one, replaces the base's
        excluded_files = {*entry.weight_files, entry.directory / WEIGHTS_INDEX_NAME}
        excluded_files |= {source.directory / "adapter_config.json", source.directory / "README.md"}
        copy_files(entry, output_directory, jordan_tensors={}, exclude=excluded_files)
    model.save_pretrained(output_directory)
    add_tensors(
        Source(output_directory),
        _read_unloaded_tensors(source.base, Source(output_directory), model.config, unused_keys),
    )
    return Source(output_directory)


def _read_unloaded_tensors(
    base: Source, merged: Source, config: PreTrainedConfig, unused_keys: set[str]
) -> dict[str, torch.Tensor]:
    """Read the `unused_keys` tensors and the draft layers, which Transformers silently skips but other engines use."""
    unloaded, merged_keys = {}, merged.get_weight_map()
    for key, file in base.get_weight_map().items():
        layer = re.match(r"(?:(?:language_)?model\.)*layers\.(\d+)\.", key)
        is_extra = layer and int(layer[1]) >= config.get_text_config().num_hidden_layers
        if (key in unused_keys or is_extra or re.search(r"(^|\.)mtp[._]", key)) and key not in merged_keys:
            with safe_open(file, "pt") as tensors:
                unloaded[key] = tensors.get_tensor(key)
    return unloaded
