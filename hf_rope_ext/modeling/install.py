"""Installs the encoding in a model, at construction or later through `apply`."""

import copy
import inspect
import types
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

from hf_rope_ext.cache.metadata import mark_all_upstream_caches
from hf_rope_ext.config.consistency import check_config_matches, record_in_use
from hf_rope_ext.config.explicit import get_explicit_overrides
from hf_rope_ext.config.families import get_family
from hf_rope_ext.config.fields import (
    get_rope_parameters,
    get_settings,
    record_original_max_length,
    set_parameters,
    update_config,
)
from hf_rope_ext.config.history import copy_config_shallow, update_history
from hf_rope_ext.config.layers import SLIDING, get_layer_types, get_rotary_layers, get_text_config
from hf_rope_ext.config.overrides import MAX_LENGTH_KEY
from hf_rope_ext.modeling.backends import check_supports_sparse_prefill
from hf_rope_ext.modeling.decoder import get_decoder_hooks
from hf_rope_ext.modeling.encoding import create_encoding
from hf_rope_ext.modeling.forward_pass import LayerRole
from hf_rope_ext.modeling.frequencies import compute_frequencies
from hf_rope_ext.modeling.layers import patch_layer, unpatch_layer
from hf_rope_ext.modeling.lookup import (
    find_decoder,
    get_active_settings,
    get_attention_modules,
    get_decoder,
    is_decoder,
)
from hf_rope_ext.modeling.masks import bypass_mask_builders
from hf_rope_ext.modeling.provenance import get_provenance
from hf_rope_ext.modeling.types import Decoder
from hf_rope_ext.settings.merge import get_original_max_length
from hf_rope_ext.settings.names import TUNED_WITH
from hf_rope_ext.settings.parse import check_same_blocks
from hf_rope_ext.settings.registry import ROPE_TYPES, is_plugin_rope
from hf_rope_ext.settings.resolved import Settings
from hf_rope_ext.sparse_prefill.settings import is_sparse
from hf_rope_ext.utils import patching


def finish_construction(model: PreTrainedModel) -> None:
    """Replaces one model's `post_init`, which its constructor calls once the layers exist."""
    del vars(model)["post_init"]
    if settings := get_settings(model.config):
        if is_decoder(model):
            install_encoding(model, settings)
            if names := model.rotary_emb.fp32_parameter_names:
                model._keep_in_fp32_modules_strict = [*(model._keep_in_fp32_modules_strict or ()), *names]
        _check_installed(model, settings)
        _bypass_family_mask_builders(model)
    model.post_init()


def _bypass_family_mask_builders(model: nn.Module) -> None:
    if builder := get_family(get_decoder(model).config).mask_builder:
        bypass_mask_builders(model, builder)


def _check_installed(model: PreTrainedModel, settings: Settings) -> None:
    """An upstream rotary module would read the plugin type's frequencies from the registry and ignore the rest."""
    rotary_modules = (module for module in model.modules() if hasattr(module, "inv_freq") and "config" in vars(module))
    if get_active_settings(model) is None or any(
        is_plugin_rope(get_rope_parameters(vars(rotary_module)["config"])) for rotary_module in rotary_modules
    ):
        raise ValueError(
            f"hf-rope-ext cannot install {settings.rope_type} in {type(model).__name__}, whose attention layers are "
            f"not those of a {get_family(model.config).decoder_class}. Build on that class, or use a stock rope type."
        )


