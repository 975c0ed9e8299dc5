"""The workloads of `python -m benchmarks`, each run with upstream Transformers and with the plugin's rope types."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, get_peft_model
from transformers.models.qwen3_5.modeling_qwen3_5 import apply_rotary_pos_emb

from benchmarks.measure import DEVICE
from benchmarks.models_under_test import (
    ROPE_SCALING,
    build_attention_decoder,
    build_hybrid_model,
    create_cache,
    create_filled_cache,
    create_input_ids,
    load_smollm2,
)
from hf_rope_ext import ops
from hf_rope_ext.cache.metadata import reserve_capacity

Call = Callable[[], Any]
DEFAULT_VARIANTS = ("stock", "yarn-1M", "jordan")
CACHE_BITS = {"": None, " 8/8": (8, 8), " 8/4": (8, 4)}  # variant name suffix → (key bits, value bits)
ONE_KV_GROUP = {"num_attention_heads": 6, "num_key_value_heads": 1}  # a quarter of the 27B's heads


class Workload(NamedTuple):
    name: str
    variants: dict[str, Call]  # the baseline first, which is usually "stock"
    targets: dict[tuple[str, str], float] = {}  # noqa: RUF012  (variant, baseline) → minimum speed-up
    bytes_moved: int = 0  # bytes that the workload must read and write
    memory_targets: dict[tuple[str, str], float] = {}  # noqa: RUF012  maximum fraction of the baseline's peak memory


def build_speedup_targets(**speedups: float) -> dict[tuple[str, str], float]:
    return {
        (variant, "stock"): speedups[key] for variant in ROPE_SCALING for key in speedups if variant.startswith(key)
    }


def build_rotation_workloads(dtype: torch.dtype) -> Iterator[Workload]:
    for length in 1, 2048, 8191:
        yield _build_rotation_workload(dtype, length)


def _build_rotation_workload(dtype: torch.dtype, length: int) -> Workload:
    q, k = (torch.randn(1, length, head_count, 256).to(DEVICE, dtype).transpose(1, 2) for head_count in (24, 4))
    rotation = ops.Rotation.of(torch.randn(1, length, 32, device=DEVICE))
    cos, sin = (torch.cat([table, table], -1).to(dtype) for table in rotation)
    variants: dict[str, Call] = {
        "stock": lambda: apply_rotary_pos_emb(q, k, cos, sin),
        "ops.rotate": lambda: [ops.rotate(x, rotation) for x in (q, k)],
    }
    bytes_moved = 2 * (q.nbytes + k.nbytes) if length > 1 else 0
    return Workload(f"rotation, {length:,} token{'s' * (length > 1)}", variants, bytes_moved=bytes_moved)


def _create_cached_step(model: Any, past_length: int, new_tokens: int, bits: tuple[int, int] | None = None) -> Call:
    cache = create_filled_cache(model, past_length, cache=create_cache(model, bits))
    ids = create_input_ids(1, new_tokens)

    @torch.no_grad()
    def run_step() -> None:
        model(ids, past_key_values=cache)
        cache.crop(-new_tokens)

    if new_tokens > 1:
        run_step()  # grows the cache now, so that peak memory excludes the reallocation
    return run_step


def build_decode_workloads(dtype: torch.dtype) -> Iterator[Workload]:
    variants = {
        variant: _create_cached_step(build_attention_decoder(variant, dtype), 65_536, 1) for variant in ROPE_SCALING
    }
    bytes_moved = 2 * 4 * 65_536 * 256 * dtype.itemsize
    yield Workload(
        "attention layer, one token onto 65,536",
        variants,
        build_speedup_targets(yarn=8, mrope=8, jordan=5),
        bytes_moved,
    )


def build_prefill_workloads(dtype: torch.dtype) -> Iterator[Workload]:
    for past_length, new_tokens in (8192, 512), (32_767, 511):
        variants = {
            variant: _create_cached_step(build_attention_decoder(variant, dtype), past_length, new_tokens)
            for variant in DEFAULT_VARIANTS
        }
        yield Workload(
            f"attention layer, {new_tokens} tokens onto {past_length:,}",
            variants,
            build_speedup_targets(yarn=1.25, jordan=1.25),
        )


def _create_steps_per_cache(rope: str, dtype: torch.dtype, past_length: int, new_tokens: int) -> dict[str, Call]:
    return {
        rope + name: _create_cached_step(build_attention_decoder(rope, dtype), past_length, new_tokens, bits)
        for name, bits in CACHE_BITS.items()
    }


def build_compact_decode_workloads(dtype: torch.dtype) -> Iterator[Workload]:
    variants = {"stock": _create_cached_step(build_attention_decoder("stock", dtype), 65_536, 1)}
    variants |= _create_steps_per_cache("yarn-1M", dtype, 65_536, 1) | _create_steps_per_cache(
        "jordan", dtype, 65_536, 1
    )
    yield Workload(
        "attention layer, one token onto 65,536",
        variants,
        {(variant, "stock"): 2.0 for variant in variants if "/" in variant},
    )


def build_compact_prefill_workloads(dtype: torch.dtype) -> Iterator[Workload]:
    for rope in "yarn-1M", "jordan":
        variants = _create_steps_per_cache(rope, dtype, 65_280, 256)
        yield Workload(
            "attention layer, 256 tokens onto 65,280",
            variants,
            {(variant, rope): 1 / 1.1 for variant in list(variants)[1:]},
        )


def build_compact_memory_workloads(dtype: torch.dtype) -> Iterator[Workload]:
    """Fills 16 layers' caches but prefills one layer only, since a layer frees its working memory before the next."""
    full_model, single_layer_model = (build_attention_decoder("yarn-1M", dtype, layer_count) for layer_count in (16, 1))

    @torch.no_grad()
    def fill_and_prefill(bits: tuple[int, int] | None) -> None:
        reserve_capacity(cache := create_cache(full_model, bits), 65_536)
        create_filled_cache(full_model, 65_536 - 2049, cache=cache, prefill_chunk_size=2048)
        for new_tokens in 2048, 1:
            single_layer_model(create_input_ids(1, new_tokens), past_key_values=cache)

    variants = {f"yarn-1M{name}": functools.partial(fill_and_prefill, bits) for name, bits in CACHE_BITS.items()}
    targets = {("yarn-1M 8/8", "yarn-1M"): 0.58, ("yarn-1M 8/4", "yarn-1M"): 0.46}
    yield Workload("16 layers' cache of 65,536, with a prefill chunk of 2,048", variants, memory_targets=targets)


