"""Keeps the cache in families whose `generate` drops it at the native length, which only longrope needs."""

import types

from transformers import GenerationMixin, PreTrainedModel

from hf_rope_ext.modeling.lookup import get_active_settings

_PREPARE_METHOD = "prepare_inputs_for_generation"


def retain_cache(model: PreTrainedModel) -> None:
    if get_active_settings(model):
        vars(model).setdefault(_PREPARE_METHOD, types.MethodType(GenerationMixin.prepare_inputs_for_generation, model))
    elif retains_cache(model):
        delattr(model, _PREPARE_METHOD)


def retains_cache(model: PreTrainedModel) -> bool:
    return getattr(vars(model).get(_PREPARE_METHOD), "__func__", None) is GenerationMixin.prepare_inputs_for_generation
