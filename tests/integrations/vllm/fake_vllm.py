"""A script that runs the plugin on a minimal fake of vLLM, and prints each case's result.

It checks option validation and the installation of attention or cos and sin. tests/engines checks the real vLLM.
"""

import contextlib
import json
import sys
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
from torch import nn
from transformers import AttentionInterface, AutoModel

from hf_rope_ext.config.fields import get_settings
from tests import tiny
from tests.integrations.vllm.startup import STARTUP_CASES, ModelConfig, VllmConfig, start_engine
from tests.integrations.vllm.test_paged import DIM, HEADS, KV_HEADS, compute_reference
from tests.measures import error

TOKEN_COUNT, PAGE_SIZE = 40, 8


class UpstreamRotaryEmbedding(nn.Module):
    def __init__(self, config):
        super().__init__()
        assert config.rope_parameters["rope_type"] == "default"  # vLLM rejects plugin types
        self.register_buffer("cos_sin_cache", torch.zeros(config.max_position_embeddings, 16))


class Attention:
    def __init__(self, heads, kv_heads, dim):
        self.num_heads, self.num_kv_heads, self.head_size, self.kv_cache_dtype = heads, kv_heads, dim, "auto"
        self.impl = self.upstream_impl = SimpleNamespace(**vars(self), scale=dim**-0.5)
        self.dtype, self.sliding_window, self.attn_type = torch.float32, None, "decoder"

    def __call__(self, q, k, v):
        if self.impl is self.upstream_impl:
            q, k, v = (x.transpose(0, 1) for x in (q, k, v))
            return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(0, 1)
        self.impl.process_weights_after_loading(torch.float32)
        pages, spec = TOKEN_COUNT // PAGE_SIZE, SimpleNamespace(kv_cache_spec=SimpleNamespace(block_size=PAGE_SIZE))
        metadata = SimpleNamespace(
            query_start_loc_cpu=torch.tensor([0, TOKEN_COUNT]), seq_lens=torch.tensor([TOKEN_COUNT])
        )
        metadata.block_table_tensor = torch.arange(pages).flip(0)[None]
        metadata.slot_mapping = torch.arange(TOKEN_COUNT).view(pages, PAGE_SIZE).flip(0).flatten()
        batch = self.attn_backend.get_builder_cls().build(spec, 0, metadata)
        cache = torch.zeros(pages, PAGE_SIZE, self.num_kv_heads, 2 * self.head_size).transpose(1, 2)
        return self.impl.forward(None, q, k, v, cache, batch, torch.empty_like(q))


def build_native_model(config):
    model, layer = nn.Module(), nn.Module()
    model.layers = nn.ModuleList([nn.ModuleDict({"self_attn": layer})])
    layer.rotary_emb, layer.attn = UpstreamRotaryEmbedding(config), Attention(HEADS, KV_HEADS, DIM)
    return model


def build_transformers_model(config):
    model = AutoModel.from_config(config, attn_implementation="vllm")
    for layer in model.layers:
        layer.self_attn.attn = Attention(config.num_attention_heads, config.num_key_value_heads, config.head_dim)
    return model


def attend_with_vllm(module, q, k, v, *_, **__):
    return module.attn(*(x[0].transpose(0, 1) for x in (q, k, v)))[None], None


def build_model_without_rotary(config):
    model = build_native_model(config)
    del model.layers[0].self_attn.rotary_emb
    return model


def initialize_model(vllm_config, model_config=None):
    model = nn.Module()
    model.model, model.load_weights = vllm_config.build(vllm_config.model_config.hf_config), list
    return model


