"""`CompactCache`, against ordinary caches of keys and values that another quantiser has rounded."""

import copy
import io
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load, save
from transformers import CONFIG_MAPPING, DynamicCache

from hf_rope_ext import CompactCache
from hf_rope_ext.attention.backends import kv_splits
from hf_rope_ext.cache.access import CACHE_KEYWORD
from hf_rope_ext.cache.compact import get_full_attention_indices
from hf_rope_ext.cache.layer import PreallocatedLayer
from hf_rope_ext.quantization.kv import dequantize_kv, get_vector_bytes
from hf_rope_ext.quantization.spec import QuantizationSpec
from hf_rope_ext.utils.memory import ScratchBuffers
from tests import tiny
from tests.formula import stock_config
from tests.generation.test_generation import assert_same_generation, build_left_padded_inputs, generate
from tests.measures import error
from tests.modeling.test_conformance import YARN, family, get_test_rope_settings, has_indexer  # noqa: F401
from tests.quantization.test_kv import apply_reference_quantizer, patch_kv_split_size


@pytest.fixture(autouse=True)
def small_kv_splits():
    with patch_kv_split_size(11):
        yield


class ReferenceCache(DynamicCache):
    def __init__(self, config, key_bits=8, value_bits=8):
        super().__init__(config=config.get_text_config())
        self.bits = key_bits, value_bits

    def update(self, k, v, index, *args, **kwargs):
        if not self.layers[index].is_sliding:
            k, v = self.round(k, index, is_key=True), self.round(v, index, is_key=False)
        return super().update(k, v, index, *args, **kwargs)

    def round(self, x, index, is_key):
        return apply_reference_quantizer(x, self.bits[not is_key], is_key)


class TieMatchingCache(ReferenceCache):
    """Two fp32 models round the odd number that lies halfway differently. This follows `compact` there."""

    def __init__(self, config, compact):
        super().__init__(config, compact.key_bits, compact.value_bits)
        self.compact = compact

    def round(self, x, index, is_key):
        expected, layer = super().round(x, index, is_key), self.compact.layers[index]
        spec = QuantizationSpec.of(x.shape[3], self.bits[not is_key], is_key=is_key)
        actual = dequantize_kv(
            (layer.keys if is_key else layer.values).cpu(), spec, torch.empty(x.shape), ScratchBuffers(x)
        )
        assert (actual == expected).float().mean() > 0.97
        return actual


def load_fp64(name, rope):
    """So that no number lies close enough to halfway for the order of a sum to change its code."""
    return tiny.tune(tiny.load(name, rope, experts_implementation="eager")).double()


def generate_with_both_caches(model, bits=(8, 4), **inputs):
    caches = CompactCache(model.config, *bits), ReferenceCache(model.config, *bits)
    return [generate(model, **inputs, **{CACHE_KEYWORD: cache}) for cache in caches]


def test_under_yarn_every_family_is_upstream_on_rounded_keys_and_values(family):  # noqa: F811
    model, stock = tiny.load(family, YARN), tiny.load(family, config=stock_config(family, YARN | {"rope_type": "yarn"}))
    cache = CompactCache(model.config, 8, 4)
    actual = tiny.logits(model, **{CACHE_KEYWORD: cache})
    assert error(actual, tiny.logits(stock, **{CACHE_KEYWORD: TieMatchingCache(stock.config, cache)})) < 2e-5
    assert error(actual, tiny.logits(stock)) > 0.005


def test_every_family_generates_from_padded_sequences_in_chunks(family):  # noqa: F811
    options = {"eos_token_id": None, "use_cache": True} | ({} if has_indexer(family) else {"prefill_chunk_size": 16})
    for rope, bits in zip(get_test_rope_settings(family), [(4, 4), (8, 8)], strict=False):
        assert_same_generation(
            *generate_with_both_caches(
                load_fp64(family, rope), bits, max_new_tokens=2, **build_left_padded_inputs(17, 24), **options
            )
        )


@pytest.mark.parametrize("rope", tiny.ALL_TYPES, ids=tiny.name_of)
@pytest.mark.parametrize("name", [tiny.HYBRID, "llama"])
def test_every_type_with_beams(name, rope):
    assert_same_generation(
        *generate_with_both_caches(load_fp64(name, rope), **build_left_padded_inputs(9, 20), num_beams=3)
    )


@pytest.mark.parametrize("rope", [tiny.YARN, tiny.JORDAN, tiny.CHUNKED, tiny.GROUPED], ids=tiny.name_of)
def test_rotation_narrower_than_the_familys_own(rope):
    assert_same_generation(
        *generate_with_both_caches(
            load_fp64("llama", rope | {"partial_rotary_factor": 0.5}), **build_left_padded_inputs(9, 20)
        )
    )


