import torch

import hf_rope_ext
from hf_rope_ext.cache.access import CACHE_KEYWORD
from tests import tiny
from tests.cache.test_compact import TieMatchingCache
from tests.formula import formula_logits
from tests.measures import error
from tests.triton import checks


def compute_model_errors(device="cpu"):
    """Errors of a padded prefill and of a decode step, against the reference."""
    model = tiny.tune(tiny.load("qwen3", tiny.STABILIZED))
    ids, mask = tiny.tokens(2, 20), (torch.arange(20) >= torch.tensor([[6], [0]])).long()
    learned = hf_rope_ext.jordan_values(model)
    expected = formula_logits("qwen3", tiny.STABILIZED, ids, torch.arange(20)[None], learned=learned, mask=mask)
    model, ids, mask = model.to(device), ids.to(device), mask.to(device)
    with torch.no_grad(), checks.forbid_fallback(device):
        prompt = model(ids[:, :-1], attention_mask=mask[:, :-1])
        step = model(ids[:, -1:], attention_mask=mask, past_key_values=prompt.past_key_values)
    return error(prompt.logits[:, 6:], expected[:, 6:-1]), error(step.logits, expected[:, -1:])


def test_model_matches_reference(run_interpreted):
    assert max(run_interpreted(compute_model_errors)) < 2e-5


def compute_compact_cache_errors(device="cpu"):
    """Errors of a prefill and of a decode step, against upstream attention on the dequantized keys and values."""
    model, ids = tiny.load("qwen3", tiny.BARE_YARN).to(device), tiny.tokens(1, 20)
    cache, upstream = hf_rope_ext.CompactCache(model.config, 8, 4), tiny.load("qwen3")
    with checks.forbid_fallback(device):
        prompt, step = [tiny.logits(model, chunk.to(device), **{CACHE_KEYWORD: cache}) for chunk in ids.split(19, 1)]
    expected = tiny.logits(upstream, ids, **{CACHE_KEYWORD: TieMatchingCache(upstream.config, cache)})
    return error(prompt, expected[:, :-1]), error(step, expected[:, -1:])


def test_model_with_compact_cache_matches_upstream(run_interpreted):
    assert max(run_interpreted(compute_compact_cache_errors)) < 2e-5
