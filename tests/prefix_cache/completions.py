"""A reader's completion, against `generate` on the text and the prompt with no cache of ours."""

import torch

from hf_rope_ext.cache.access import CACHE_KEYWORD
from hf_rope_ext.cache.layer import PreallocatedLayer
from tests import tiny

PREFIX, FIRST_PROMPT, SECOND_PROMPT = tiny.tokens(1, 52).split([37, 9, 6], 1)
OPTIONS = {"max_new_tokens": 5, "do_sample": False, "return_dict_in_generate": True, "output_scores": True}


def assert_completion_matches(reader, text, prompt, reference=None, cache=None, **options):
    full, options = torch.cat([text, prompt], 1), OPTIONS | options
    torch.manual_seed(0)
    completion = reader.generate(prompt, **options)
    torch.manual_seed(0)
    options |= {} if cache is None else {CACHE_KEYWORD: cache}
    expected = (reference or reader.model).generate(input_ids=full, attention_mask=torch.ones_like(full), **options)
    assert torch.equal(completion.sequences, expected.sequences[:, text.shape[1] :])
    torch.testing.assert_close(torch.stack(completion.scores), torch.stack(expected.scores), atol=3e-4, rtol=0)


def get_addresses(reader):
    """The addresses that a rollback must keep: keys, values, lengths and recurrent states."""
    found = []
    for layer in reader.cache.layers:
        states = [*getattr(layer, "conv_states", {}).values(), *getattr(layer, "recurrent_states", {}).values()]
        if isinstance(layer, PreallocatedLayer) or hasattr(layer, "max_cache_len"):
            states += [layer.keys, layer.values, layer.cumulative_length]
        found += [state.data_ptr() for state in states if state is not None]
    assert found
    return found