def test_image():
    assert_same_generation(*generate_with_both_caches(load_fp64("qwen3_5", tiny.STABILIZED), **tiny.image_inputs()))


@pytest.mark.parametrize("name", [tiny.HYBRID, "llama"])
def test_text_that_outgrows_its_factor_is_recomputed(name):
    model, ids = load_fp64(name, tiny.BARE_YARN), tiny.tokens(1, tiny.NATIVE - 2)
    new, logits = generate(model, input_ids=ids, **{CACHE_KEYWORD: CompactCache(model.config, 8, 4)})
    whole = tiny.logits(model, torch.cat([ids, new[:, :-1]], 1), **{CACHE_KEYWORD: ReferenceCache(model.config, 8, 4)})
    assert error(logits[:, -1], whole[:, -1]) < 2e-5


@pytest.mark.parametrize("name", [tiny.HYBRID, "llama", "gpt_oss"])
def test_prompt_lookup_rolls_compact_cache_back(name):
    model, ids = load_fp64(name, tiny.CHUNKED), torch.arange(1, tiny.VOCAB)[None]
    if name == tiny.HYBRID and not hasattr(DynamicCache, "get_recurrent_states_to_keep"):
        pytest.skip("This release of Transformers cannot roll a hybrid back.")
    with mock.patch.object(PreallocatedLayer, "crop", autospec=True, side_effect=PreallocatedLayer.crop) as crop:
        actual = generate(
            model, input_ids=ids, prompt_lookup_num_tokens=3, **{CACHE_KEYWORD: CompactCache(model.config)}
        )
    assert any(call.args[1] < 0 for call in crop.call_args_list)
    assert_same_generation(actual, generate(model, input_ids=ids, **{CACHE_KEYWORD: ReferenceCache(model.config)}))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
def test_in_16_bits_compact_cache_adds_no_error_of_its_own(dtype, autocast):
    exact = tiny.logits(tiny.load("olmo2", tiny.STABILIZED))
    model = tiny.load("olmo2", tiny.STABILIZED, dtype=torch.float32 if autocast else dtype)
    with torch.autocast("cpu", dtype, enabled=autocast):
        actual, expected = (
            tiny.logits(model, **{CACHE_KEYWORD: kind(model.config)}) for kind in (CompactCache, ReferenceCache)
        )
    assert error(actual, exact) < 1.2 * error(expected, exact)


def test_generate_allocates_compact_cache_once_and_a_crop_frees_slots_in_place():
    model, addresses = tiny.load("llama", tiny.YARN), set()
    cache = CompactCache(model.config, 8, 4)
    layer = cache.layers[-1]
    model.model.layers[-1].register_forward_hook(lambda *_: addresses.add(layer.keys.data_ptr()))
    generate(model, input_ids=tiny.tokens(1, 40), prefill_chunk_size=8, **{CACHE_KEYWORD: cache})
    cache.crop(-10)
    tiny.logits(model, tiny.tokens(1, 10), **{CACHE_KEYWORD: cache})
    assert len(addresses) == 1
    for states, bits in (layer.keys, 8), (layer.values, 4):
        assert states.untyped_storage().nbytes() == 45 * 2 * get_vector_bytes(16, bits, is_key=bits == 8)