def install_fake_vllm():
    contents = {
        "vllm": {"__version__": "0.36.0"},
        "vllm.config.model": {"ModelConfig": ModelConfig},
        "vllm.config.vllm": {"VllmConfig": VllmConfig},
        "vllm.distributed": {
            "get_tensor_model_parallel_rank": lambda: 0,
            "get_tensor_model_parallel_world_size": lambda: 1,
        },
        "vllm.utils.torch_utils": {"set_default_torch_dtype": lambda _: contextlib.nullcontext()},
        "vllm.v1.attention.backend": dict.fromkeys(
            ("AttentionBackend", "AttentionImpl", "AttentionMetadataBuilder", "MultipleOf"), object
        ),
        "vllm.v1.kv_cache_layout": {"KVCacheLayout": None},
        "vllm.model_executor.model_loader.utils": {"initialize_model": initialize_model},
    }
    for name, values in contents.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(values)
    AttentionInterface.register("vllm", attend_with_vllm)


def load_plugins():
    """From pyproject.toml, since the installed metadata may be older."""
    project, group = tomllib.loads(Path("pyproject.toml").read_text())["project"], "vllm.general_plugins"
    for name, value in project["entry-points"][group].items():
        EntryPoint(name, value, group).load()()


def initialize_served_model(build, config):
    engine = SimpleNamespace(
        build=build,
        model_config=SimpleNamespace(hf_config=config, max_model_len=TOKEN_COUNT, model="tiny", dtype=torch.float32),
        device_config=SimpleNamespace(device="cpu"),
        load_config=SimpleNamespace(load_format="auto"),
        parallel_config=SimpleNamespace(pipeline_parallel_size=1),
    )
    engine.model_config.using_transformers_backend = lambda: build is build_transformers_model
    return sys.modules["vllm.model_executor.model_loader.utils"].initialize_model(engine).model


def measure_layer_error(rope):
    config = tiny.config(tiny.HYBRID, rope_scaling=rope)
    layer, positions = (
        initialize_served_model(build_native_model, config).layers[0].self_attn,
        torch.arange(TOKEN_COUNT),
    )
    q, k, v = (torch.randn(TOKEN_COUNT, heads, DIM) for heads in (HEADS, KV_HEADS, KV_HEADS))
    out = layer.attn(*layer.rotary_emb(positions, q, k), v)
    return error(out, compute_reference(get_settings(config), None, q, k, v, positions.expand(3, -1)))


def measure_table_error(rope):
    plugin_model = tiny.load(tiny.HYBRID, rope)
    table = (
        initialize_served_model(build_native_model, tiny.config(tiny.HYBRID, rope_scaling=rope))
        .layers[0]
        .self_attn.rotary_emb.cos_sin_cache
    )
    cos, sin = plugin_model.get_decoder().rotary_emb(table, torch.arange(TOKEN_COUNT)[None])
    return error(table, torch.cat([cos[0, :, :8], sin[0, :, :8]], 1))


def measure_backend_error(rope):
    model, ids = (
        initialize_served_model(build_transformers_model, tiny.config("llama", rope_scaling=rope)),
        torch.arange(TOKEN_COUNT)[None],
    )
    model.load_state_dict(tiny.load("llama").model.state_dict())
    return error(model(ids, position_ids=ids, use_cache=False)[0], tiny.load("llama", rope).model(ids)[0])


def get_error_message(build, rope):
    try:
        initialize_served_model(build, tiny.config("llama", rope_scaling=rope))
    except ValueError as exception:
        return str(exception)


if __name__ == "__main__":
    install_fake_vllm()
    load_plugins()
    with torch.no_grad():
        errors = [measure_layer_error(tiny.JORDAN), measure_layer_error(tiny.CHUNKED), measure_table_error(tiny.YARN)]
        errors += map(measure_backend_error, (tiny.JORDAN, tiny.CHUNKED, tiny.GROUPED, tiny.YARN))
    rejections = [
        get_error_message(build, tiny.JORDAN) for build in (build_model_without_rotary, lambda config: nn.Module())
    ]
    rejections.append(get_error_message(build_transformers_model, tiny.YARN | {"partial_rotary_factor": 0.5}))
    startups = {name: start_engine(*case[:-1]) for name, case in STARTUP_CASES.items()}
    print(json.dumps({"errors": errors, "rejections": rejections, "startups": startups}))
