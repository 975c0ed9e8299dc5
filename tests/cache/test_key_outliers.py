"""`CompactCache(key_bits=4)` on models whose key bias or key norm produces outlier dims."""

import contextlib
from unittest import mock

import pytest
import torch
from accelerate import cpu_offload
from peft import LoraConfig, get_peft_model

from hf_rope_ext import CompactCache, Reader
from hf_rope_ext.cache import compact
from hf_rope_ext.cache.access import CACHE_KEYWORD
from hf_rope_ext.cache.compact import get_full_attention_indices, plan_key_bits
from hf_rope_ext.modeling.lookup import get_decoder
from hf_rope_ext.quantization.kv import get_vector_bytes
from tests import tiny
from tests.cache.test_compact import ReferenceCache, copy_with_torch_save, load_fp64
from tests.measures import error
from tests.modeling.test_conformance import family  # noqa: F401
from tests.quantization.test_kv import apply_reference_quantizer
from tests.sparse_prefill import test_model as sparse
from tests.sparse_prefill.test_attention import patch_small_limits, record_selections

pytestmark = pytest.mark.filterwarnings("ignore:CompactCache stores the keys")
# The slowest rotary pair of a 16-dim head.
OUTLIER_DIMS = [7, 15]
KEY_BYTES = {bits: get_vector_bytes(16, bits, is_key=True) for bits in (8, 4)}


class MixedReferenceCache(ReferenceCache):
    """8-bit keys in layer 0, and 4 bits elsewhere."""

    def round(self, x, index, is_key):
        return apply_reference_quantizer(x, 8 if is_key and index == 0 else 4, is_key)


def load_with_outliers(name="qwen2", rope=tiny.YARN, layer_indices=(0,)):
    model = load_fp64(name, rope)
    for index in layer_indices:
        attention = model.model.layers[index].self_attn
        if name == "qwen2":
            attention.k_proj.bias.data.view(-1, 16)[:, OUTLIER_DIMS] = 50
        else:
            attention.k_norm.weight.data[OUTLIER_DIMS] *= 16
            attention.q_norm.weight.data[OUTLIER_DIMS] /= 16
    return model


def disable_outlier_detection():
    return mock.patch.object(compact, "has_key_outliers", return_value=False)


def compute_logits(model, cache, chunk_sizes=(40,)):
    chunks = tiny.tokens(1, sum(chunk_sizes)).split(chunk_sizes, 1)
    return torch.cat([tiny.logits(model, chunk, **{CACHE_KEYWORD: cache}) for chunk in chunks], 1)


def get_key_bytes(cache):
    return [layer.keys.shape[3] for layer in cache.layers]


@pytest.mark.parametrize("name", ["qwen2", "qwen3"])
def test_outlier_dims_cost_less_than_4_bits_do_without_them(name):
    def measure_error(model):
        expected = compute_logits(model, None)
        return (compute_logits(model, CompactCache(model.config, 4, 8)) - expected).norm() / expected.norm()

    baseline, model = measure_error(load_fp64(name, tiny.YARN)), load_with_outliers(name, layer_indices=(0, 1))
    with disable_outlier_detection():
        assert measure_error(model) > 2.5 * baseline
    with pytest.warns(UserWarning, match=r"keys of layers \[0, 1\] in 8 bits"):
        assert measure_error(model) < baseline


@pytest.mark.parametrize("max_cache_len", [None, 48])
@pytest.mark.parametrize("rope", tiny.ALL_TYPES, ids=tiny.name_of)
def test_only_the_outlier_layer_uses_8_bits_for_any_chunk_sizes(rope, max_cache_len):
    model = load_with_outliers(rope=rope)
    actual = compute_logits(model, CompactCache(model.config, 4, 4, max_cache_len), (1, 25, 13, 1))
    assert error(actual, compute_logits(model, MixedReferenceCache(model.config))) < 2e-5


def test_plan_gives_the_allocated_bytes():
    model = load_with_outliers()
    compute_logits(model, cache := CompactCache(model.config, 4, 4, 48))
    plan = plan_key_bits(model.model, 4)
    assert plan == {0: 8, 1: 4}
    for index, bits in plan.items():
        assert cache.layers[index].keys.untyped_storage().nbytes() == 2 * 48 * KEY_BYTES[bits]