def _create_generate_call(model: Any, new_tokens: int, *lengths: int) -> Call:
    """Returns a call to `generate` on a filled cache, which grows by `new_tokens` per call."""
    cache = create_filled_cache(model, max(lengths), len(lengths))
    padding = max(lengths) - torch.tensor(lengths, device=DEVICE)[:, None]

    def generate() -> None:
        ids = create_input_ids(len(lengths), int(cache.get_seq_length()) + 1)
        mask = (torch.arange(ids.shape[1], device=DEVICE) >= padding).long()
        model.generate(
            ids, attention_mask=mask, past_key_values=cache, max_new_tokens=new_tokens, min_new_tokens=new_tokens
        )

    return generate


def build_generate_hybrid_workloads(dtype: torch.dtype) -> Iterator[Workload]:
    for lengths in (16_384,), (65_536,), (8191, 5000, 777):
        variants = {
            variant: _create_generate_call(build_hybrid_model(variant, dtype), 4, *lengths)
            for variant in DEFAULT_VARIANTS
        }
        targets = build_speedup_targets(yarn=3, jordan=2) if len(lengths) == 1 else {}
        yield Workload(f"hybrid, generate 4 after {' / '.join(f'{n:,}' for n in lengths)}", variants, targets)


def build_self_extend_workloads(dtype: torch.dtype) -> Iterator[Workload]:
    def build_model(variant: str, native_length: int) -> Any:
        return build_hybrid_model(variant, dtype, max_position_embeddings=native_length)

    target = {("self_extend", "yarn-1M"): 0.97}
    variants = {name: _create_generate_call(build_model(name, 16_384), 4, 8192) for name in ("yarn-1M", "self_extend")}
    yield Workload("hybrid, generate 4 after 8,192, within N", variants, target)
    names = "stock", "dual_chunk", "self_extend"
    variants = {name: _create_generate_call(build_model(name, 16_384), 4, 65_536) for name in names}
    yield Workload("hybrid, generate 4 after 65,536, at 4 N", variants, {("self_extend", "stock"): 3})
    for past_length in 8192, 24_000:
        decoders = {name: build_attention_decoder(name, dtype, max_position_embeddings=4096) for name in names[1:]}
        yield Workload(
            f"attention layer, 512 tokens onto {past_length:,}, N = 4,096",
            {name: _create_cached_step(decoder, past_length, 512) for name, decoder in decoders.items()},
            {("self_extend", "dual_chunk"): 1 / 1.15},
        )


def build_generate_dense_workloads(dtype: torch.dtype) -> Iterator[Workload]:
    models = {variant: load_smollm2(variant, dtype) for variant in (*DEFAULT_VARIANTS, "dual_chunk")}
    for context_length, speedup in (128, 1.0), (8000, 1.5), (20_000, 1.5):  # the last is past the native length
        variants = {variant: _create_generate_call(model, 4, context_length) for variant, model in models.items()}
        yield Workload(
            f"SmolLM2, generate 4 after {context_length:,}",
            variants,
            build_speedup_targets(yarn=speedup, jordan=speedup),
        )


