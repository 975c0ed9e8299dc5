"""`attn_implementation="sparse_prefill"`, through what users call."""

import functools
import json
import pickle

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import hf_rope_ext
from hf_rope_ext import CompactCache, Reader
from hf_rope_ext.cache.access import CACHE_KEYWORD
from hf_rope_ext.modeling.context import update_context
from tests import tiny
from tests.measures import error
from tests.sparse_prefill.test_attention import get_block_density, patch_small_limits, record_selections

CHUNKED = {"rope_type": "dual_chunk", "original_max_position_embeddings": 300}
TAIL, PREFILL_CHUNK_SIZE, LENGTH = 40, 200, 900
EVERY_BLOCK, FEW_BLOCKS = (f"sparse_prefill:threshold={threshold},tail={TAIL}" for threshold in (0, 0.9))
GROUPED = {"rope_type": "self_extend", "original_max_position_embeddings": 300, "contrast_start": 500}
TYPES = [CHUNKED, GROUPED, tiny.YARN, tiny.BARE_YARN, tiny.SECTIONED]


@pytest.fixture(autouse=True)
def small_sizes():
    with patch_small_limits():
        yield


def load_model(backend, family="llama", rope=CHUNKED):
    return tiny.load(family, rope, attn_implementation=backend)


def generate_logits(model, ids, **options):
    """The logits of three new tokens."""
    options = {
        "attention_mask": torch.ones_like(ids),
        "prefill_chunk_size": PREFILL_CHUNK_SIZE,
        "max_new_tokens": 3,
    } | options
    return torch.stack(model.generate(ids, output_logits=True, return_dict_in_generate=True, **options).logits, 1)


def create_prompt(length=LENGTH, seed=0):
    return tiny.tokens(1, length, seed)


def assert_equals_dense(family, rope, ids=None, options=lambda model: {}):
    ids, results = create_prompt() if ids is None else ids, []
    for model in (
        load_model("sdpa" if family != "gpt_oss" else "eager", family, rope),
        load_model(EVERY_BLOCK, family, rope),
    ):
        with record_selections() as selections:
            results.append(generate_logits(model, ids, **options(model)))
    assert get_block_density(selections) == 1
    assert error(*results) < 2e-5


@pytest.mark.parametrize("rope", TYPES, ids=str)
def test_zero_threshold_equals_dense_attention(rope):
    assert_equals_dense("llama", rope)


@pytest.mark.parametrize("family", [tiny.HYBRID, "gpt_oss", "smollm3", "glm4", "gemma3"])
def test_zero_threshold_equals_dense_across_layer_types(family):
    assert_equals_dense(family, CHUNKED | ({"base_rope_type": "default"} if family == "gpt_oss" else {}))


def test_zero_threshold_equals_dense_with_static_cache():
    assert_equals_dense("llama", CHUNKED, options=lambda model: {"cache_implementation": "static"})


def test_zero_threshold_equals_dense_with_compact_cache():
    """A rounding difference may change how a key of the second layer is quantized."""
    dense, sparse = (tiny.load("llama", CHUNKED, attn_implementation=name) for name in ("sdpa", EVERY_BLOCK))
    caches = [CompactCache(model.config) for model in (dense, sparse)]
    with record_selections() as selections:
        logits = [
            generate_logits(model, create_prompt(), **{CACHE_KEYWORD: cache})
            for model, cache in zip((dense, sparse), caches, strict=True)
        ]
    assert selections[0].inputs.k.dtype == torch.uint8
    assert error(*logits) < 1e-3


def test_vision_tower_is_unchanged():
    inputs = tiny.image_inputs("qwen3_vl")
    ids = torch.cat([inputs.pop("input_ids"), create_prompt()], 1)
    inputs["mm_token_type_ids"] = (ids == tiny.IMAGE).long()
    assert_equals_dense("qwen3_vl", tiny.YARN, ids, lambda model: inputs)


@pytest.mark.parametrize("rope", [CHUNKED, tiny.BARE_YARN], ids=tiny.name_of)
def test_padded_sequence_matches_unpadded(rope):
    model, rows = load_model(FEW_BLOCKS, rope=rope), [create_prompt(length, length) for length in (LENGTH, 777, 30)]
    ids = torch.cat([torch.nn.functional.pad(row, (LENGTH - row.shape[1], 0)) for row in rows])
    with record_selections() as selections:
        batched = generate_logits(model, ids, attention_mask=(ids > 0).long())
    assert get_block_density(selections) < 0.7
    for row, logits in zip(rows, batched, strict=True):
        assert error(logits, generate_logits(model, row)[0]) < 2e-5
    assert error(batched[1], generate_logits(load_model("sdpa", rope=rope), rows[1])[0]) > 0.01


