"""Registers `sparse_prefill`, with any settings in its name, as a Transformers attention backend."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from hf_rope_ext.sparse_prefill.settings import SPARSE_PREFILL, is_sparse, parse_sparse_settings
from hf_rope_ext.utils.patching import Call, Hook

if TYPE_CHECKING:
    from torch import nn
    from transformers import PreTrainedModel


def get_hooks() -> Iterator[Hook]:
    from transformers.modeling_utils import PreTrainedModel

    yield Hook(PreTrainedModel, PreTrainedModel.get_correct_attn_implementation, _register)


def get_server_hooks() -> Iterator[Hook]:
    """`_validate_args` has moved between releases. If it is not found, only `transformers serve` rejects the name."""
    from transformers.cli.serving import model_manager

    for name in "ModelLoader", "ModelManager":
        if check := getattr(owner := getattr(model_manager, name, None), "_validate_args", None):
            yield Hook(owner, check, _skip_server_validation)


def _register(call: Call, model: "PreTrainedModel", name: str | None, /) -> Any:
    if name is not None and is_sparse(name):
        from transformers import AttentionInterface, AttentionMaskInterface
        from transformers.masking_utils import sdpa_mask

        parse_sparse_settings(name)
        AttentionInterface.register(name, _attend_in_unpatched_layer)
        AttentionMaskInterface.register(name, sdpa_mask)
    return call()


def _attend_in_unpatched_layer(layer: "nn.Module", *args: Any, **kwargs: Any) -> Any:
    """Only layers without a plugin rope type get here. Non-causal ones, as in a vision tower, use SDPA."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if getattr(layer, "is_causal", True):
        raise ValueError(
            f"{SPARSE_PREFILL} needs self_extend, dual_chunk, yarn-1M or mrope-sectioned, and this model has none. "
            'Load it with rope_scaling={"rope_type": "self_extend"}, which changes nothing within the native length.'
        )
    return sdpa_attention_forward(layer, *args, **kwargs)


def _skip_server_validation(call: Call, manager: Any, /) -> Any:
    """`transformers serve` validates the name against a hard-coded list, not against the registry."""
    if not is_sparse(name := manager.attn_implementation):
        return call()
    parse_sparse_settings(name)
    manager.attn_implementation = None
    try:
        return call()
    finally:
        manager.attn_implementation = name