@torch.no_grad()
def _run_forward(model: Any, **inputs: Any) -> None:
    model(**inputs, use_cache=False, logits_to_keep=1)


def _run_training_step(model: Any, ids: torch.Tensor) -> None:
    model.train()(ids, labels=ids, use_cache=False).loss.backward()
    model.zero_grad()


def build_whole_model_workloads(dtype: torch.dtype) -> Iterator[Workload]:
    models = {variant: build_hybrid_model(variant, dtype, **ONE_KV_GROUP) for variant in ("stock", "jordan")}
    # Without a fast bf16 matmul, the linear layers would take all the time.
    has_fast_matmul = dtype == torch.float32 or DEVICE == "cuda" or torch.cpu.get_capabilities().get("avx512_bf16")
    for length in (512, 4099, 16_384) if has_fast_matmul else (512,):
        ids = create_input_ids(1, length)
        forward = {variant: functools.partial(_run_forward, model, input_ids=ids) for variant, model in models.items()}
        yield Workload(f"hybrid, forward, {length:,} tokens", forward, build_speedup_targets(jordan=1 / 1.15))
        with_backward = {
            variant: functools.partial(_run_training_step, model, ids) for variant, model in models.items()
        }
        yield Workload(
            f"hybrid, with backward, {length:,} tokens", with_backward, build_speedup_targets(jordan=1 / 1.4)
        )


def build_dense_model_workloads(dtype: torch.dtype) -> Iterator[Workload]:
    models = {variant: load_smollm2(variant, dtype) for variant in DEFAULT_VARIANTS}
    for lengths in (512,), (4096,), (511, 300, 77):
        mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long().to(DEVICE)
        inputs = {"input_ids": create_input_ids(*mask.shape), "attention_mask": mask}
        variants = {variant: functools.partial(_run_forward, model, **inputs) for variant, model in models.items()}
        yield Workload(
            f"SmolLM2, forward, {' / '.join(f'{n:,}' for n in lengths)}",
            variants,
            build_speedup_targets(jordan=1 / 1.15),
        )


def build_lora_workloads(dtype: torch.dtype) -> Iterator[Workload]:
    config = LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    models = {variant: get_peft_model(load_smollm2(variant, dtype), config) for variant in ("stock", "jordan")}
    for length in 512, 4096:
        variants = {
            variant: functools.partial(_run_training_step, model, create_input_ids(1, length))
            for variant, model in models.items()
        }
        yield Workload(f"SmolLM2, LoRA step, {length:,} tokens", variants, build_speedup_targets(jordan=1 / 1.4))


def build_training_memory_workloads(dtype: torch.dtype) -> Iterator[Workload]:
    shape = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "num_attention_heads": 2, "head_dim": 64}
    models = {
        variant: build_hybrid_model(variant, dtype, **shape, num_key_value_heads=1) for variant in ("stock", "jordan")
    }
    for length in 4000, 40_000:
        variants = {
            variant: functools.partial(_run_training_step, model, create_input_ids(1, length))
            for variant, model in models.items()
        }
        yield Workload(f"one small layer, with backward, {length:,} tokens", variants)


def build_load_workloads(dtype: torch.dtype) -> Iterator[Workload]:
    yield Workload(
        "SmolLM2, from_pretrained",
        {variant: functools.partial(load_smollm2, variant, dtype) for variant in DEFAULT_VARIANTS},
    )


class Group(NamedTuple):
    build_workloads: Callable[[torch.dtype], Iterator[Workload]]
    dtypes: tuple[torch.dtype, ...]


BOTH_DTYPES = (torch.float32, torch.bfloat16)
DEVICE_DTYPE = (torch.bfloat16 if DEVICE == "cuda" else torch.float32,)
GROUPS = {
    "rotation": Group(build_rotation_workloads, BOTH_DTYPES),
    "decode": Group(build_decode_workloads, BOTH_DTYPES),
    "prefill": Group(build_prefill_workloads, BOTH_DTYPES),
    "generate_hybrid": Group(build_generate_hybrid_workloads, BOTH_DTYPES),
    "self_extend": Group(build_self_extend_workloads, DEVICE_DTYPE),
    "generate_dense": Group(build_generate_dense_workloads, BOTH_DTYPES),
    "whole_model": Group(build_whole_model_workloads, BOTH_DTYPES),
    "dense_model": Group(build_dense_model_workloads, DEVICE_DTYPE),
    "lora": Group(build_lora_workloads, DEVICE_DTYPE),
    "training_memory": Group(build_training_memory_workloads, DEVICE_DTYPE),
    "load": Group(build_load_workloads, DEVICE_DTYPE),
    "compact_decode": Group(build_compact_decode_workloads, (torch.bfloat16,)),
    "compact_prefill": Group(build_compact_prefill_workloads, (torch.bfloat16,)),
    "compact_memory": Group(build_compact_memory_workloads, (torch.bfloat16,)),
}