def test_padding_among_cached_tokens_changes_nothing():
    model, ids = load_model(FEW_BLOCKS), create_prompt()
    padded_ids = torch.cat([ids[:, :100], torch.zeros(1, 37, dtype=torch.long), ids[:, 100:]], 1)

    def run_second_turn(ids, first_turn):
        mask = (ids > 0).long()
        with torch.no_grad():
            positions = (mask.cumsum(1) - 1)[:, :first_turn]
            cache = model(ids[:, :first_turn], attention_mask=mask[:, :first_turn], position_ids=positions)[
                CACHE_KEYWORD
            ]
        return generate_logits(model, ids, attention_mask=mask, **{CACHE_KEYWORD: cache})

    assert error(run_second_turn(padded_ids, 237), run_second_turn(ids, 200)) < 2e-5
    with pytest.raises(ValueError, match="padding_side='left'"):
        generate_logits(model, padded_ids, attention_mask=(padded_ids > 0).long())


def test_prompt_tail_and_decode_are_dense():
    """With one layer, keys and values don't depend on attention, so only a sparse query could change a logit."""
    options = {"rope_scaling": CHUNKED, "num_hidden_layers": 1}
    dense, sparse = (
        AutoModelForCausalLM.from_pretrained(tiny.checkpoint("llama"), attn_implementation=name, **options)
        for name in ("sdpa", FEW_BLOCKS)
    )
    with record_selections() as selections:
        assert error(generate_logits(sparse, create_prompt()), generate_logits(dense, create_prompt())) < 2e-5
    assert get_block_density(selections) < 0.7


def test_tail_sets_the_number_of_dense_queries():
    def count_sparse_queries(tail):
        with record_selections() as selections:
            generate_logits(load_model(f"sparse_prefill:tail={tail}", rope=tiny.YARN), create_prompt())
        return sum(selection.inputs.q.shape[2] for selection in selections)

    assert (
        count_sparse_queries(TAIL) - count_sparse_queries(TAIL + PREFILL_CHUNK_SIZE) == 2 * PREFILL_CHUNK_SIZE
    )  # in two layers
    assert count_sparse_queries(LENGTH) == 0


def test_scoring_training_and_packed_documents_are_dense():
    dense, sparse, ids = load_model("sdpa"), load_model(FEW_BLOCKS), create_prompt()
    documents = torch.cat([torch.arange(500), torch.arange(LENGTH - 500)])[None]
    with record_selections() as selections:
        assert torch.equal(tiny.logits(sparse, ids), tiny.logits(dense, ids))
        assert torch.equal(
            *(tiny.logits(model, ids, position_ids=documents, use_cache=False) for model in (sparse, dense))
        )
        assert torch.equal(*(generate_logits(model, ids, output_hidden_states=True) for model in (sparse, dense)))
        assert torch.equal(*(model.train()(ids, labels=ids).loss for model in (sparse, dense)))
        assert torch.equal(generate_logits(sparse, ids), generate_logits(dense, ids))
    assert not selections


def test_packed_documents_do_not_attend_to_each_other():
    model, ids = load_model(FEW_BLOCKS, rope=tiny.YARN), create_prompt()
    bounds = torch.tensor([0, 500, LENGTH])
    inputs = {"position_ids": torch.cat([torch.arange(500), torch.arange(LENGTH - 500)])[None], "cu_seq_lens_q": bounds}
    batched = tiny.logits(model, ids, **update_context(inputs, is_sparse=True))
    assert error(batched[:, 500:], tiny.logits(model, ids[:, 500:])) < 2e-5


def test_on_policy_generation_is_dense():
    model = load_model(FEW_BLOCKS)
    model.model.rotary_emb.on_policy = True
    assert torch.equal(generate_logits(model, create_prompt()), generate_logits(load_model("sdpa"), create_prompt()))


def test_recompute_keeps_prompt_tail_and_completion_dense():
    """Both sequences switch YaRN factor at 512 tokens, which recomputes the cache."""
    with record_selections() as selections:
        generate_logits(load_model(FEW_BLOCKS, rope=tiny.BARE_YARN), create_prompt(150), max_new_tokens=365)
    assert not selections
    assert_equals_dense("llama", tiny.BARE_YARN, create_prompt(511))


def test_padding_that_blocks_recompute_raises_before_cache_update():
    model, ids = load_model(FEW_BLOCKS, rope=tiny.BARE_YARN), create_prompt(120)
    mask = (torch.arange(120) != 100).long()[None]
    with torch.no_grad():
        cache = model(ids[:, :100])[CACHE_KEYWORD]
    with pytest.raises(ValueError, match="between turns"):
        generate_logits(model, ids, attention_mask=mask, max_new_tokens=200, **{CACHE_KEYWORD: cache})
    assert cache.get_seq_length() == 100


def test_short_prompt_equals_dense_attention():
    assert torch.equal(
        generate_logits(load_model(FEW_BLOCKS), create_prompt(190)),
        generate_logits(load_model("sdpa"), create_prompt(190)),
    )


