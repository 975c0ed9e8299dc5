import copy
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import DynamicCache, DynamicLayer, GenerationConfig, StaticCache
from transformers.cache_utils import Cache, QuantizedCache, QuantizedLayer

import hf_rope_ext
from hf_rope_ext.modeling import chunking
from tests import tiny
from tests.measures import error

parametrize_rope = pytest.mark.parametrize(
    "rope", [tiny.STABILIZED, tiny.YARN, tiny.CHUNKED, tiny.GROUPED], ids=tiny.name_of
)
PER_REQUEST = {"rope_type": "yarn-1M", "factor": 6, "per_request": True}


def build_left_padded_inputs(*lengths):
    mask = (torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]).long()
    return {"input_ids": tiny.tokens(*mask.shape) * mask, "attention_mask": mask}


def generate(model, max_new_tokens=6, **inputs):
    """Return the new tokens and the logits that they were sampled from."""
    torch.manual_seed(0)
    output = model.generate(**inputs, max_new_tokens=max_new_tokens, output_logits=True, return_dict_in_generate=True)
    return output.sequences[:, -max_new_tokens:], torch.stack(output.logits, 1)


def assert_same_generation(actual, expected):
    assert torch.equal(actual[0], expected[0])
    assert error(actual[1], expected[1]) < 2e-5


@parametrize_rope
@pytest.mark.parametrize("family", [tiny.HYBRID, "llama", "qwen3_5"])
def test_padded_cached_generation_matches_unpadded_uncached(family, rope):
    model, inputs = tiny.load(family, rope), build_left_padded_inputs(9, 20)
    new_ids, logits = generate(model, **inputs)
    for batch_index, length in enumerate((9, 20)):
        sequence = torch.cat([inputs["input_ids"][batch_index, -length:], new_ids[batch_index, :-1]])[None]
        assert error(logits[batch_index], tiny.logits(model, sequence, use_cache=False)[0, -6:]) < 2e-5


@pytest.mark.parametrize("rope", [tiny.STABILIZED, PER_REQUEST, tiny.CHUNKED], ids=tiny.name_of)
@pytest.mark.parametrize("family", [tiny.HYBRID, "llama"])
@pytest.mark.parametrize(
    ("search", "cache"),
    [
        ({}, {"cache_implementation": "static"}),
        ({}, {"prefill_chunk_size": 23}),
        ({}, {"prefill_chunk_size": 30, "cache_implementation": "static"}),
        ({"num_beams": 3}, {}),
        ({"do_sample": True, "num_return_sequences": 2}, {}),
    ],
    ids=str,
)
def test_each_decoding_strategy_and_cache_matches_uncached(family, rope, search, cache):
    model, inputs = tiny.load(family, rope), build_left_padded_inputs(9, 61)
    assert_same_generation(
        generate(model, **inputs, **search, **cache), generate(model, **inputs, **search, use_cache=False)
    )


@parametrize_rope
def test_speculative_decoding_equals_greedy(rope):
    model, ids = tiny.load("llama", rope), tiny.tokens(1, 10).repeat(1, 3)
    expected = model.generate(ids, max_new_tokens=12)
    for options in {"prompt_lookup_num_tokens": 3}, {"assistant_model": tiny.load("llama", tiny.JORDAN)}:
        assert torch.equal(model.generate(ids, max_new_tokens=12, **options), expected)


@parametrize_rope
def test_inputs_embeds_prompt_matches_input_ids(rope):
    model, ids = tiny.load(rope=rope), tiny.tokens()
    embeds = model.get_input_embeddings()(ids)
    assert_same_generation(generate(model, inputs_embeds=embeds, prefill_chunk_size=16), generate(model, input_ids=ids))


@pytest.mark.parametrize("family", tiny.VISION)
def test_image_prompt_matches_uncached(family):
    model, inputs = tiny.load(family, tiny.STABILIZED), tiny.image_inputs()
    expected = generate(model, **inputs, use_cache=False)
    assert_same_generation(generate(model, **inputs), expected)
    assert_same_generation(generate(model, **inputs, prefill_chunk_size=7), expected)
    assert error(generate(model, **inputs | {"pixel_values": -inputs["pixel_values"]})[1], expected[1]) > 0.01