def copy_with_torch_save(cache):
    torch.save(cache, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def copy_with_safetensors(cache):
    rebuilt = copy.deepcopy(cache)
    for index in get_full_attention_indices(tiny.config(tiny.HYBRID)):
        layer = rebuilt.layers[index]
        tensors = load(save({"keys": layer.keys.contiguous(), "values": layer.values.contiguous()}))
        layer.keys, layer.values = tensors["keys"], tensors["values"]
    return rebuilt


@pytest.mark.parametrize("copied", [copy.deepcopy, copy_with_torch_save, copy_with_safetensors])
def test_copy_is_independent(copied):
    model = load_fp64(tiny.HYBRID, tiny.CHUNKED)
    cache, ids = CompactCache(model.config, 4, 4), tiny.tokens(1, 30)
    for chunk in ids.split(15, 1):
        tiny.logits(model, chunk, **{CACHE_KEYWORD: cache})
    for seed, each in enumerate([copied(cache), cache], 1):
        text = torch.cat([ids, tiny.tokens(1, 3, seed)], 1)
        expected = generate(model, input_ids=text, **{CACHE_KEYWORD: ReferenceCache(model.config, 4, 4)})
        assert_same_generation(generate(model, input_ids=text, **{CACHE_KEYWORD: each}), expected)


@pytest.mark.skipif("qwen4_text" not in CONFIG_MAPPING, reason="This release of Transformers lacks it.")
def test_compact_cache_is_saved_with_an_indexers_keys():
    model = tiny.load("qwen4_text", YARN)
    tiny.logits(model, **{CACHE_KEYWORD: (cache := CompactCache(model.config))})
    expected, actual = (
        tiny.logits(model, tiny.tokens(2, 1), **{CACHE_KEYWORD: x}) for x in (copy_with_torch_save(cache), cache)
    )
    assert torch.equal(actual, expected)


def test_no_step_dequantizes_a_whole_layer():
    model = tiny.load("glm4", tiny.JORDAN)
    with mock.patch.object(kv_splits, "dequantize_kv", wraps=dequantize_kv) as dequantize:
        generate(model, input_ids=tiny.tokens(), **{CACHE_KEYWORD: CompactCache(model.config)})
    assert max(call.args[0].shape[2] for call in dequantize.call_args_list) == 11


@torch.no_grad()
def test_compiled_model_reads_it():
    model = load_fp64("llama", tiny.STABILIZED)
    compiled, ids = torch.compile(model, fullgraph=True, backend="eager"), tiny.tokens()
    caches = CompactCache(model.config), ReferenceCache(model.config)
    for cache in caches:
        model(ids, **{CACHE_KEYWORD: cache})
    actual, expected = (
        run(ids[:, :1], **{CACHE_KEYWORD: cache}).logits for run, cache in zip((compiled, model), caches, strict=True)
    )
    assert error(actual, expected) < 2e-5


@pytest.mark.parametrize(
    ("options", "bits"), [(None, (8, 8)), ({"nbits": 4}, (4, 4)), ({"value_bits": 4}, (8, 4))], ids=str
)
def test_compact_cache_is_a_hybrids_quantized_cache(options, bits):
    model, ids = load_fp64(tiny.HYBRID, tiny.YARN), tiny.tokens()
    actual = generate(model, input_ids=ids, cache_implementation="quantized", cache_config=options)
    assert_same_generation(
        actual, generate(model, input_ids=ids, **{CACHE_KEYWORD: ReferenceCache(model.config, *bits)})
    )


def test_quantized_means_what_compact_cache_did_for_other_models():
    options = {"input_ids": tiny.tokens(), "cache_implementation": "quantized"}
    with pytest.raises(ValueError, match="only supported for models with only full attention"):
        generate(tiny.load(tiny.HYBRID), **options)
    with pytest.raises(ValueError, match="Unknown quantization backend"):
        generate(tiny.load("llama", tiny.YARN), **options, cache_config={"backend": "none"})
    for wrong, message in ({"backend": "hqq"}, "has no backend"), ({"nbits": 2}, "Use 8 or 4"):
        with pytest.raises(ValueError, match=message):
            generate(tiny.load(tiny.HYBRID, tiny.YARN), **options, cache_config=wrong)


def test_what_compact_cache_cannot_hold_is_refused():
    with pytest.raises(ValueError, match="value_bits=16 is not supported"):
        CompactCache(tiny.config("llama"), 8, 16)
    with pytest.raises(ValueError, match="this model has none"):
        CompactCache(tiny.config("mistral", sliding_window=8))


@pytest.mark.parametrize(
    ("rope", "loading", "inputs", "message"),
    [
        (None, {}, {}, "Load the model with one of its types"),
        (tiny.YARN, {"attn_implementation": "flex_attention"}, {}, "does not support attn_implementation"),
        (
            tiny.YARN,
            {"attn_implementation": "eager"},
            {"output_attentions": True},
            "does not support output_attentions",
        ),
        (tiny.YARN, {}, {"attention_mask": torch.ones(2, 1, 40, 40, dtype=torch.bool)}, "4D attention_mask"),
    ],
)
def test_another_backend_is_refused_before_any_layer_runs(rope, loading, inputs, message):
    model = tiny.load("llama" if loading else tiny.HYBRID, rope, **loading)
    model.model.layers[0].register_forward_pre_hook(lambda *_: pytest.fail("A layer ran."))
    with pytest.raises(ValueError, match=message):
        tiny.logits(model, **inputs, **{CACHE_KEYWORD: CompactCache(model.config)})


def test_training_is_refused_and_an_adapter_generates():
    model = tiny.tune(get_peft_model(load_fp64("llama", tiny.JORDAN), LoraConfig(task_type="CAUSAL_LM")))
    with pytest.raises(ValueError, match="no gradient passes through it"):
        model(tiny.tokens(), labels=tiny.tokens(), **{CACHE_KEYWORD: CompactCache(model.config)})
    with pytest.raises(ValueError, match="no gradient passes through it"):
        CompactCache(model.config).update(*torch.ones(2, 1, 2, 3, 16, requires_grad=True), 0)
    assert_same_generation(*generate_with_both_caches(model, input_ids=tiny.tokens()))
