"""`per_request`, the default of yarn-1M: the YaRN factor depends on each sequence's length."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from peft import PrefixTuningConfig, PromptTuningConfig, get_peft_model
from transformers import DynamicCache, StaticCache, pipeline

from tests import tiny
from tests.formula import stock_config
from tests.generation.test_generation import PER_REQUEST, assert_same_generation, build_left_padded_inputs, generate
from tests.measures import error


def load_fixed_factor_model(factor, family="llama"):
    return tiny.load(family, {"rope_type": "yarn-1M", "factor": factor} if factor > 1 else None)


class Float64Mode(torch.overrides.TorchFunctionMode):
    """Replaces casts to fp32 with casts to fp64. Upstream's DeltaNet, RMSNorm and RoPE use fp32 in any model."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def promote_dtype(value):
            return torch.float64 if value is torch.float32 else value

        function = torch.Tensor.double if function is torch.Tensor.float else function
        kwargs = {name: promote_dtype(value) for name, value in (kwargs or {}).items()}
        return function(*map(promote_dtype, args), **kwargs)


def compute_reference_logits(family, sequence):
    """Return the next token's logits from upstream YaRN in fp64, with the smallest factor that covers `sequence`."""
    factor = next(factor for factor in (1, 2, 4, 8) if len(sequence) <= factor * tiny.NATIVE)
    model = load_float64_reference(family, factor)
    with Float64Mode():
        return tiny.logits(model, sequence[None], position_ids=torch.arange(len(sequence))[None])[0, -1]


@functools.cache
def load_float64_reference(family, factor):
    return copy.deepcopy(load_upstream_yarn(family, factor)).double()


@functools.cache
def load_upstream_yarn(family, factor):
    return tiny.load(
        family, config=stock_config(family, {"rope_type": "yarn", "factor": float(factor)} if factor > 1 else {})
    )


def assert_steps_match_reference(family, prompt, new_ids, logits):
    expected = [compute_reference_logits(family, torch.cat([prompt, new_ids[:count]])) for count in range(len(new_ids))]
    assert max(map(error, logits, expected)) < 2e-5


@pytest.mark.parametrize(("length", "factor"), [(64, 1), (65, 2), (128, 2), (129, 4)])
def test_sequence_gets_smallest_covering_factor(length, factor):
    ids = tiny.tokens(1, length)
    assert (
        error(
            tiny.logits(tiny.load("llama", tiny.BARE_YARN), ids), tiny.logits(load_upstream_yarn("llama", factor), ids)
        )
        < 2e-5
    )


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in ("llama", tiny.HYBRID, "qwen3_5", "gemma3", "phi3", "lfm2")),
        *((family, {"cache_implementation": "static"}) for family in ("llama", tiny.HYBRID, "olmo3")),
        ("llama", {"use_cache": False}),
        ("llama", {"prefill_chunk_size": 25}),
        ("llama", {"prefill_chunk_size": 25, "output_hidden_states": True}),
    ],
    ids=str,
)
def test_each_step_uses_factor_of_current_sequence_length(family, options):
    lengths = (9, 61, 63, 126)
    inputs = build_left_padded_inputs(*lengths)
    new_ids, logits = generate(tiny.load(family, tiny.BARE_YARN), **inputs, **options)
    for batch_index, length in enumerate(lengths):
        assert_steps_match_reference(
            family, inputs["input_ids"][batch_index, -length:], new_ids[batch_index], logits[batch_index]
        )


@pytest.mark.parametrize("length_limit", [{"max_new_tokens": 200}, {"max_length": 2**20}], ids=str)
def test_length_limit_does_not_affect_factor(length_limit):
    ids = tiny.tokens(1, 10)
    expected = load_upstream_yarn("llama", 1).generate(ids, max_new_tokens=20)
    stopping_criteria = [lambda sequence, _: torch.tensor([sequence.shape[1] == 30])]
    assert torch.equal(
        tiny.load("llama", tiny.BARE_YARN).generate(ids, stopping_criteria=stopping_criteria, **length_limit), expected
    )


def test_embeddings_and_images_are_recomputed():
    model, ids = tiny.load("llama", tiny.BARE_YARN), tiny.tokens(1, 62)
    new_ids, logits = generate(model, inputs_embeds=model.get_input_embeddings()(ids))
    assert_steps_match_reference("llama", ids[0], new_ids[0], logits[0])
    for family in "qwen3_5", "qwen3_vl", "qwen2_5_vl", "gemma3":
        inputs = tiny.image_inputs(family)
        model = tiny.load(
            family, tiny.BARE_YARN | {"original_max_position_embeddings": inputs["input_ids"].shape[1] + 2}
        )
        assert_same_generation(generate(model, **inputs), generate(model, **inputs, use_cache=False))


