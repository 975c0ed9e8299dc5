import pytest
import torch

import hf_rope_ext
from tests import tiny
from tests.formula import formula_logits
from tests.measures import error

DEFAULT_ROPE, POSITIONS = {"rope_type": "dual_chunk"}, torch.arange(40)[None]


def test_defaults_derive_from_the_checkpoint_length():
    model, ids = tiny.load("llama", DEFAULT_ROPE), tiny.tokens(1, 200)
    explicit = {
        "original_max_position_embeddings": 64,
        "chunk_size": 32,
        "reach": 48,
        "temperature": 0,
        "thinning": 0,
        "contrast": 0.35,
        "sinks": 4,
    }
    assert model.config.rope_parameters.items() >= explicit.items()
    assert model.config.max_position_embeddings == 16 * 64
    assert (
        error(tiny.logits(model, ids), formula_logits("llama", DEFAULT_ROPE | explicit, ids, torch.arange(200)[None]))
        < 2e-5
    )
    assert hf_rope_ext.apply(model, tiny.BARE_YARN).config.rope_parameters["original_max_position_embeddings"] == 64


@pytest.mark.parametrize(
    ("config_keys", "override_keys", "native", "temperature"),
    [
        ({"original_max_position_embeddings": 64}, {}, 64, 0.05),
        ({}, {}, 16, 0),
        ({}, {"original_max_position_embeddings": 64}, 64, 0),
    ],
)
def test_qwen_dual_chunk_config_selects_qwen_defaults(config_keys, override_keys, native, temperature):
    chunk_config = {"chunk_size": 16, "local_size": 4} | config_keys
    config = tiny.config("qwen2", max_position_embeddings=1024, dual_chunk_attention_config=chunk_config)
    config.rope_scaling = DEFAULT_ROPE | override_keys
    qwen_settings = {"original_max_position_embeddings": native, "chunk_size": 12, "reach": 16}
    qwen_settings |= {"contrast": 0, "sinks": 0, "temperature": temperature, "thinning": 0}
    ids = tiny.tokens(1, 100)
    expected = formula_logits("qwen2", DEFAULT_ROPE | qwen_settings, ids, torch.arange(100)[None])
    assert error(tiny.logits(tiny.load("qwen2", config=config), ids), expected) < 2e-5
