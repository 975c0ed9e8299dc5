import pytest
import torch

import hf_rope_ext
from tests import tiny
from tests.formula import formula_logits
from tests.measures import error

YARN_4 = {"rope_type": "yarn", "factor": 4.0}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
COMBINED_SETTINGS = tiny.STABILIZED | {
    "base_rope_type": "yarn-1M",
    "factor": 4,
    "mrope_section": [4, 2, 2],
    "alibi": True,
}
COMBINED_SETTINGS |= {"mrope_interleaved": True}


def build_grid_positions(offset=0):
    return hf_rope_ext.grid_positions([7, (4, 5), 13], [2, (2, 3, 4), 14]) + offset


@pytest.mark.parametrize("family", [tiny.HYBRID, "llama", "glm4", "qwen2_5_vl", "qwen3_vl"])
def test_combined_settings_match_reference_at_offsets_0_and_1m(family):
    model = tiny.tune(tiny.load(family, COMBINED_SETTINGS))
    learned = hf_rope_ext.jordan_values(model)
    expected = formula_logits(
        family, COMBINED_SETTINGS, tiny.tokens(), build_grid_positions(), base=YARN_4, learned=learned
    )
    assert error(tiny.logits(tiny.load(family)), expected) > 0.1
    for offset in 0, 1_000_000:
        assert error(tiny.logits(model, position_ids=build_grid_positions(offset)), expected) < 2e-5


@pytest.mark.parametrize(
    ("rope", "base"),
    [
        (tiny.JORDAN, None),
        (tiny.STABILIZED, None),
        (tiny.JORDAN | {"scaled": True, "gamma": 1, "eta": 5, "length_scale": 32}, None),
        (tiny.STABILIZED | {"scaled": True, "gamma": 1, "eta": 5}, None),
        (tiny.JORDAN | {"eta": 0, "gamma": [0, 0.05, 0.3, 1], "learn": ["gamma"]}, None),
        (tiny.JORDAN | {"tie_frequencies": True}, None),
        ({"rope_type": "jordan", "alibi": True}, None),
        (tiny.JORDAN | {"base_rope_type": "linear", "factor": 2}, {"rope_type": "linear", "factor": 2.0}),
        (tiny.JORDAN | {"base_rope_type": "llama3", **LLAMA3}, {"rope_type": "llama3", **LLAMA3}),
        (tiny.SECTIONED, None),
        (tiny.SECTIONED | {"base_rope_type": "yarn", "factor": 4}, YARN_4),
        (tiny.YARN, {"rope_type": "yarn", "factor": 2**20 / tiny.NATIVE}),
    ],
    ids=str,
)
def test_each_variant_matches_reference(rope, base):
    expected = formula_logits(tiny.HYBRID, rope, tiny.tokens(), build_grid_positions(1_000_000), base=base)
    assert error(tiny.logits(tiny.load(), position_ids=build_grid_positions()), expected) > 0.1
    assert error(tiny.logits(tiny.load(rope=rope), position_ids=build_grid_positions(1_000_000)), expected) < 2e-5


def test_upstream_loses_precision_at_offset_1m():
    model, positions = tiny.load("llama"), torch.arange(40)[None]
    assert error(tiny.logits(model, position_ids=positions + 10**6), tiny.logits(model, position_ids=positions)) > 1e-3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("gamma", [0.0, 0.01, 1.0])
def test_half_precision_error_is_independent_of_offset(dtype, gamma):
    rope, ids, positions = tiny.JORDAN | {"gamma": gamma, "eta": 0.02}, tiny.tokens(4, 100), torch.arange(100)[None]
    expected = formula_logits("qwen3", rope, ids, positions)
    model = tiny.load("qwen3", rope).to(dtype)
    error_at_0, error_at_1m = (
        error(tiny.logits(model, ids, position_ids=positions + offset), expected) for offset in (0, 10**6)
    )
    assert error_at_0 < 12 * torch.finfo(dtype).eps
    assert error_at_1m < 1.25 * error_at_0


def test_gamma_and_eta_gradients_match_reference():
    model, ids = tiny.tune(tiny.load(rope=tiny.STABILIZED | {"gamma": 0.3, "drift": 64})), tiny.tokens()
    learned = {i: [x.double().requires_grad_() for x in pair] for i, pair in hf_rope_ext.jordan_values(model).items()}
    formula_logits(
        tiny.HYBRID, tiny.STABILIZED, ids, torch.arange(40)[None], learned=learned
    ).square().mean().backward()
    model(ids).logits.square().mean().backward()
    expected = torch.stack([x.grad for pair in learned.values() for x in pair]) * 32 / 16
    assert error(torch.stack([p.grad for p in hf_rope_ext.jordan_parameters(model)]), expected) < 2e-5


@pytest.mark.parametrize("family", [tiny.HYBRID, "llama"])
@pytest.mark.parametrize("overrides", [{}, {"beta_fast": 8.0, "truncate": False, "attention_factor": 1.3}], ids=str)
def test_yarn_1m_matches_upstream_yarn(family, overrides):
    upstream_parameters = (
        tiny.config(family).rope_parameters | {"rope_type": "yarn", "factor": 2**20 / tiny.NATIVE} | overrides
    )
    expected = tiny.logits(tiny.load(family, config=tiny.config(family, rope_parameters=upstream_parameters)))
    model = tiny.load(family, tiny.YARN | overrides)
    assert error(tiny.logits(model), expected) < 2e-5
    assert model.config.max_position_embeddings == 2**20


@pytest.mark.parametrize("family", [tiny.HYBRID, "llama", "qwen3_vl"])
@pytest.mark.parametrize("rope", [tiny.STABILIZED, tiny.YARN], ids=tiny.name_of)
@pytest.mark.parametrize("unmasked_slice", [slice(13, None), slice(25)], ids=["left", "right"])
def test_padded_sequence_matches_unpadded(family, rope, unmasked_slice):
    model, ids, mask = tiny.load(family, rope), tiny.tokens(), torch.zeros(2, 40, dtype=torch.long)
    mask[0, unmasked_slice] = mask[1] = 1
    padded = tiny.logits(model, ids, attention_mask=mask)
    assert error(padded[:1, unmasked_slice], tiny.logits(model, ids[:1, unmasked_slice])) < 2e-5
    assert error(padded[1:], tiny.logits(model, ids[1:])) < 2e-5


def test_relative_distance_excludes_masked_tokens():
    model, ids, mask = tiny.load("llama", tiny.JORDAN | {"alibi": True}), tiny.tokens(1), torch.rand(1, 40) > 0.4
    masked_logits = tiny.logits(model, ids, attention_mask=mask, position_ids=mask.cumsum(-1) - 1)
    assert error(masked_logits[mask], tiny.logits(model, ids[mask][None])[0]) < 2e-5


def test_dtype_cast_preserves_frequencies_gamma_and_eta():
    model = tiny.tune(tiny.load("llama", tiny.JORDAN))
    for name, parameter in model.named_parameters():
        if "jordan" not in name:
            parameter.data = parameter.data.bfloat16().float()
    expected = tiny.logits(model)
    assert {p.dtype for p in hf_rope_ext.jordan_parameters(model.to(torch.bfloat16))} == {torch.float32}
    assert torch.equal(tiny.logits(model.float()), expected)