def change_encoding(model: nn.Module, rope_scaling: Mapping[str, Any]) -> Decoder:
    """Merge `rope_scaling` into a loaded model and its config, and return its decoder. An error changes nothing."""
    decoders = list(filter(is_decoder, model.modules()))
    if not decoders or hasattr(getattr(model, "config", None), "model_type"):
        get_family(getattr(model, "config", model))  # type: ignore[arg-type]
    if len(decoders) != 1:
        raise ValueError(
            f"{type(model).__name__} contains {len(decoders)} supported decoders. Call apply on a model that has "
            "exactly one."
        )
    (decoder,) = decoders
    for layer in get_attention_modules(decoder):
        if not hasattr(layer, "layer_idx"):
            raise ValueError(
                f"An attention layer is wrapped in {type(layer).__name__}, as by an adaption prompt, which would not "
                "use the new encoding. Load the model without that wrapper, and use another adapter type, such as LoRA."
            )

    previous_settings = get_active_settings(decoder)
    new_config = copy_config_shallow(decoder.config)
    if previous_settings is not None:  # ignore config edits made since, which had no effect on the model
        if not get_original_max_length(previous_settings.to_dict()):
            vars(new_config)[MAX_LENGTH_KEY] = (
                get_original_max_length(get_rope_parameters(new_config)) or new_config.max_position_embeddings
            )
        parameters = previous_settings.to_dict()
        if decoder.rotary_emb.has_learned_parameters(decoder):
            parameters = parameters | {TUNED_WITH: previous_settings.get_tuning_metadata()}
        set_parameters(new_config, parameters)
    settings = update_config(new_config, rope_scaling)
    if settings is None:
        raise ValueError(
            f"apply takes one of {tuple(ROPE_TYPES)}, not rope_scaling={rope_scaling!r}. For the checkpoint's "
            'unscaled frequencies use {"rope_type": "mrope-sectioned", "base_rope_type": "default"}, or load '
            "the model again."
        )
    if settings.learned_parameters or (previous_settings and previous_settings.learned_parameters):
        _check_parameters_can_change(decoder, previous_settings, settings)

    provenance = get_provenance(decoder)
    if previous_settings is None and not is_plugin_rope(get_rope_parameters(decoder.config)):
        provenance.parameters = provenance.parameters or copy.deepcopy(get_rope_parameters(decoder.config))
    install_encoding(decoder, settings)
    if previous_settings is None:
        mark_all_upstream_caches()
    _bypass_family_mask_builders(model)
    write_config(model, get_config_fields(new_config))
    return decoder


def get_config_fields(config: PreTrainedConfig) -> dict[str, Any]:
    return {key: vars(config)[key] for key in ("rope_parameters", MAX_LENGTH_KEY)} | {
        "explicit": get_explicit_overrides(config)
    }


def write_config(model: nn.Module, fields: Mapping[str, Any]) -> None:
    for config in _get_configs(model):
        record_original_max_length(get_text_config(config), fields["rope_parameters"])
        vars(get_text_config(config)).update({key: fields[key] for key in ("rope_parameters", MAX_LENGTH_KEY)})
        update_history(get_text_config(config), explicit=fields["explicit"])
        record_in_use(config)


def _get_configs(model: nn.Module) -> list[Any]:
    configs = getattr(model, "config", None), getattr(find_decoder(model), "config", None)
    return [config for config in configs if hasattr(config, "model_type")]


def check_config_matches_model(model: Any) -> None:
    """Raise ValueError if the config's rope settings were edited after the model was built."""
    active_settings = get_active_settings(model)
    for config in _get_configs(model):
        if find_decoder(model) is None and (settings := get_settings(config)):
            _check_installed(model, settings)
        check_config_matches(config, active_settings)


def _check_parameters_can_change(decoder: Decoder, previous_settings: Settings | None, settings: Settings) -> None:
    if any(hasattr(module, "unshard") for module in decoder.modules()):
        raise ValueError(
            "This model is already sharded by FSDP. Change a type with learned parameters before sharding."
        )
    if previous_settings and decoder.rotary_emb.has_learned_parameters(decoder):
        check_same_blocks(previous_settings, settings)


