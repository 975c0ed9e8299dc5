import copy
import re
import threading
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, PrefixTuningConfig, get_peft_model
from transformers import CONFIG_MAPPING, CompileConfig, DynamicCache, GenerationConfig, StaticCache
from transformers.generation import BaseStreamer

import hf_rope_ext
from hf_rope_ext import CompactCache, Reader
from hf_rope_ext.config.families import FAMILIES
from tests import tiny
from tests.prefix_cache.completions import FIRST_PROMPT, PREFIX, SECOND_PROMPT, assert_completion_matches, get_addresses

# Recurrent state of three kinds, a sliding window, and neither.
KINDS = [tiny.HYBRID, "lfm2", "granitemoehybrid", "olmo3", "llama"]
DRAFTS_ON_HYBRIDS = hasattr(transformers.Cache, "get_recurrent_states_to_keep")


def load(family=tiny.HYBRID, rope=tiny.YARN, **options):
    model = tiny.load(family, rope, **options)
    model.generation_config.prefill_chunk_size = None
    return model


def read_in_chunks(model, text=PREFIX, size=16):
    model.generation_config.prefill_chunk_size = size
    reader = Reader(model).read(text)
    model.generation_config.prefill_chunk_size = None
    return reader


def record_token_counts(module):
    """The number of tokens in each call."""
    calls = []
    module.register_forward_hook(lambda _, __, output: calls.append(output.shape[1]))
    return calls


@pytest.mark.parametrize("family", [family.name for family in FAMILIES])
def test_every_family_matches_generate_before_and_after_saving(family, tmp_path):
    if family not in CONFIG_MAPPING:
        pytest.skip("This release of Transformers lacks it.")
    reader = read_in_chunks(load(family))
    reader.save(tmp_path)
    for each in reader, Reader.load(reader.model, tmp_path):
        before = get_addresses(each)
        each.generate(FIRST_PROMPT, max_new_tokens=3)
        assert_completion_matches(each, PREFIX, SECOND_PROMPT)
        assert get_addresses(each) == before


@pytest.mark.parametrize("rope", [None, tiny.BARE_YARN, *tiny.ALL_TYPES], ids=tiny.name_of)
def test_every_type_accepts_more_text_between_prompts(rope):
    reader = read_in_chunks(load(rope=rope), PREFIX[:, :20])
    assert_completion_matches(reader, PREFIX[:, :20], FIRST_PROMPT)
    before = get_addresses(reader.read(PREFIX[0, 20:21]))
    reader.read(PREFIX[0, 21:].tolist()).read([])
    assert_completion_matches(reader, PREFIX, SECOND_PROMPT)
    assert torch.equal(reader.ids, PREFIX) and get_addresses(reader) == before


@pytest.mark.parametrize(
    ("family", "rope", "bits"),
    [
        (tiny.HYBRID, tiny.CHUNKED, (8, 4)),
        ("olmo3", tiny.YARN, (4, 4)),
        ("glm4", tiny.JORDAN, (8, 8)),
        *[("qwen4_text", tiny.YARN, (8, 4))] * ("qwen4_text" in CONFIG_MAPPING),
    ],
    ids=tiny.name_of,
)
def test_compact_cache_generates_as_it_does_in_generate(family, rope, bits, tmp_path):
    model = load(family, rope)
    reader = Reader(model, CompactCache(model.config, *bits)).read(PREFIX)
    reader.save(tmp_path)
    for each in reader, Reader.load(model, tmp_path):
        before = get_addresses(each)
        schedule_interrupt(model.model.layers[-1], after=1)
        with pytest.raises(KeyboardInterrupt):
            each.generate(FIRST_PROMPT, max_new_tokens=3)
        assert_completion_matches(each, PREFIX, SECOND_PROMPT, cache=CompactCache(model.config, *bits))
        assert get_addresses(each) == before and each.cache.layers[1].keys.dtype == torch.uint8


def test_compact_cache_is_read_again_under_a_larger_factor():
    model, text = load(rope=tiny.BARE_YARN), tiny.tokens(1, 70)
    reader = Reader(model, CompactCache(model.config)).read(text[:, :40]).read(text[:, 40:])
    assert_completion_matches(reader, text, SECOND_PROMPT, cache=CompactCache(model.config))