@pytest.mark.parametrize("compact", [False, True])
def test_reader_prefills_sparsely_and_generates_densely(compact):
    model, ids = load_model(FEW_BLOCKS), create_prompt()
    model.generation_config.prefill_chunk_size = PREFILL_CHUNK_SIZE
    reader = Reader(model, CompactCache(model.config) if compact else None)
    with record_selections() as selections:
        reader.read(ids)
    assert get_block_density(selections) < 0.7
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    with record_selections() as selections:
        completion = reader.generate(create_prompt(9, 1), **options)
    assert not selections

    cache = CompactCache(model.config) if compact else transformers.DynamicCache(config=model.config)
    generate_logits(model, ids, max_new_tokens=1, **{CACHE_KEYWORD: cache})
    expected = generate_logits(
        model, torch.cat([ids, create_prompt(9, 1)], 1), max_new_tokens=2, **{CACHE_KEYWORD: cache}
    )
    assert error(torch.stack(completion.logits, 1), expected) < 2e-5


def test_pipeline_uses_sparse_prefill():
    options = {"rope_scaling": CHUNKED, "attn_implementation": FEW_BLOCKS}
    pipe = transformers.pipeline(
        "text-generation", tiny.checkpoint("llama"), tokenizer=tiny.tokenizer(), model_kwargs=options
    )
    with record_selections() as selections:
        pipe(tiny.tokenizer().decode(create_prompt()[0] + 1), max_new_tokens=1, do_sample=False)
    assert get_block_density(selections) < 0.7


def test_server_accepts_sparse_prefill():
    from transformers.cli.serving import model_manager

    manager = getattr(model_manager, "ModelLoader", None) or functools.partial(
        model_manager.ModelManager, model_timeout=-1
    )
    assert manager(attn_implementation=FEW_BLOCKS).attn_implementation == FEW_BLOCKS
    with pytest.raises(ValueError, match="Unsupported attention"):
        manager(attn_implementation="sparse")
    with pytest.raises(ValueError, match="threshold is '2'"):
        manager(attn_implementation="sparse_prefill:threshold=2")


def test_backend_can_be_switched_and_is_not_saved(tmp_path):
    model = hf_rope_ext.apply(tiny.load("llama"), CHUNKED)
    dense = generate_logits(model, create_prompt())
    model.set_attn_implementation(name := f"sparse_prefill: rank=8, threshold=0.9, tail={TAIL}")
    assert error(sparse := generate_logits(model, create_prompt()), dense) > 0.01
    assert torch.equal(
        generate_logits(hf_rope_ext.apply(load_model(name, rope=None), CHUNKED), create_prompt()), sparse
    )
    assert error(generate_logits(pickle.loads(pickle.dumps(model)), create_prompt()), sparse) < 2e-5
    assert not torch.equal(generate_logits(load_model(FEW_BLOCKS), create_prompt()), sparse)  # at another rank

    model.save_pretrained(tmp_path)
    assert "sparse" not in json.dumps([file.read_text() for file in tmp_path.glob("*.json")])
    assert torch.equal(generate_logits(AutoModelForCausalLM.from_pretrained(tmp_path), create_prompt()), dense)
    model.set_attn_implementation("sdpa")
    assert torch.equal(generate_logits(model, create_prompt()), dense)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("sparse_prefill:treshold=0.1", "threshold, rank and tail"),
        ("sparse_prefill(rank=4)", "threshold, rank and tail"),
        ("sparse_prefill:rank=4,rank=8", "once"),
        ("sparse_prefill:threshold=nan", "from 0 to 1"),
        ("sparse_prefill:threshold=1%", "from 0 to 1"),
        ("sparse_prefill:rank=0.25", "an integer"),
        ("sparse_prefill:tail=0", "at least 1"),
    ],
)
def test_invalid_settings_raise_at_load(name, message):
    with pytest.raises(ValueError, match=message):
        load_model(name)


def test_unsupported_configurations_raise():
    with pytest.raises(ValueError, match="damping and shear"):
        load_model(FEW_BLOCKS, rope=tiny.JORDAN)
    with pytest.raises(ValueError, match="damping and shear"):
        hf_rope_ext.apply(load_model(FEW_BLOCKS), tiny.JORDAN)
    (jordan := tiny.load("llama", tiny.JORDAN)).set_attn_implementation(FEW_BLOCKS)
    with pytest.raises(ValueError, match="damping and shear"):
        tiny.logits(jordan)
    with pytest.raises(ValueError, match="this model has none"):
        tiny.logits(load_model(FEW_BLOCKS, rope=None))
    with pytest.raises(ValueError, match="For images"):
        load_model(FEW_BLOCKS, "gemma3", tiny.YARN)(**tiny.image_inputs("gemma3"))
    with pytest.raises(ValueError, match="indexer"):
        load_model(FEW_BLOCKS, "qwen4_exp", tiny.YARN)
    with pytest.raises(ValueError, match=r"sparse_prefill .* 4D attention_mask"):
        tiny.logits(load_model(FEW_BLOCKS, rope=tiny.YARN), attention_mask=torch.ones(2, 1, 40, 40, dtype=torch.bool))
