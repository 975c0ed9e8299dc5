"""Patches one attention layer. Its own forward runs, with the plugin's (cos, sin) and attention function."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from hf_rope_ext.cache.access import CACHE_KEYWORD, prepare_for_update
from hf_rope_ext.config.families import get_family
from hf_rope_ext.modeling.attention import IMPLEMENTATION
from hf_rope_ext.modeling.backends import get_replaced_backends
from hf_rope_ext.modeling.context import CONTEXT_KEYWORD, get_context
from hf_rope_ext.modeling.decoder import get_decoder_hooks
from hf_rope_ext.modeling.forward_pass import ForwardPass, LayerRole, create_bypass_error
from hf_rope_ext.modeling.partial_rotary import RotatingCache, build_identity_embeddings
from hf_rope_ext.settings.resolved import Settings
from hf_rope_ext.sparse_prefill.settings import is_sparse
from hf_rope_ext.utils import patching
from hf_rope_ext.utils.memoization import memoize

_EMBEDDINGS_KEYWORD = "position_embeddings"


class LayerConfig:
    """A layer's proxy for the model's config. Only its `_attn_implementation` selects the plugin's attention."""

    def __init__(self, config: PreTrainedConfig, settings: Settings, role: LayerRole) -> None:
        vars(self).update(model_config=config, replaced_backends=get_replaced_backends(config, settings), role=role)

    @property
    def _attn_implementation(self) -> str | None:
        if (
            self.replaced_backends is None
            or (name := self.model_config._attn_implementation) in self.replaced_backends
            or is_sparse(name)
        ):
            return IMPLEMENTATION
        return name  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # forwarding __deepcopy__ and the like would copy the config instead of the proxy
            raise AttributeError(name)
        return getattr(self.model_config, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.model_config, name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # An unpickled model may be the first in its process.
        patching.activate_hooks(get_decoder_hooks(get_family(self.model_config)))


def patch_layer(layer: nn.Module, config: PreTrainedConfig, settings: Settings, role: LayerRole) -> None:
    vars(layer)["config"] = LayerConfig(config, settings, role)
    if _prepare_layer_inputs not in layer._forward_pre_hooks.values():
        layer.register_forward_pre_hook(_prepare_layer_inputs, with_kwargs=True, prepend=True)


def unpatch_layer(layer: nn.Module, config: PreTrainedConfig) -> None:
    vars(layer)["config"] = config
    for key in [key for key, hook in layer._forward_pre_hooks.items() if hook is _prepare_layer_inputs]:
        del layer._forward_pre_hooks[key], layer._forward_pre_hooks_with_kwargs[key]


def _prepare_layer_inputs(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Replace the decoder's position embeddings, which ignore padding and the cache, with the pass's."""
    forward_pass: ForwardPass | None = get_context(kwargs).forward_pass
    if len(args) == 2:  # some families pass the position embeddings positionally
        kwargs[_EMBEDDINGS_KEYWORD], args = args[1], args[:1]
    if forward_pass is None or _EMBEDDINGS_KEYWORD not in kwargs:
        raise create_bypass_error(f"Layer {layer.layer_idx}'s attention was called without its positions and mask")
    cache, role = kwargs.get(CACHE_KEYWORD), layer.config.role
    if cache is not None:
        prepare_for_update(cache, layer.layer_idx, forward_pass.cache_metadata)
    if role.rotates:
        upstream_cos: torch.Tensor = kwargs[_EMBEDDINGS_KEYWORD][0]
        rotation = forward_pass.get_rotation(role)
        if forward_pass.needs_partial_rotary:
            kwargs[_EMBEDDINGS_KEYWORD], kwargs[CACHE_KEYWORD] = (
                build_identity_embeddings(upstream_cos),
                RotatingCache(cache, rotation),
            )
        elif forward_pass.has_indexer:
            kwargs[_EMBEDDINGS_KEYWORD] = _build_indexer_embeddings(forward_pass, cache, upstream_cos)
        else:
            convert = forward_pass.encoding.to_position_embeddings
            kwargs[_EMBEDDINGS_KEYWORD] = memoize(
                forward_pass, convert, rotation, upstream_cos.device, upstream_cos.dtype
            )
    kwargs[CONTEXT_KEYWORD] = forward_pass
    if forward_pass.uses_external_backend:
        forward_pass.count_layer()
        if layer.config._attn_implementation != IMPLEMENTATION:
            del kwargs[CONTEXT_KEYWORD]
    return args, kwargs


def _build_indexer_embeddings(
    forward_pass: ForwardPass, cache: Any, upstream_cos: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """Transformers 5.17's indexer needs cos and sin for each sequence, including the cache's `position_ids`."""
    encoding, rotation = forward_pass.encoding, forward_pass.metadata.rotation
    if upstream_cos.shape[1] > forward_pass.batch.token_count:
        rotation = encoding.compute_rotation(cache.position_ids, forward_pass.factor_index)
    return tuple(
        table.expand_as(upstream_cos)
        for table in encoding.to_position_embeddings(rotation, upstream_cos.device, upstream_cos.dtype)
    )