def test_reading_is_in_chunks_and_makes_no_logits():
    model = load()
    chunks, heads = record_token_counts(model.get_input_embeddings()), record_token_counts(model.lm_head)
    reader = read_in_chunks(model)
    assert (chunks, heads) == ([16, 16, 5], [])
    reader.generate(FIRST_PROMPT, max_new_tokens=2, prefill_chunk_size=4)
    assert (chunks[3:], heads) == ([4, 4, 1, 1], [1, 1])


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.7, "no_repeat_ngram_size": 2},
        {"do_sample": True, "top_k": 20, "temperature": 1.5},
        {"max_new_tokens": None, "max_length": 50},
        {"generation_config": GenerationConfig(repetition_penalty=2.0)},
        {"guidance_scale": 1.5},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_see_the_whole_text(options):
    assert_completion_matches(Reader(load()).read(PREFIX), PREFIX, FIRST_PROMPT, **options)


@pytest.mark.parametrize("rope", [None, tiny.CHUNKED], ids=tiny.name_of)
@pytest.mark.parametrize("family", ["llama", "olmo3", *["qwen3_5"] * DRAFTS_ON_HYBRIDS])
def test_drafts_give_the_same_completion_without_reading_the_text_again(family, rope):
    model, prompt = load(family, rope), PREFIX[:, 5:9]
    reader = Reader(model).read(PREFIX)
    before, calls = get_addresses(reader), record_token_counts(model.get_input_embeddings())
    reader.generate(prompt, max_new_tokens=8, prompt_lookup_num_tokens=3)
    assert calls[0] == 4 + 3
    assert_completion_matches(reader, PREFIX, prompt, prompt_lookup_num_tokens=3, max_new_tokens=12)
    assert_completion_matches(reader, PREFIX, prompt, assistant_model=load(family, tiny.YARN))
    assert_completion_matches(reader, PREFIX, SECOND_PROMPT)
    assert get_addresses(reader) == before


def test_pad_ids_in_the_text_are_text_and_a_checkpoints_cache_options_give_way():
    model, text = load(), PREFIX.index_fill(1, torch.tensor([0, 1, 20]), 0)
    model.generation_config.update(use_cache=False, cache_implementation="static")
    assert_completion_matches(Reader(model).read(text), text, FIRST_PROMPT, reference=load())


@pytest.mark.parametrize("rope", [None, tiny.STABILIZED], ids=tiny.name_of)
@pytest.mark.parametrize("family", ["qwen3_5", "qwen2_5_vl"])
def test_earlier_image_shifts_no_positions(family, rope):
    model = load(family, rope)
    reader = Reader(model).read(PREFIX)
    model.generate(**tiny.image_inputs(), max_new_tokens=1)
    assert_completion_matches(reader, PREFIX, FIRST_PROMPT, reference=load(family, rope))


class Collector(BaseStreamer):
    def __init__(self):
        self.parts, self.ended = [], threading.Event()

    def put(self, value):
        self.parts.append(value.flatten().tolist())

    def end(self):
        self.ended.set()


def test_streamer_gets_the_prompt_and_then_each_token():
    reader, streamer = Reader(load()).read(PREFIX), Collector()
    expected = reader.generate(FIRST_PROMPT, max_new_tokens=4)[0].tolist()
    thread = threading.Thread(
        target=reader.generate, args=[FIRST_PROMPT], kwargs={"max_new_tokens": 4, "streamer": streamer}
    )
    thread.start()
    assert streamer.ended.wait(60)
    assert_completion_matches(reader, PREFIX, SECOND_PROMPT)  # while the thread may still be rewinding
    thread.join()
    assert streamer.parts == [expected[:9], *([token] for token in expected[9:])]


def test_call_from_a_streamer_raises_and_leaves_the_reader_usable():
    reader, streamer = Reader(load("llama")).read(PREFIX), Collector()
    streamer.end = lambda: reader.read(FIRST_PROMPT)
    with pytest.raises(RuntimeError, match=r"Reader.read was called from inside.*after that call returns"):
        reader.generate(FIRST_PROMPT, max_new_tokens=1, streamer=streamer)
    assert_completion_matches(reader, PREFIX, SECOND_PROMPT)