@pytest.mark.parametrize("family", ["llama", tiny.HYBRID, "olmo3"])
@pytest.mark.parametrize("length", [57, 60, 64])
def test_assisted_generation_matches_greedy_across_factor_limit(family, length):
    model, ids = tiny.load(family, tiny.BARE_YARN), tiny.tokens(1, 8).repeat(1, 8)[:, :length]
    expected = generate(model, max_new_tokens=12, input_ids=ids, use_cache=False)
    drafters = [{"prompt_lookup_num_tokens": 10}, {"assistant_model": tiny.load("llama", tiny.BARE_YARN)}]
    try:
        load_upstream_yarn(family, 1).generate(ids, max_new_tokens=2, **drafters[0])
    except ValueError:
        pytest.skip("This Transformers version has no assisted generation for the family.")
    for drafter in drafters:
        assert_same_generation(generate(model, max_new_tokens=12, input_ids=ids, **drafter), expected)


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_right_padding_needs_no_mask(family):
    """lm-eval passes its batches this way."""
    model, lengths = tiny.load(family, tiny.BARE_YARN), torch.tensor([140, 100, 64, 10])
    ids = tiny.tokens(4, 140) * (torch.arange(140) < lengths[:, None])
    actual = tiny.logits(model, ids)
    for batch_index, (length, factor) in enumerate(zip(lengths, (4, 2, 1, 1), strict=True)):
        assert (
            error(
                actual[batch_index, :length],
                tiny.logits(load_upstream_yarn(family, factor), ids[batch_index, None, :length])[0],
            )
            < 2e-5
        )
        assert (
            error(actual[batch_index, -1], compute_reference_logits(family, ids[batch_index])) < 2e-5
        )  # the pad ids may be real tokens


@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize(("pad_id", "length", "padded_length"), [(0, 64, 65), (0, 40, 128), (95, 40, 128)])
def test_trailing_pad_ids_that_change_longest_sequence_factor_require_mask(batch_size, pad_id, length, padded_length):
    model, ids = tiny.load("llama", tiny.BARE_YARN, pad_token_id=pad_id), tiny.tokens(batch_size, padded_length)
    ids[0, length:] = ids[1:, 10:] = pad_id
    with pytest.raises(ValueError, match="needs an attention_mask"):
        tiny.logits(model, ids)
    actual = tiny.logits(model, ids, attention_mask=torch.ones_like(ids))
    assert error(actual[:1], tiny.logits(load_upstream_yarn("llama", 2), ids[:1])) < 2e-5


def test_trailing_pad_ids_that_change_no_token_factor_need_no_mask():
    model, ids = tiny.load("llama", tiny.BARE_YARN), tiny.tokens(1, 70) * (torch.arange(70) < 65)
    assert error(tiny.logits(model, ids), tiny.logits(load_upstream_yarn("llama", 2), ids)) < 2e-5
    assert tiny.logits(model, torch.zeros_like(ids)).isfinite().all()


def test_compiled_right_padding_requires_mask():
    torch.compiler.reset()
    model, ids = torch.compile(tiny.load("llama", tiny.BARE_YARN), fullgraph=True, backend="eager"), tiny.tokens(2, 70)
    assert error(tiny.logits(model, ids), tiny.logits(load_upstream_yarn("llama", 2), ids)) < 2e-5
    ids[0, 40:] = 0
    with pytest.raises(RuntimeError, match="needs an attention_mask"):
        tiny.logits(model, ids)


def test_prepared_masks_select_factor_or_raise():
    model, inputs = tiny.load("gemma3", tiny.BARE_YARN), tiny.image_inputs("gemma3")
    expected = tiny.logits(tiny.load("gemma3"), **inputs)
    assert error(tiny.logits(model, **inputs), expected) < 2e-5
    padded = {key: F.pad(inputs[key], (0, 60)) for key in ("input_ids", "token_type_ids")}
    padded |= {"attention_mask": (padded["input_ids"] > 0).long(), "position_ids": torch.arange(78)[None]}
    assert error(tiny.logits(model, **inputs | padded)[:, :18], expected) < 2e-5

    model, causal = tiny.load("llama", tiny.BARE_YARN), torch.ones(1, 1, 65, 65).tril().bool()
    ids = tiny.tokens(1, 65)
    native_logits = tiny.logits(model, ids[:, :64], attention_mask=causal[..., :64, :64])
    assert error(native_logits, tiny.logits(load_upstream_yarn("llama", 1), ids[:, :64])) < 2e-5
    with pytest.raises(ValueError, match="needs sequence lengths"):
        tiny.logits(model, ids, attention_mask=causal)


