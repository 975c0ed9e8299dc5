"""`Reader` on CUDA, against the same reader on the CPU."""

import pytest
import torch
from transformers import CompileConfig, StaticCache

from hf_rope_ext import CompactCache, Reader
from tests import tiny
from tests.measures import error
from tests.prefix_cache.completions import FIRST_PROMPT, OPTIONS, PREFIX, SECOND_PROMPT, get_addresses

CACHES = {
    "default": lambda config: None,
    "static": lambda config: StaticCache(config, 64),
    "compact": lambda config: CompactCache(config),
    "fixed compact": lambda config: CompactCache(config, max_cache_len=64),
}


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("family", [tiny.HYBRID, "olmo3"])
def test_reader_matches_the_cpu_across_rollbacks_and_saving(device, family, cache, tmp_path):
    """With a fixed capacity, Transformers compiles the decode step. It is replayed as a CUDA graph."""
    torch.compiler.reset()
    models = tiny.load(family, tiny.CHUNKED), tiny.load(family, tiny.CHUNKED).to(device)
    expected, reader = (Reader(model, CACHES[cache](model.config)).read(PREFIX) for model in models)
    reader.save(tmp_path)
    options = OPTIONS | {"compile_config": CompileConfig(backend="cudagraphs", mode=None)}
    for each in reader, Reader.load(models[1], tmp_path):
        addresses = get_addresses(each)
        for prompt in FIRST_PROMPT, SECOND_PROMPT, FIRST_PROMPT:
            scores = torch.stack(each.generate(prompt, **options).scores).cpu()
            # A few numbers are quantized to the neighbouring code on the other device.
            assert error(scores, torch.stack(expected.generate(prompt, **OPTIONS).scores)) < (
                5e-3 if "compact" in cache else 1e-4
            )
        assert get_addresses(each) == addresses