def test_documented_conversation_matches_generate_on_the_templated_chat():
    page = (Path(__file__).parents[2] / "docs/generation.md").read_text(encoding="utf-8")
    recipe = re.search(r"### A conversation.*?```python\n(.*?)```", page, re.DOTALL)[1]
    model, tokenizer = load("llama", tiny.CHUNKED), tiny.tokenizer()
    # Like Qwen's template, it renders a past reply without the generation prompt's suffix.
    tokenizer.chat_template = (
        "{% for message in messages %}<{{ message.role }}>{{ message.content }}<eos>{% endfor %}"
        "{{ '<assistant><think>' if add_generation_prompt }}"
    )
    exec(recipe, names := {"hf_rope_ext": hf_rope_ext, "model": model, "tokenizer": tokenizer})
    messages = names["messages"]
    assert [message["role"] for message in messages] == ["system", "user", "assistant", "user", "assistant"]
    assert messages[0]["content"] in tokenizer.decode(names["reader"].ids[0])
    for index in 2, 4:
        inputs = tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True, return_tensors="pt")
        expected = model.generate(inputs["input_ids"], max_new_tokens=20)[0, -20:]
        assert messages[index]["content"] == tokenizer.decode(expected, skip_special_tokens=True)


def schedule_interrupt(module, after):
    calls = iter(range(after, -1, -1))

    def hook(*_):
        if not next(calls):
            handle.remove()
            raise KeyboardInterrupt

    handle = module.register_forward_pre_hook(hook)


@pytest.mark.parametrize("family", KINDS)
def test_interrupt_between_two_layers_leaves_no_trace(family):
    model = load(family)
    reader, last = Reader(model), model.model.layers[1].self_attn
    last = getattr(last, "o_proj", None) or last.out_proj
    schedule_interrupt(last, after=0)
    with pytest.raises(KeyboardInterrupt):
        reader.read(FIRST_PROMPT)
    reader.read(PREFIX[:, :30]).read(PREFIX[:, 30:])
    before = get_addresses(reader)
    for work, after in (
        (lambda: reader.generate(FIRST_PROMPT, max_new_tokens=5), 2),
        (lambda: reader.read(FIRST_PROMPT), 0),
    ):
        schedule_interrupt(last, after)
        with pytest.raises(KeyboardInterrupt) as kept:  # as a notebook keeps the last error
            work()
        assert_completion_matches(reader, PREFIX, SECOND_PROMPT)
        assert kept.tb and get_addresses(reader) == before


def test_inference_mode_makes_no_difference():
    with torch.inference_mode():
        reader = Reader(model := load()).read(PREFIX)
        before = get_addresses(reader)
        reader.generate(FIRST_PROMPT, max_new_tokens=2)
    assert_completion_matches(reader, PREFIX, SECOND_PROMPT, reference=model)
    assert get_addresses(reader) == before


def test_prompt_beyond_the_capacity_is_refused_until_reserved(monkeypatch):
    monkeypatch.setattr("hf_rope_ext.prefix_cache.reader._MIN_RESERVE", 12)
    reader = Reader(load()).read(PREFIX)
    before = get_addresses(reader)
    assert_completion_matches(reader, PREFIX, FIRST_PROMPT, max_new_tokens=4)
    with pytest.raises(ValueError, match=r"but 12 are preallocated.* reader.reserve\(13\)"):
        reader.generate(FIRST_PROMPT, max_new_tokens=5)
    assert get_addresses(reader) == before
    before = get_addresses(reader.reserve(13))
    assert_completion_matches(reader, PREFIX, FIRST_PROMPT)
    assert get_addresses(reader) == before


@pytest.mark.parametrize("family", [tiny.HYBRID, "olmo3"])
def test_yarn_factor_follows_the_text(family):
    model, text = load(family, tiny.BARE_YARN), tiny.tokens(1, 140)
    reader = read_in_chunks(model, text[:, :54])
    assert_completion_matches(
        reader, text[:, :54], SECOND_PROMPT, reference=load(family, None)
    )  # the last token read is the 64th
    calls = record_token_counts(model.get_input_embeddings())
    with pytest.raises(ValueError, match="65 tokens, which need a larger YaRN factor"):
        reader.generate(SECOND_PROMPT, max_new_tokens=6)
    with pytest.raises(ValueError, match="largest YaRN factor"):
        reader.read(torch.ones(1 << 20, dtype=torch.long))
    assert not calls
    schedule_interrupt(model.model.norm, after=0)
    with pytest.raises(KeyboardInterrupt):
        reader.read(text[:, 54:])
    assert_completion_matches(reader, text[:, :54], SECOND_PROMPT)
    assert_completion_matches(
        reader.read(text[:, 54:]), text, SECOND_PROMPT, reference=load(family, tiny.BARE_YARN | {"factor": 4})
    )
    assert_completion_matches(read_in_chunks(model, text), text, SECOND_PROMPT)