@pytest.mark.parametrize("length", [60, 100])
def test_cache_rebuilt_from_tensors_gets_factor_of_its_length(length):
    model, ids = tiny.load("llama", tiny.BARE_YARN), tiny.tokens(1, length)
    out = model.generate(ids, max_new_tokens=2, return_dict_in_generate=True)
    rebuilt, input_lengths = DynamicCache([(layer.keys, layer.values) for layer in out.past_key_values.layers]), []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, out: input_lengths.append(ids[0].shape[1]))
    new_ids, logits = generate(
        model, input_ids=out.sequences, attention_mask=torch.ones_like(out.sequences), past_key_values=rebuilt
    )
    assert input_lengths[0] == 1
    assert_steps_match_reference("llama", out.sequences[0], new_ids[0], logits[0])


def test_earlier_long_sequence_does_not_affect_rebuilt_cache_or_prefix_tuning():
    model, ids = tiny.load("llama", tiny.BARE_YARN), tiny.tokens(1, 100)
    tiny.logits(model, ids)
    tiny.logits(model, ids[:, :30], past_key_values=(cache := DynamicCache(config=model.config)))
    rebuilt = DynamicCache([(layer.keys, layer.values) for layer in cache.layers])
    expected = tiny.logits(model, ids[:, :40])[:, 30:]
    assert error(tiny.logits(model, ids[:, 30:40], past_key_values=rebuilt), expected) < 2e-5
    tuned = get_peft_model(model, PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4))
    assert tuned(input_ids=ids[:, :40], labels=ids[:, :40]).loss.isfinite()


def test_unsupported_request_is_rejected_before_first_token():
    ids, model = tiny.tokens(1, 55), tiny.load("llama", PER_REQUEST)
    tuned = get_peft_model(
        tiny.load("llama", PER_REQUEST), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5)
    )
    assert tuned.generate(input_ids=ids, max_new_tokens=5).shape[1] == 60
    assert model.generate(tiny.tokens(1, 380), max_new_tokens=5).shape[1] == 385
    for hooked_model in model, tuned.base_model:
        hooked_model.register_forward_pre_hook(lambda *_: pytest.fail("forward ran before the request was rejected"))
    with pytest.raises(ValueError, match="exceeds the 384 tokens"):
        model.generate(tiny.tokens(1, 380), max_new_tokens=6)
    with pytest.raises(ValueError, match="learned prompt"):
        tuned.generate(input_ids=ids, max_new_tokens=6)


def test_factor_tracks_cache_reorder_crop_and_reset():
    model, inputs = tiny.load("llama", PER_REQUEST), build_left_padded_inputs(10, 100)
    ids, mask = inputs.values()
    cache = DynamicCache(config=model.config)
    tiny.logits(model, ids[:, :-1], attention_mask=mask[:, :-1], past_key_values=cache)
    cache = copy.deepcopy(cache)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([0, 3]))
    cache.reorder_cache(torch.tensor([1, 0]))
    last = tiny.logits(model, ids.flip(0)[:, -1:], attention_mask=mask.flip(0), past_key_values=cache)
    assert error(last.flip(0), tiny.logits(model, **inputs)[:, -1:]) < 2e-5
    cache.crop(-50)
    with pytest.raises(ValueError, match="needs another YaRN factor"):  # the long sequence's keys are still scaled
        tiny.logits(model, ids[:, :1], past_key_values=cache)
    cache.crop(-50)
    assert error(tiny.logits(model, past_key_values=cache), tiny.logits(load_fixed_factor_model(1))) < 2e-5


def test_cache_that_cannot_be_recomputed_is_rejected_and_unchanged():
    model, ids = tiny.load("llama", PER_REQUEST), tiny.tokens(1, 70)
    cache = DynamicCache(config=model.config)
    tiny.logits(model, ids[:, :60], past_key_values=cache)
    with pytest.raises(ValueError, match="needs another YaRN factor"):
        tiny.logits(model, ids[:, 60:], past_key_values=cache)
    with pytest.raises(ValueError, match="only the new tokens"):
        model.generate(ids[:, 60:61], attention_mask=torch.ones(1, 61), past_key_values=cache, max_new_tokens=20)
    assert cache.get_seq_length() == 60


