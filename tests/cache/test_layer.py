"""`PreallocatedLayer` and `CacheSnapshot`, against upstream's `DynamicLayer`."""

import copy
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import DynamicCache, DynamicLayer

from hf_rope_ext import CompactCache, Reader
from hf_rope_ext.cache import buffer
from hf_rope_ext.cache.access import CACHE_KEYWORD
from hf_rope_ext.cache.layer import PreallocatedLayer
from tests import tiny
from tests.measures import error

OPERATIONS = st.lists(
    st.tuples(
        st.sampled_from(["append", "append_with_grad", "crop", "reserve", "reorder", "copy", "hold"]),
        st.integers(1, 40),
    ),
    max_size=25,
)


@given(OPERATIONS, st.booleans())
def test_any_operations_match_a_dynamic_layer_and_never_overwrite_held_tensors(operations, has_use_count):
    layer, reference, held = PreallocatedLayer(), DynamicLayer(), []
    with mock.patch.object(buffer, "_get_use_count", buffer._get_use_count if has_use_count else None):
        for operation, count in [("append", 3), *operations]:
            length, states = reference.get_seq_length(), torch.randn(2, 2, 3, count, 4)
            for each in layer, reference:
                if operation.startswith("append"):
                    with torch.set_grad_enabled(operation == "append_with_grad"):
                        each.update(*states)
                elif operation == "crop":
                    each.crop(-min(count, length - 1))
                elif operation == "reorder":
                    each.reorder_cache(torch.tensor([1, 0]))
            if operation == "reserve":
                layer.reserve(length + count)
            elif operation == "copy":
                held.append((copy.copy(layer).keys, reference.keys))
            elif operation == "hold":
                held.append((layer.values, reference.values))
            assert torch.equal(layer.keys, reference.keys) and torch.equal(layer.values, reference.values)
            assert layer.get_seq_length() == layer.cumulative_length == reference.get_seq_length()
    assert all(torch.equal(*pair) for pair in held)


@pytest.mark.parametrize("max_cache_len", [None, 50])
@pytest.mark.parametrize("bits", [None, 4])
@torch.no_grad()
def test_addresses_are_stable_within_the_capacity(bits, max_cache_len):
    layer = PreallocatedLayer()
    layer.key_bits = layer.value_bits = bits
    layer.max_cache_len, layer.min_capacity = max_cache_len, 50

    def append(count):
        layer.update(*torch.randn(2, 1, 2, count, 16))
        return [each.data_ptr() for each in (layer.keys, layer.values, layer.cumulative_length)]

    addresses = append(20)
    prefix = layer.keys[:, :, :10].clone()
    layer.crop(-5)
    assert append(35) == addresses and layer.cumulative_length == 50
    layer.set_length(10)
    assert append(1) == addresses and layer.cumulative_length == 11
    assert torch.equal(layer.keys[:, :, :10], prefix)


def test_frozen_model_appends_in_place_and_query_gradients_survive_later_appends():
    layer, states, q = PreallocatedLayer(), torch.randn(2, 1, 2, 12, 4), torch.randn(4, requires_grad=True)
    layer.min_capacity = 12
    keys = [layer.update(*chunk)[0] for chunk in states.split(4, 3)[:2]]
    loss = (keys[-1] @ q).sum()
    keys.append(layer.update(*states[:, :, :, 8:])[0])
    assert len({each.data_ptr() for each in keys}) == 1
    torch.testing.assert_close(torch.autograd.grad(loss, q)[0], states[0, :, :, :8].sum((0, 1, 2)))


def test_assigning_empty_tensors_empties_the_layer():
    layer, states = PreallocatedLayer(), torch.randn(2, 1, 2, 3, 4)
    layer.update(*torch.randn(2, 1, 2, 5, 4))
    layer.keys = layer.values = torch.tensor([])
    assert torch.equal(layer.update(*states)[0], states[0])


@pytest.mark.parametrize("rope", [tiny.CHUNKED, None], ids=tiny.name_of)
def test_reset_cache_with_sliding_layers_equals_a_new_one(rope):
    model, ids = tiny.load("olmo3", rope), tiny.tokens(1)
    cache, options = DynamicCache(config=model.config), {"output_logits": True, "return_dict_in_generate": True}
    Reader(model, cache).read(ids)
    cache.reset()
    actual = Reader(model, cache).read(ids[:, :3]).generate(ids[:, 3:5], max_new_tokens=1, **options).logits[0]
    assert error(actual, tiny.logits(model, ids[:, :5])[:, -1]) < 2e-5
    if rope:
        cache.reset()
        assert error(tiny.logits(model, ids, **{CACHE_KEYWORD: cache}), tiny.logits(model, ids)) < 2e-5


def test_generate_rejects_a_fixed_cache_that_would_overflow():
    model, ids = tiny.load("llama", tiny.CHUNKED), tiny.tokens(1, 20)
    cache = CompactCache(model.config, max_cache_len=24)
    with pytest.raises(ValueError, match="need 25 KV cache slots"):
        model.generate(ids, max_new_tokens=6, **{CACHE_KEYWORD: cache})
    assert model.generate(ids, max_new_tokens=5, **{CACHE_KEYWORD: cache}).shape == (1, 25)
