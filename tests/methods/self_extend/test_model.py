import pytest
import torch

import hf_rope_ext
from hf_rope_ext.cache.access import CACHE_KEYWORD
from tests import tiny
from tests.formula import formula_logits
from tests.measures import error

DEFAULT_ROPE = {"rope_type": "self_extend"}


def test_defaults_derive_from_the_checkpoint_length():
    model, ids = tiny.load("llama", DEFAULT_ROPE), tiny.tokens(1, 300)
    explicit = {"original_max_position_embeddings": 64, "neighbor_window": 4, "max_relative_distance": 64}
    explicit |= {"contrast_start": 256, "contrast": 0.7, "sinks": 4}
    assert model.config.rope_parameters.items() >= explicit.items()
    assert model.config.max_position_embeddings == 16 * 64
    expected = formula_logits("llama", DEFAULT_ROPE | explicit, ids, torch.arange(300)[None])
    assert error(tiny.logits(model, ids), expected) < 2e-5


@pytest.mark.parametrize("family", ["llama", "glm4", tiny.HYBRID])
def test_decode_steps_across_group_sizes_equal_one_forward_pass(family):
    model, ids = tiny.load(family, tiny.GROUPED), tiny.tokens(1)
    with torch.no_grad():
        cache = model(ids[:, :14]).past_key_values
    steps = [tiny.logits(model, token, **{CACHE_KEYWORD: cache}) for token in ids[:, 14:].split(1, 1)]
    assert error(torch.cat(steps, 1), tiny.logits(model, ids)[:, 14:]) < 2e-5


@torch.no_grad()
def test_cache_holds_upstream_keys():
    keys = [tiny.load("llama", rope)(tiny.tokens()).past_key_values.layers[0].keys for rope in (tiny.GROUPED, None)]
    assert error(*keys) < 2e-5


@pytest.mark.parametrize("first, second", [(tiny.CHUNKED, DEFAULT_ROPE), (tiny.GROUPED, {"rope_type": "dual_chunk"})])
def test_switching_methods_keeps_the_native_length(first, second):
    model = hf_rope_ext.apply(tiny.load("llama", first), second)
    assert model.config.rope_parameters["original_max_position_embeddings"] == 16


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"max_relative_distance": 65}, "at most the native length, 64"),
        ({"neighbor_window": 64}, "must exceed neighbor_window"),
        ({"neighbor_window": 0}, "neighbor_window=0"),
        ({"contrast": -1}, "contrast=-1"),
        ({"chunk_size": 8}, "dual_chunk"),
        ({"base_rope_type": "yarn-1M"}, "one set of frequencies"),
    ],
)
def test_invalid_settings_raise(keys, message):
    with pytest.raises(ValueError, match=message):
        hf_rope_ext.describe(tiny.config("llama"), DEFAULT_ROPE | keys)