def test_assistant_model_is_supported_and_guidance_scale_is_rejected():
    model, ids = tiny.load("llama", PER_REQUEST), tiny.tokens(1, 55)
    assisted = model.generate(ids, max_new_tokens=30, assistant_model=tiny.load("llama", PER_REQUEST))
    assert torch.equal(assisted, model.generate(ids, max_new_tokens=30))
    with pytest.raises(ValueError, match="guidance_scale"):
        model.generate(ids, max_new_tokens=30, guidance_scale=1.5)


@pytest.mark.parametrize("family", [tiny.HYBRID, "llama", "qwen3_5"])
@pytest.mark.parametrize("cache_class", [DynamicCache, StaticCache])
def test_multi_turn_chat_recomputes_at_each_factor_limit(family, cache_class):
    model, input_lengths = tiny.load(family, tiny.BARE_YARN), []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, out: input_lengths.append(ids[0].shape[1]))
    cache = cache_class(config=model.config, **({"max_cache_len": 200} if cache_class is StaticCache else {}))
    sequence, prefill_lengths = tiny.tokens(1, 0), []
    for turn, factor in enumerate([1, 1, 2, 2, 4]):
        sequence = torch.cat([sequence, tiny.tokens(1, 24, seed=turn)], 1)
        input_lengths.clear()
        inputs = {"input_ids": sequence, "attention_mask": torch.ones_like(sequence)}
        completion = generate(model, **inputs, past_key_values=cache)
        assert_same_generation(completion, generate(load_fixed_factor_model(factor, family), **inputs))
        sequence, prefill_lengths = torch.cat([sequence, completion[0]], 1), [*prefill_lengths, input_lengths[0]]
    assert prefill_lengths == [24, 25, 84, 25, 144]


def test_cached_image_is_not_recomputed_without_pixel_values():
    model, inputs = tiny.load("qwen3_5", tiny.BARE_YARN), tiny.image_inputs()
    cache = DynamicCache(config=model.config)
    sequence = model.generate(**inputs, past_key_values=cache, max_new_tokens=2)
    with pytest.raises(ValueError, match="has images"):
        model.generate(sequence, past_key_values=cache, max_new_tokens=60)


def test_factor_covers_position_ids():
    model, ids = tiny.load("llama", tiny.BARE_YARN), tiny.tokens(2, 10)
    positions = torch.arange(10) + torch.tensor([[0], [180]])
    actual = tiny.logits(model, ids, position_ids=positions)
    step_logits = generate(model, input_ids=ids, position_ids=positions)[1]
    for batch_index, factor in enumerate((1, 4)):
        sequence_inputs = {"input_ids": ids[batch_index, None], "position_ids": positions[batch_index, None]}
        assert error(actual[batch_index], tiny.logits(load_fixed_factor_model(factor), **sequence_inputs)[0]) < 2e-5
        assert (
            error(step_logits[batch_index], generate(load_fixed_factor_model(factor), **sequence_inputs)[1][0]) < 2e-5
        )


def test_pipeline_matches_upstream_on_short_prompt_and_scales_long_prompt():
    def generate_completions(model):
        generator = pipeline("text-generation", model, tokenizer=tiny.tokenizer())
        return [generator(text, max_new_tokens=12, do_sample=False) for text in ("short", "a longer prompt " * 6)]

    plugin, upstream, doubled = map(
        generate_completions,
        (tiny.load("llama", tiny.BARE_YARN), load_fixed_factor_model(1), load_fixed_factor_model(2)),
    )
    assert plugin == [upstream[0], doubled[1]]
    assert upstream[1] != doubled[1]


def test_short_request_on_cropped_cache_matches_upstream():
    model, ids = tiny.load("llama", tiny.BARE_YARN), tiny.tokens(1, 70)
    cache = DynamicCache(config=model.config)
    tiny.logits(model, ids, past_key_values=cache)
    cache.crop(-60)
    with pytest.raises(ValueError, match="needs another YaRN factor"):
        tiny.logits(model, ids[:, 10:20], past_key_values=cache)
    short = {"input_ids": ids[:, :20], "attention_mask": torch.ones(1, 20)}
    assert_same_generation(
        generate(model, **short, past_key_values=cache), generate(load_fixed_factor_model(1), **short)
    )
