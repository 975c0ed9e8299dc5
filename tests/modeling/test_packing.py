import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import DataCollatorWithFlattening, DynamicCache

import hf_rope_ext
from tests import tiny
from tests.generation.test_generation import assert_same_generation, generate
from tests.measures import error

DOCUMENTS = [tiny.tokens(1, length, seed=length) for length in (11, 1, 70, 23)]
UNTUNED = {"rope_type": "jordan"}


def build_packed_inputs(**options):
    batch = DataCollatorWithFlattening(**options)([{"input_ids": ids[0].tolist()} for ids in DOCUMENTS])
    return {key: value for key, value in batch.items() if key != "labels"}


def compute_separate_logits(model):
    return torch.cat([tiny.logits(model, ids) for ids in DOCUMENTS], 1)


@pytest.mark.parametrize("family", ["llama", "qwen2_5_vl"])
@pytest.mark.parametrize(
    "rope", [tiny.STABILIZED | {"alibi": True}, tiny.BARE_YARN, tiny.CHUNKED, tiny.GROUPED], ids=tiny.name_of
)
def test_packed_logits_match_separate_documents(family, rope):
    model, needs_position_ids = tiny.load(family, rope), rope in (tiny.CHUNKED, tiny.GROUPED)
    for inputs in (
        build_packed_inputs() | {"use_cache": False},
        build_packed_inputs(return_flash_attn_kwargs=True, return_position_ids=needs_position_ids),
        build_packed_inputs(return_seq_idx=True, return_position_ids=needs_position_ids),
    ):
        assert error(tiny.logits(model, **inputs), compute_separate_logits(model)) < 2e-5


@pytest.fixture(scope="module")
def upstream_and_untuned():
    return tiny.load("llama"), tiny.load("llama", UNTUNED)


@given(st.lists(st.sampled_from([1, 1, 1, 0, -3, 5]), min_size=12, max_size=12), st.booleans(), st.booleans())
def test_document_detection_matches_upstream(upstream_and_untuned, steps, has_mask, use_cache):
    inputs = {"position_ids": torch.tensor(steps).cumsum(0)[None], "use_cache": use_cache}
    inputs |= {"attention_mask": torch.ones(2, 12)} if has_mask else {}
    expected, actual = (tiny.logits(model, tiny.tokens(2, 12), **inputs) for model in upstream_and_untuned)
    assert error(actual, expected) < 2e-5


@pytest.mark.parametrize("family", [tiny.HYBRID, "llama"])
def test_right_padding_does_not_start_a_document(family):
    mask = (torch.arange(12) < torch.tensor([[7], [12]])).long()
    inputs = {"input_ids": tiny.tokens(2, 12), "attention_mask": mask, "use_cache": False}
    assert_same_generation(generate(tiny.load(family, UNTUNED), **inputs), generate(tiny.load(family), **inputs))


def test_grid_positions_do_not_start_a_document():
    positions = hf_rope_ext.grid_positions([(2, 2, 3), 2], time_step=0)  # each frame starts at (0, 0, 0)
    inputs = {"input_ids": tiny.tokens(1, 14), "position_ids": positions, "use_cache": False}
    assert error(tiny.logits(tiny.load(rope=UNTUNED), **inputs), tiny.logits(tiny.load(), **inputs)) < 2e-5


@pytest.mark.parametrize("family", ["llama", "qwen2_5_vl"])
def test_external_backend_isolates_documents_or_raises(family):
    model = tiny.load(family, tiny.YARN, attn_implementation="eager")
    assert (
        error(
            tiny.logits(model, **build_packed_inputs(), output_attentions=True, use_cache=False),
            compute_separate_logits(model),
        )
        < 2e-5
    )
    with pytest.raises(ValueError, match="would attend across documents"):
        tiny.logits(model, **build_packed_inputs(return_seq_idx=True), output_attentions=True)


@pytest.mark.parametrize("rope", [tiny.JORDAN, tiny.YARN], ids=tiny.name_of)
def test_hybrid_rejects_packing_without_varlen_kernels(rope):
    with pytest.raises(ValueError, match="DeltaNet"):
        tiny.logits(tiny.load(rope=rope), **build_packed_inputs(return_flash_attn_kwargs=True, return_seq_idx=True))


def test_hybrid_supports_packing_with_hub_kernels():
    """The kernels need a GPU, so a fake runs each document separately, and sets `forward` as Hub kernels do."""
    model = tiny.load(rope=tiny.JORDAN)
    expected, deltanet = compute_separate_logits(model), model.model.layers[0].linear_attn
    upstream, kernel = copy.deepcopy(deltanet), torch.nn.Identity()
    deltanet.forward = kernel.forward = lambda hidden_states, cu_seq_lens_q, **_: torch.cat(
        [upstream(part) for part in hidden_states.split(cu_seq_lens_q.diff().tolist(), 1)], 1
    )
    inputs = build_packed_inputs(return_flash_attn_kwargs=True, return_seq_idx=True) | {"use_cache": False}
    deltanet._kernel_funcs = {"chunk_gated_delta_rule": kernel, "causal_conv1d_fn": torch.nn.Identity()}
    with pytest.raises(ValueError, match="DeltaNet"):
        tiny.logits(model, **inputs)
    deltanet._kernel_funcs["causal_conv1d_fn"] = kernel
    assert error(tiny.logits(model, **inputs), expected) < 2e-5


def test_packed_cache_cannot_be_continued():
    model = tiny.load("llama", tiny.JORDAN)
    cache = DynamicCache(config=model.config)
    tiny.logits(model, **build_packed_inputs(return_seq_idx=True), past_key_values=cache)
    with pytest.raises(ValueError, match="holds packed documents"):
        tiny.logits(model, tiny.tokens(1, 1), past_key_values=cache)


def test_packed_training_rejects_use_cache():
    with pytest.raises(ValueError, match="Pass use_cache=False"):
        tiny.load("llama", tiny.JORDAN).train()(**build_packed_inputs())


@pytest.mark.parametrize("family", ["gemma3", "gemma3_text", "mistral3", "qwen2_5_vl", "qwen3_vl", "llama"])
@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"output_attentions": True}], ids=str)
def test_documents_are_isolated_wherever_upstream_isolates_them(family, options):
    """Gemma 3's wrapper isolates documents even when it fills a cache."""
    upstream, plugin = (
        tiny.load(family, rope, attn_implementation="eager") for rope in (None, {"rope_type": "mrope-sectioned"})
    )
    actual = tiny.logits(plugin, **build_packed_inputs(), **options)
    assert (
        min(
            error(actual, expected)
            for expected in (
                tiny.logits(upstream, **build_packed_inputs(), **options),
                compute_separate_logits(upstream),
            )
        )
        < 2e-5
    )
    if family == "gemma3":
        assert error(actual, compute_separate_logits(upstream)) < 2e-5
        assert error(plugin.train()(**build_packed_inputs(), **options).logits, actual) < 2e-5