@pytest.mark.parametrize("length", [56, 100])
def test_drafts_stay_under_the_texts_factor(length):
    text = tiny.tokens(1, length)
    reader = Reader(load("llama", tiny.BARE_YARN)).read(text)
    assert_completion_matches(
        reader, text, text[:, 5:9], prompt_lookup_num_tokens=10
    )  # from 56, the completion ends at the limit
    plain = reader.generate(text[:, 5:9], max_new_tokens=5)
    assert torch.equal(reader.generate(text[:, 5:9], max_new_tokens=5, prompt_lookup_num_tokens=10), plain)


def test_adapter_reads_and_cannot_be_switched_afterwards():
    config = LoraConfig(target_modules=["k_proj", "in_proj_qkv"], task_type="CAUSAL_LM")
    model = tiny.tune(get_peft_model(load(rope=tiny.JORDAN), config)).eval()
    reader = Reader(model).read(PREFIX)
    model.add_adapter("other", config)
    assert_completion_matches(
        reader, PREFIX, FIRST_PROMPT, **{"prompt_lookup_num_tokens": 2} if DRAFTS_ON_HYBRIDS else {}
    )
    with model.disable_adapter(), pytest.raises(ValueError, match=r"active adapters \['default'\], .* has \[\]"):
        reader.generate(FIRST_PROMPT)
    model.set_adapter("other")
    with pytest.raises(ValueError, match="active adapters"):
        reader.read(FIRST_PROMPT)
    model.set_adapter("default")
    assert_completion_matches(reader, PREFIX, SECOND_PROMPT)
    tiny.tune(model)
    with pytest.raises(ValueError, match="other weights"):
        reader.generate(FIRST_PROMPT)


def test_new_settings_are_refused_after_reading():
    reader = Reader(load(rope=None)).read(PREFIX)
    hf_rope_ext.apply(reader.model, tiny.CHUNKED)
    with pytest.raises(ValueError, match=r"rope settings .*default.*dual_chunk"):
        reader.generate(FIRST_PROMPT)