def test_plan_follows_every_familys_key_norm(family):  # noqa: F811
    with torch.device("meta"):
        decoder = get_decoder(tiny.auto_class(family).from_config(tiny.config(family)))
    index = get_full_attention_indices(decoder.config)[0]
    attention = decoder.layers[index].self_attn
    norms = [module for name, module in attention.named_children() if name.startswith("k") and "norm" in name]
    has_bias = any(name.startswith(("k", "qkv")) and "bias" in name for name, _ in attention.named_parameters())
    assert plan_key_bits(decoder, 4)[index] == (8 if norms or has_bias else 4)  # the upper bound
    for parameter in attention.to_empty(device="cpu").parameters():
        parameter.data.zero_()
    for norm in norms:
        offset = norm(torch.ones_like(norm.weight)).detach().round()
        for gain, bits in (2.8, 4), (3.2, 8):
            norm.weight.data = torch.tensor([gain] + [1.0] * (len(offset) - 1)) - offset
            assert plan_key_bits(decoder, 4)[index] == bits


@pytest.mark.parametrize("name", ["qwen2", "qwen3"])
def test_plan_reads_offloaded_weights_under_an_adapter(name):
    model = load_with_outliers(name)
    get_peft_model(model, LoraConfig(target_modules=["k_proj"], modules_to_save=["k_norm"]))
    cpu_offload(model, torch.device("cpu"))
    assert plan_key_bits(model.model, 4) == {0: 8, 1: 4}
    assert all(parameter.is_meta for parameter in model.parameters())


def test_empty_buffers_of_another_bit_width_are_replaced():
    model = load_with_outliers()
    cache = CompactCache(model.config, 4, 4, 48)
    cache.early_initialization(1, 2, 16, torch.float64, torch.device("cpu"))
    assert error(compute_logits(model, cache), compute_logits(model, MixedReferenceCache(model.config))) < 2e-5
    cache.reset()
    compute_logits(load_fp64("qwen2", tiny.YARN), cache)
    assert get_key_bytes(cache) == [KEY_BYTES[4]] * 2


@pytest.mark.parametrize("max_cache_len", [None, 48])
@pytest.mark.parametrize("saved_bits", [8, 4])
def test_saved_keys_continue_in_their_own_bit_width(saved_bits, max_cache_len, tmp_path):
    model, ids = load_with_outliers(), tiny.tokens(1, 30)
    with disable_outlier_detection() if saved_bits == 4 else contextlib.nullcontext():
        reader = Reader(model, CompactCache(model.config, 4, 4, max_cache_len)).read(ids)
    reader.save(tmp_path)
    caches = Reader.load(model, tmp_path).cache, copy_with_torch_save(reader.cache)
    expected = compute_logits(model, reader.cache, (3,))
    for cache in caches:
        assert torch.equal(compute_logits(model, cache, (3,)), expected)
        assert get_key_bytes(cache) == [KEY_BYTES[saved_bits], KEY_BYTES[4]]


def test_sparse_prefill_reads_layers_of_different_bit_widths():
    model, results = load_with_outliers(rope=sparse.CHUNKED), []
    for backend in "sdpa", sparse.EVERY_BLOCK:
        model.set_attn_implementation(backend)
        cache = CompactCache(model.config, 4, 4)
        with patch_small_limits(), record_selections() as selections:
            results.append(sparse.generate_logits(model, sparse.create_prompt(), **{CACHE_KEYWORD: cache}))
    assert {selection.inputs.k.shape[3] for selection in selections} == set(KEY_BYTES.values())
    assert error(*results) < 2e-5


def test_compiled_prefill_and_decode_use_the_same_bit_widths():
    model = load_with_outliers()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    actual = compute_logits(compiled, CompactCache(model.config, 4, 4, 48), (39, 1))
    assert error(actual, compute_logits(model, MixedReferenceCache(model.config))) < 2e-5
