"""Readers and pickled caches that commit d37f0b7 wrote, with the logits that it computed from them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from hf_rope_ext import CompactCache, Reader
from hf_rope_ext.cache.access import CACHE_KEYWORD
from tests import tiny
from tests.measures import error

FILES = Path(__file__).parents[1] / "format3"
PREFIX, PROMPT = load_file(FILES / "logits.safetensors")["input_ids"].split([41, 7], 1)
DUAL_CHUNK, YARN = {"rope_type": "dual_chunk"}, {"rope_type": "yarn-1M"}
READERS = {
    "reader-16": ("base", DUAL_CHUNK),
    "reader-8": ("base", YARN),
    "reader-4": ("base", {"rope_type": "jordan_stabilized", "length_scale": 16}),
    "reader-sliding": ("sliding-base", DUAL_CHUNK),
    "reader-indexer": ("indexer-base", YARN),
    "reader-glm": ("glm-base", DUAL_CHUNK),
    "reader-transformers-5.17": ("base", DUAL_CHUNK),
}
CACHES = {
    "cache": ("base", DUAL_CHUNK),
    "cache-indexer": ("indexer-base", YARN | {"factor": 4}),
    "cache-glm": ("glm-base", DUAL_CHUNK),
}


def load_model(name, rope):
    if json.loads((FILES / name / "config.json").read_text())["model_type"] not in CONFIG_MAPPING:
        pytest.skip("This release of Transformers lacks the family.")
    return AutoModelForCausalLM.from_pretrained(FILES / name, rope_scaling=rope)


@pytest.mark.parametrize("name", READERS)
def test_reader_loads_with_the_same_logits_and_saves_in_the_current_format(name, tmp_path):
    model = load_model(*READERS[name])
    migrated = Reader.load(model, FILES / name)
    migrated.save(tmp_path)
    assert json.loads((tmp_path / "reader.json").read_text())["format"] == 2
    for reader in migrated, Reader.load(model, tmp_path):
        assert torch.equal(reader.ids, PREFIX)
        output = reader.generate(PROMPT, max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
        assert error(torch.cat(output.logits), load_file(FILES / name / "expected.safetensors")["logits"]) < 2e-6
        assert reader.cache.layers[1].capacity == 41 + 5000


@pytest.mark.skipif(
    transformers.__version__.startswith("5.17"), reason="They hold the layer objects of Transformers 5.27."
)
@pytest.mark.parametrize("name", CACHES)
def test_pickled_compact_cache_continues_with_the_same_logits(name):
    model, cache = load_model(*CACHES[name]), torch.load(FILES / f"{name}.pt", weights_only=False)
    assert type(cache) is CompactCache
    expected = load_file(FILES / "cache-logits.safetensors")[name]
    assert error(tiny.logits(model, PROMPT, **{CACHE_KEYWORD: cache}), expected) < 2e-6


def test_pickled_compact_cache_loads_before_the_package_is_imported():
    script = "import sys, torch; print(torch.load(sys.argv[1], weights_only=False).get_seq_length())"
    assert subprocess.check_output([sys.executable, "-c", script, FILES / "cache-glm.pt"], text=True) == "41\n"
