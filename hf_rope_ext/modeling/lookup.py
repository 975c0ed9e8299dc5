"""Finds the decoder and its attention layers in a model or any wrapper of it."""

from typing import Any, TypeGuard

from torch import nn

from hf_rope_ext.config.families import find_family
from hf_rope_ext.modeling.encoding import PositionEncoding
from hf_rope_ext.modeling.types import Decoder
from hf_rope_ext.settings.resolved import Settings


def is_decoder(module: nn.Module) -> TypeGuard[Decoder]:
    family = find_family(vars(module).get("config"))
    return family is not None and any(base.__name__ == family.decoder_class for base in type(module).__mro__)


def find_decoder(model: object) -> Decoder | None:
    """Return the text decoder of a supported family, or None."""
    return next(filter(is_decoder, model.modules()), None) if isinstance(model, nn.Module) else None


def get_decoder(model: nn.Module) -> Decoder:
    """Return the text decoder of a model that is known to have one."""
    return next(filter(is_decoder, model.modules()))


def get_active_settings(model: object) -> Settings | None:
    """Return the installed encoding's settings, which an edited config may not match. None for an upstream type."""
    encoding = getattr(find_decoder(model), "rotary_emb", None)
    return encoding.settings if isinstance(encoding, PositionEncoding) else None


def get_attention_layers(decoder: Decoder) -> dict[int, Any]:
    return {index: layer.self_attn for index, layer in enumerate(decoder.layers) if getattr(layer, "self_attn", None)}


def get_attention_modules(decoder: Decoder) -> list[Any]:
    """Return the attention layers. If PEFT's `modules_to_save` wraps one, return the original and every copy."""
    return [
        module
        for layer in get_attention_layers(decoder).values()
        for module in (getattr(layer, "original_module", layer), *getattr(layer, "modules_to_save", {}).values())
    ]