@parametrize_rope
@pytest.mark.parametrize("family", [tiny.HYBRID, "llama"])
@pytest.mark.parametrize("cache_class", [DynamicCache, StaticCache])
def test_user_cache_can_be_copied_and_continued(family, rope, cache_class):
    model, ids = tiny.load(family, rope), tiny.tokens(1)
    cache = cache_class(config=model.config, **({"max_cache_len": 50} if cache_class is StaticCache else {}))
    tiny.logits(model, ids[:, :25], past_key_values=cache)
    expected = generate(model, input_ids=ids)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    assert_same_generation(generate(model, **inputs, past_key_values=copy.deepcopy(cache)), expected)
    assert_same_generation(generate(model, **inputs, past_key_values=cache, prefill_chunk_size=4), expected)


@pytest.mark.parametrize("rope", [tiny.STABILIZED, PER_REQUEST], ids=tiny.name_of)
def test_compiled_static_cache_step_matches_eager(rope):
    torch.compiler.reset()
    model, inputs = tiny.load("llama", rope), build_left_padded_inputs(9, 20)
    ids, mask = inputs.values()
    cache = StaticCache(config=model.config, max_cache_len=30)
    tiny.logits(model, ids[:, :17], attention_mask=mask[:, :17], past_key_values=cache)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    steps = [
        tiny.logits(compiled, ids[:, n - 1 : n], attention_mask=mask[:, :n], past_key_values=cache)
        for n in (18, 19, 20)
    ]
    assert error(torch.cat(steps, 1), tiny.logits(model, **inputs)[:, 17:]) < 2e-5


def test_long_prompt_is_chunked_and_preallocated_by_default():
    model, ids, calls = tiny.load(rope=tiny.YARN), tiny.tokens(1, 200), []
    expected = generate(model, input_ids=ids, use_cache=False)
    cache = DynamicCache(config=model.config)
    model.model.layers[2].register_forward_hook(
        lambda _, inputs, out: calls.append((inputs[0].shape[1], cache.layers[2].keys.data_ptr()))
    )
    with mock.patch.object(chunking, "_CPU_CHUNK_SIZE", 64):
        assert_same_generation(generate(model, input_ids=ids, past_key_values=cache), expected)
    assert [length for length, _ in calls] == [64, 64, 64, 8, 1, 1, 1, 1, 1]
    assert len({address for _, address in calls}) == 1
    assert cache.layers[2].keys.untyped_storage().nbytes() < 1.2 * cache.layers[2].keys.nbytes


def test_cache_append_does_not_modify_shared_tensors():
    model, ids = tiny.load("llama", tiny.JORDAN), tiny.tokens(1)
    cache = DynamicCache(config=model.config)
    with torch.inference_mode():
        model(ids[:, :20], past_key_values=cache)
    shallow_copy = copy.copy(cache)
    shallow_copy.layers = [copy.copy(layer) for layer in cache.layers]
    tiny.logits(model, ids[:, 20:30], past_key_values=cache)
    tiny.logits(model, ids[:, :5], past_key_values=shallow_copy)
    shared_keys = cache.layers[0].keys
    snapshot = shared_keys.clone()
    cache.crop(-4)
    tiny.logits(model, ids[:, :2], past_key_values=cache)
    assert torch.equal(shared_keys, snapshot)
    cache.crop(-2)
    address = cache.layers[1].keys.data_ptr()
    assert error(tiny.logits(model, ids[:, 26:], past_key_values=cache), tiny.logits(model, ids)[:, 26:]) < 2e-5
    assert cache.layers[1].keys.data_ptr() == address


def test_evicting_cache_is_rejected():
    model = tiny.load("llama", tiny.JORDAN)
    cache = DynamicCache(config=tiny.config("qwen3_moe", use_sliding_window=True, sliding_window=8))
    with pytest.raises(ValueError, match="no window or eviction"):
        model.generate(tiny.tokens(), past_key_values=cache, max_new_tokens=3)


def test_cache_round_trips_through_safetensors_and_torch_save(tmp_path):
    model, ids = tiny.load("llama", tiny.BARE_YARN), tiny.tokens(1)
    cache = DynamicCache(config=model.config)
    tiny.logits(model, ids[:, :25], past_key_values=cache)
    save_file(
        {f"{i}.{n}": getattr(x, n) for i, x in enumerate(cache.layers) for n in ("keys", "values")}, tmp_path / "a"
    )
    tensors = load_file(tmp_path / "a")
    rebuilt = DynamicCache([(tensors[f"{i}.keys"], tensors[f"{i}.values"]) for i in range(2)])
    tiny.logits(model, ids[:, 25:30], past_key_values=cache)
    torch.save(cache, tmp_path / "b")
    with torch.serialization.safe_globals([DynamicCache, DynamicLayer]):
        unpickled = torch.load(tmp_path / "b")
    for loaded_cache in rebuilt, unpickled:
        assert_same_generation(
            generate(model, input_ids=ids, past_key_values=loaded_cache), generate(model, input_ids=ids)
        )


