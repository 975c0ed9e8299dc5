"""Construction of vLLM's model with the plugin's encoding installed."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm.utils.torch_utils import set_default_torch_dtype

from hf_rope_ext.attention.backends.paged import Workspace
from hf_rope_ext.config.families import get_family
from hf_rope_ext.config.fields import get_rope_parameters
from hf_rope_ext.config.layers import get_text_config
from hf_rope_ext.integrations.vllm import tables
from hf_rope_ext.integrations.vllm.backend import PagedAttentionBackend, PagedAttentionImpl
from hf_rope_ext.integrations.vllm.options import (
    RELEASE_REQUIREMENTS,
    SECTION_KEYS,
    check_cache_dtype,
    create_serving_error,
)
from hf_rope_ext.integrations.vllm.paged import PagedAttention
from hf_rope_ext.modeling.decoder import get_decoder_hooks
from hf_rope_ext.modeling.encoding import PositionEncoding, create_encoding
from hf_rope_ext.modeling.frequencies import compute_frequencies
from hf_rope_ext.modeling.partial_rotary import needs_partial_rotary
from hf_rope_ext.settings.resolved import Settings
from hf_rope_ext.utils import patching
from hf_rope_ext.utils.patching import Call


def construct_model(call: Call, vllm_config: Any, settings: Settings) -> nn.Module:
    model_config, config = vllm_config.model_config, get_text_config(vllm_config.model_config.hf_config)
    length, device = model_config.max_model_len, vllm_config.device_config.device
    if model_config.using_transformers_backend():
        # Install now: vLLM replaces the decoder's `forward` with compiled code, which a hook must not wrap.
        patching.install_hooks(get_decoder_hooks(get_family(config)))
    with _use_upstream_config(model_config.hf_config, settings, length):
        model: nn.Module = call()
        layers = {name: module for name, module in model.named_modules() if name.endswith(".self_attn")}
        decoder = _find_transformers_decoder(
            model, layers, settings, vllm_config.parallel_config.pipeline_parallel_size > 1
        )
        if decoder is not None:  # Transformers treats it as an upstream model, so it keeps the upstream config
            decoder.config = copy.deepcopy(config)
    with torch.device("cpu"), set_default_torch_dtype(torch.float32):
        encoding = create_encoding(settings, compute_frequencies(settings), config.num_attention_heads)
        if settings.replaces_attention:
            method_weights = _MethodWeights(model, vllm_config, encoding, layers)
            paged_layers = _replace_attention(layers, encoding, config, device, method_weights.load_layer)
            if decoder is not None:
                decoder.rotary_emb = tables.IdentityRotaryEmbedding(paged_layers)
        elif decoder is None:
            for upstream in {layer.get_submodule("rotary_emb") for layer in layers.values()}:
                tables.replace_table(upstream, encoding, length)
        elif needs_partial_rotary(config, settings):
            remedy = "Run the model in Transformers, or on vLLM 0.32, which has an implementation of its own."
            raise create_serving_error(settings, "with a partial_rotary_factor on vLLM's Transformers backend", remedy)
        else:
            decoder.rotary_emb = tables.TableRotaryEmbedding(
                tables.build_cos_sin_table(encoding, length).to(device, model_config.dtype)
            )
    return model


def _find_transformers_decoder(
    model: nn.Module, layers: dict[str, Any], settings: Settings, is_pipeline_stage: bool
) -> PreTrainedModel | None:
    """Return the decoder that owns `rotary_emb` on vLLM's Transformers backend, or None if each layer owns one.

    Raises ValueError for any other structure. Only a pipeline stage, as of a hybrid, may have no attention layer.
    """
    rotary_owners = {module for module in model.modules() if hasattr(module, "rotary_emb")}
    if (layers or is_pipeline_stage) and all(hasattr(layer, "attn") for layer in layers.values()):
        if all(hasattr(getattr(layer, "rotary_emb", None), "cos_sin_cache") for layer in layers.values()):
            return None
        if len(rotary_owners) == 1 and isinstance(decoder := rotary_owners.pop(), PreTrainedModel):
            return decoder
    condition = f"in this vLLM's {type(model).__name__}, whose attention layers are not built as the plugin expects"
    raise create_serving_error(
        settings, condition, f"Install {RELEASE_REQUIREMENTS}, or run the model in Transformers."
    )


@contextlib.contextmanager
def _use_upstream_config(config: Any, settings: Settings, length: int) -> Iterator[None]:
    """Expose an upstream config to the constructor only, so that a process without the plugin still fails on it."""
    fields = vars(get_text_config(config))
    original_fields, parameters = dict(fields), get_rope_parameters(config)
    upstream = {
        key: parameters[key] for key in ("rope_theta", "partial_rotary_factor", *SECTION_KEYS) if key in parameters
    }
    # vLLM shares a rotary module between models with equal parameters, and this one's table will be replaced.
    upstream |= {"rope_type": "default", "hf_rope_ext": f"{length} {settings}"}
    changes = {"rope_parameters": upstream, "max_position_embeddings": 1, "dual_chunk_attention_config": None}
    fields.update(changes)
    try:
        yield
    finally:
        for key in changes:
            del fields[key]
        fields.update({key: original_fields[key] for key in changes if key in original_fields})


def _replace_attention(
    layers: dict[str, Any],
    encoding: PositionEncoding,
    config: Any,
    device: torch.device,
    on_weights_loaded: Callable[[str], None],
) -> list[PagedAttention]:
    rank, world_size = get_tensor_model_parallel_rank(), get_tensor_model_parallel_world_size()

    def get_shard(total: int, local_count: int) -> slice:  # with more ranks than heads, adjacent ranks share one
        return slice(first := rank * total // world_size, first + local_count)

    workspace = None
    for name, layer in layers.items():
        upstream = layer.attn
        _check_attention(upstream, encoding.settings)
        # Allocated with the model, so that vLLM accounts for it before it sizes the KV cache.
        like = torch.empty(0, dtype=upstream.dtype, device=device)
        workspace = workspace or Workspace(like, upstream.num_kv_heads, upstream.head_size)
        heads = get_shard(config.num_attention_heads, upstream.num_heads)
        kv_heads = get_shard(config.num_key_value_heads, upstream.num_kv_heads)
        layer.rotary_emb = PagedAttention(encoding, upstream.impl.scale, heads, kv_heads, workspace)
        layer.use_fused_qk_norm_rope_gate = False  # on a GPU, the hybrids' kernel would bypass `rotary_emb`
        upstream.attn_backend = PagedAttentionBackend
        upstream.impl = PagedAttentionImpl(upstream.impl, layer.rotary_emb, functools.partial(on_weights_loaded, name))
    return [layer.rotary_emb for layer in layers.values()]


def _check_attention(attention: Any, settings: Settings) -> None:
    check_cache_dtype(settings, attention.kv_cache_dtype, attention.dtype)  # a quantization config may set it
    if attention.sliding_window is not None:
        raise create_serving_error(settings, "with a sliding window", "Pass --disable-sliding-window.")
    if attention.attn_type != "decoder":
        raise create_serving_error(settings, "with bidirectional attention", "Remove is_causal from the config.")


class _MethodWeights:
    """Extracts the method's tensors from the weight iterator. vLLM's loader would not detect a missing one."""

    def __init__(self, model: Any, vllm_config: Any, encoding: PositionEncoding, layers: dict[str, Any]) -> None:
        self.encoding, self.layers, self.device = encoding, layers, vllm_config.device_config.device
        self.source = (
            f"The checkpoint {vllm_config.model_config.model} (--load-format {vllm_config.load_config.load_format})"
        )
        self.config = vllm_config.model_config.hf_config
        self.tensors: dict[str, torch.Tensor] = {}
        if encoding.settings.learned_parameters:
            model.load_weights = functools.partial(self._load_weights, model.load_weights)

    def _load_weights(self, load_weights: Any, weights: Iterable[tuple[str, torch.Tensor]]) -> Any:
        def iter_other_weights() -> Iterator[tuple[str, torch.Tensor]]:
            for key, value in weights:
                if self.encoding.is_checkpoint_key(key):  # the prefix differs between a family's classes
                    self.tensors[f"layers.{key.rpartition('layers.')[2]}"] = value.to("cpu", copy=True)
                else:
                    yield key, value

        loaded = load_weights(iter_other_weights())
        for name, layer in self.layers.items():
            if layer.rotary_emb.layer_inputs is not None:  # an update to a running model
                self.load_layer(name)
        return loaded

    def load_layer(self, name: str) -> None:
        layer_inputs = self.encoding.load_layer_inputs(self.source, self.tensors, name, self.config, self.device)
        self.layers[name].rotary_emb.set_layer_inputs(layer_inputs)