@pytest.mark.parametrize(
    ("ids", "options", "reason"),
    [
        (FIRST_PROMPT, {"num_beams": 2}, "beam search needs more"),
        (FIRST_PROMPT, {"num_return_sequences": 2, "do_sample": True}, "num_return_sequences needs more"),
        (FIRST_PROMPT, {"generation_config": GenerationConfig(num_beams=2)}, "beam search"),
        (FIRST_PROMPT, {"cache_implementation": "static"}, "does not take cache_implementation"),
        (FIRST_PROMPT, {"use_cache": False}, "does not take use_cache=False"),
        (
            FIRST_PROMPT,
            {"attention_mask": FIRST_PROMPT, "pixel_values": FIRST_PROMPT},
            "does not take attention_mask, pixel_values",
        ),
        (FIRST_PROMPT, {"token_healing": True}, "whole prompt again"),
        (FIRST_PROMPT.repeat(2, 1), {}, "one prompt per call"),
        ([], {}, "ids is empty"),
        ([tiny.VOCAB], {}, "own tokenizer"),
        ("Why?", {}, "Pass token ids"),
        ([1.5], {}, "Pass token ids"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_generated_is_refused_before_any_work(ids, options, reason):
    reader = Reader(load("llama")).read(PREFIX)
    calls = record_token_counts(reader.model.get_input_embeddings())
    with pytest.raises((ValueError, TypeError), match=reason):
        reader.generate(ids, **options)
    assert not calls


def test_caches_and_models_that_cannot_be_rolled_back_are_refused():
    model, used = load("llama"), Reader(load("llama")).read(PREFIX).cache
    caches = {"A Cache cannot": transformers.Cache(layers=[]), "model's layers": DynamicCache(), "already holds": used}
    for reason, cache in caches.items():
        with pytest.raises(ValueError, match=reason):
            Reader(model, cache)
    with pytest.raises(ValueError, match="whole input at once"):
        Reader(get_peft_model(load("llama"), PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)))
    with pytest.raises(ValueError, match="drops its cache at 64"):
        Reader(load("phi3", None)).read(PREFIX).generate(FIRST_PROMPT, max_new_tokens=30)
    model.train().model.gradient_checkpointing = True
    with pytest.raises(ValueError, match=r"model.eval\(\)"):
        Reader(model).read(PREFIX)


def test_cache_that_something_else_wrote_to_is_refused(tmp_path):
    model = load()
    reader = Reader(model).read(PREFIX)
    reader.save(tmp_path)
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.copy(reader)
    model.generate(torch.cat([reader.ids, reader.ids[:, :1]], 1), past_key_values=reader.cache, max_new_tokens=2)
    for use in lambda: reader.generate(FIRST_PROMPT, max_new_tokens=1), lambda: reader.save(tmp_path):
        with pytest.raises(ValueError, match="Something else has written"):
            use()
    assert torch.equal(Reader.load(model, tmp_path).ids, reader.ids)


def test_dropout_is_kept_out_of_the_text():
    model = get_peft_model(load("llama"), LoraConfig(lora_dropout=0.1, task_type="CAUSAL_LM"))
    with pytest.raises(ValueError, match="dropout"):
        Reader(model).read(PREFIX)
    Reader(model.eval()).read(PREFIX)


def test_sliding_layers_rope_is_part_of_the_model(tmp_path):
    Reader(load("olmo3")).read(PREFIX).save(tmp_path)
    config = tiny.config("olmo3")
    config.rope_parameters["sliding_attention"]["rope_theta"] = 5.0
    config.rope_scaling = tiny.YARN
    with pytest.raises(ValueError, match="sliding_attention"):
        Reader.load(tiny.load("olmo3", config=config), tmp_path)


@pytest.mark.parametrize("rope", [None, tiny.CHUNKED, tiny.BARE_YARN], ids=tiny.name_of)
@pytest.mark.parametrize("family", [tiny.HYBRID, "olmo3", "llama"])
def test_static_cache_is_rolled_back_in_place_and_saved(family, rope, tmp_path):
    model = load(family, rope)
    reader = Reader(model, StaticCache(model.config, 60)).read(PREFIX[:, :4])
    reader.save(tmp_path / "short")
    assert_completion_matches(Reader.load(model, tmp_path / "short"), PREFIX[:, :4], FIRST_PROMPT)
    reader.read(PREFIX[:, 4:]).save(tmp_path / "long")
    for each in reader, Reader.load(model, tmp_path / "long"):
        before = get_addresses(each)
        assert_completion_matches(each, PREFIX, FIRST_PROMPT)
        assert_completion_matches(each, PREFIX, SECOND_PROMPT)
        assert get_addresses(each) == before and each.cache.is_compileable
    for use in (
        lambda: reader.read(PREFIX),
        lambda: reader.generate(FIRST_PROMPT, max_new_tokens=16),
        lambda: reader.reserve(24),
    ):
        with pytest.raises(ValueError, match="max_cache_len=60"):
            use()


def test_compiled_step_on_a_fixed_compact_cache_is_reused_across_rollbacks():
    graphs = []
    config = CompileConfig(
        fullgraph=True, dynamic=None, backend=lambda graph, _: graphs.append(graph) or graph, mode=None
    )
    config._compile_all_devices = True
    torch.compiler.reset()
    model = load(rope=tiny.CHUNKED).double()  # so that no number is quantized differently in the reference
    reader = Reader(model, CompactCache(model.config, 8, 4, max_cache_len=60)).read(PREFIX)
    for prompt in FIRST_PROMPT, SECOND_PROMPT, FIRST_PROMPT:
        assert_completion_matches(reader, PREFIX, prompt, cache=CompactCache(model.config, 8, 4), compile_config=config)
    assert len(graphs) == 1


def test_last_reserve_counts_before_the_first_read():
    reader = Reader(load("llama")).reserve(1 << 40)
    with pytest.raises((MemoryError, RuntimeError)):
        reader.read(PREFIX)
    assert_completion_matches(reader.reserve(100).read(PREFIX), PREFIX, FIRST_PROMPT)