def test_offloaded_cache_prefetches_on_compute_stream_and_synchronizes():
    """The streams are mocked; tests/gpu uses real ones."""
    model, compute_stream, calls = tiny.load("llama", tiny.JORDAN), mock.MagicMock(), []
    cache = DynamicCache(config=model.config, offloading=True)
    with (
        mock.patch("torch.accelerator.current_stream", return_value=compute_stream),
        mock.patch("torch.cuda.default_stream"),
        mock.patch.object(DynamicLayer, "prefetch", lambda _: calls.append(compute_stream.__enter__.call_count)),
    ):
        assert error(tiny.logits(model, past_key_values=cache), tiny.logits(model)) < 2e-5
    assert calls == [1, 2]
    assert compute_stream.synchronize.call_count == 2


@pytest.mark.parametrize("rope", [tiny.JORDAN, tiny.YARN], ids=tiny.name_of)
def test_continuous_batching_and_mtp_are_rejected(rope):
    model = tiny.load("llama", rope)
    with pytest.raises(ValueError, match="paged cache"):
        model.generate_batch([[1, 2, 3]], GenerationConfig(max_new_tokens=2))
    assert model.config._attn_implementation == "sdpa"
    if hasattr(GenerationConfig(), "use_mtp"):
        with pytest.raises(ValueError, match="use_mtp"):
            model.generate(tiny.tokens(1), max_new_tokens=2, use_mtp=True)


def test_cache_from_other_settings_is_rejected():
    model = tiny.load("llama", tiny.YARN)
    cache = DynamicCache(config=model.config)
    tiny.logits(model, past_key_values=cache)
    with pytest.raises(ValueError, match="other rope settings"):
        tiny.logits(tiny.load("llama", tiny.CHUNKED), past_key_values=cache)


def test_prefill_does_not_attend_to_quantized_keys():
    class RoundingLayer(QuantizedLayer):
        def _quantize(self, tensor, axis):
            return tensor.round()

        def _dequantize(self, tensor):
            return tensor

    def generate_logits(rope):
        cache = object.__new__(QuantizedCache)
        Cache.__init__(cache, layers=[RoundingLayer(), RoundingLayer()])
        return generate(tiny.load("llama", rope), input_ids=tiny.tokens(), past_key_values=cache)[1]

    with mock.patch.object(chunking, "_CPU_CHUNK_SIZE", 16):
        assert error(generate_logits(tiny.BARE_YARN), generate_logits(None)) < 2e-5


@pytest.mark.parametrize("applied", [True, False])
def test_upstream_model_cache_is_rejected(applied):
    model, ids = tiny.load("llama", None if applied else tiny.CHUNKED), tiny.tokens(1, 14)
    cache = DynamicCache(config=model.config)
    tiny.logits(model if applied else tiny.load("llama"), ids[:, :12], past_key_values=cache)
    if applied:
        vars(cache).pop("rope_ext_notes", None)  # as if filled before any plugin type was in use
        hf_rope_ext.apply(model, tiny.CHUNKED)
    with pytest.raises(ValueError, match="the stock ones"):
        tiny.logits(model, ids[:, 12:], past_key_values=cache)


def test_dual_chunk_assistant_accepts_pad_id_in_prompt():
    model, ids = tiny.load("llama", tiny.YARN), tiny.tokens(1, 30)
    ids[0, 5] = model.config.pad_token_id
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 8, "eos_token_id": 95}
    assisted = model.generate(ids, **options, assistant_model=tiny.load("llama", tiny.CHUNKED))
    assert torch.equal(assisted, model.generate(ids, **options))


def test_jit_trace_and_onnx_export_are_rejected():
    with pytest.raises(ValueError, match="cannot record"):
        torch.jit.trace(tiny.load("llama", tiny.YARN, use_cache=False), tiny.tokens(), strict=False)
    with mock.patch("torch.onnx.is_in_onnx_export", lambda: True), pytest.raises(ValueError, match="cannot record"):
        tiny.logits(tiny.load("llama", tiny.CHUNKED))


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_autocast_keeps_the_cache_in_16_bits(family):
    model, ids = tiny.load(family, tiny.JORDAN), tiny.tokens()
    cache = DynamicCache(config=model.config)
    with torch.autocast("cpu", torch.bfloat16):
        for chunk in ids.split(39, 1):
            tiny.logits(model, chunk, past_key_values=cache)
    assert {layer.keys.dtype for layer in cache.layers} == {torch.bfloat16}