def install_encoding(decoder: Decoder, settings: Settings) -> None:
    if settings.learned_parameters and is_deepspeed_zero3_enabled():
        raise ValueError(
            f"DeepSpeed ZeRO-3 cannot load or keep the fp32 {settings.learned_parameters} of {settings.rope_type}. "
            "Use FSDP2."
        )
    config = decoder.config
    if is_sparse(config._attn_implementation):
        check_supports_sparse_prefill(config, settings)
    family, rotary_layers, layer_types = get_family(config), get_rotary_layers(config), get_layer_types(config)
    patching.activate_hooks(get_decoder_hooks(family))
    previous_settings, previous_module = get_active_settings(decoder), getattr(decoder, _get_rotary_attribute(decoder))
    if previous_settings is None:
        get_provenance(decoder).upstream_rotary_class = type(previous_module)
    encoding = create_encoding(settings, compute_frequencies(settings), config.num_attention_heads)
    _set_rotary_module(decoder, encoding)
    encoding.sliding = (
        previous_module.sliding if previous_settings else previous_module if family.sliding_rope else None
    )
    encoding.half_tables, encoding.fp32_tables = family.half_tables, family.fp32_tables
    for layer in get_attention_modules(decoder):
        role = LayerRole(rotates=layer.layer_idx in rotary_layers, is_sliding=layer_types[layer.layer_idx] == SLIDING)
        patch_layer(layer, config, settings, role)
        if not role.uses_method:
            continue
        if previous_settings and (
            type(previous_module) is not type(encoding)
            or previous_settings.rotary_pair_count != settings.rotary_pair_count
        ):
            previous_module.remove_layer_parameters(layer)
        encoding.add_layer_parameters(layer, config.num_key_value_heads, _get_execution_device(layer))
    _rebind_forward(decoder)


def restore_encoding(model: nn.Module, settings: Settings | None, fields: Mapping[str, Any]) -> None:
    """Restore the `settings` and `fields` that `get_active_settings` and `get_config_fields` returned earlier."""
    write_config(model, fields)
    if settings:
        install_encoding(get_decoder(model), settings)
    else:
        uninstall_encoding(get_decoder(model))


def uninstall_encoding(decoder: Decoder) -> None:
    """Restore the upstream encoding. The config must already specify it."""
    upstream_rotary_class = get_provenance(decoder).upstream_rotary_class
    assert upstream_rotary_class is not None
    encoding = decoder.rotary_emb
    _set_rotary_module(decoder, upstream_rotary_class(decoder.config).to(_get_execution_device(decoder)))
    for layer in get_attention_modules(decoder):
        encoding.remove_layer_parameters(layer)
        unpatch_layer(layer, decoder.config)


def _get_rotary_attribute(decoder: Decoder) -> str:
    legacy_name = get_family(decoder.config).legacy_rotary_name
    return legacy_name if legacy_name and hasattr(decoder, legacy_name) else "rotary_emb"


def _set_rotary_module(decoder: Decoder, module: nn.Module) -> None:
    """Set both the attribute that the decoder's forward reads and `rotary_emb`, which the plugin reads."""
    for name in _get_rotary_attribute(decoder), "rotary_emb":
        setattr(decoder, name, module)


def _rebind_forward(decoder: Decoder) -> None:
    """accelerate stores the bound `forward`, even after its hooks are removed, which would bypass the decoder hook."""
    hooked_forward = type(decoder).forward
    for name in "_old_forward", "forward":
        stored_forward = getattr(vars(decoder).get(name), "__func__", None)
        if stored_forward and inspect.unwrap(stored_forward) is inspect.unwrap(hooked_forward):
            vars(decoder)[name] = types.MethodType(hooked_forward, decoder)


def _get_execution_device(layer: nn.Module) -> torch.device:
    for module in layer.modules():
        if (device := getattr(getattr(module, "_hf_hook", None), "execution_device", None)) is not None:
            return torch.device(device)
    device = next(layer.parameters()).device
    # Meta weights outside a meta context are offloaded weights whose hooks PEFT has removed.
    return torch.get_default_device() if device.type == "meta" else device
