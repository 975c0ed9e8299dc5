"""Layers with a sliding window, compared with upstream Transformers' eager attention."""

import shutil

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import hf_rope_ext
from tests import tiny
from tests.formula import formula_logits
from tests.measures import error

WINDOWS = {
    "gpt_oss": {},
    "gemma3_text": {},
    "olmo3": {},
    "mistral": {"sliding_window": 6},
    "qwen2": {"sliding_window": 6, "use_sliding_window": True, "max_window_layers": 1},
    "exaone4": {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
}
ONLY_SLIDING_LAYERS_ROTATE = ("mistral", "exaone4")
YARN_4 = {"rope_type": "yarn-1M", "factor": 4.0}


@pytest.fixture(scope="module")
def checkpoint_directories(tmp_path_factory):
    root = tmp_path_factory.mktemp("windows")
    for family, window in WINDOWS.items():
        tiny.config(family, **window).save_pretrained(shutil.copytree(tiny.checkpoint(family), root / family))
    return {family: str(root / family) for family in WINDOWS}


@pytest.fixture(scope="module", params=WINDOWS)
def models(request, checkpoint_directories):
    """The upstream model, and one with a plugin type whose default settings are equivalent."""
    directory = checkpoint_directories[request.param]
    name = "mrope-sectioned" if request.param in ONLY_SLIDING_LAYERS_ROTATE else "jordan"
    return tiny.load(directory, attn_implementation="eager"), tiny.load(directory, {"rope_type": name})


def build_mask_with_gaps():
    mask = torch.ones(3, 30, dtype=torch.long)
    mask[0, :9] = mask[1, 12:15] = mask[1, 27] = 0
    return mask


def test_padding_and_mask_gaps_match_upstream(models):
    mask = build_mask_with_gaps()
    mask[2, 22:] = 0
    expected, actual = (tiny.logits(model, tiny.tokens(3, 30), attention_mask=mask)[mask.bool()] for model in models)
    assert error(actual, expected) < 2e-5


def test_packed_documents_match_upstream(models):
    (upstream, plugin), ids = models, tiny.tokens(1)
    packed = tiny.logits(plugin, ids, position_ids=torch.arange(40)[None] % 25, use_cache=False)
    assert error(packed, torch.cat([tiny.logits(upstream, each) for each in ids.split(25, 1)], 1)) < 2e-5


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("prompt_length", "prefill_chunk_size"), [(30, None), (30, 4), (3, None)])
def test_generation_matches_upstream(models, cache, prompt_length, prefill_chunk_size):
    (upstream, plugin), ids, mask = models, tiny.tokens(3, prompt_length), build_mask_with_gaps()[:, -prompt_length:]
    options = {"max_new_tokens": 8, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected = upstream.generate(ids, attention_mask=mask, **options)
    options |= {"cache_implementation": cache, "prefill_chunk_size": prefill_chunk_size, "disable_compile": True}
    actual = plugin.generate(ids, attention_mask=mask, **options)
    assert error(torch.stack(actual.logits), torch.stack(expected.logits)) < 2e-5


@pytest.mark.parametrize("rope", [tiny.JORDAN, tiny.CHUNKED, tiny.GROUPED], ids=tiny.name_of)
def test_sliding_layers_rotate_without_the_method(checkpoint_directories, rope):
    model = tiny.load(checkpoint_directories["qwen2"], rope)
    expected = formula_logits(checkpoint_directories["qwen2"], rope, tiny.tokens(), torch.arange(40)[None])
    assert error(tiny.logits(model), expected) < 2e-5
    assert list(hf_rope_ext.jordan_values(model)) == ([0] if rope is tiny.JORDAN else [])
    assert "The sliding ones, 1, keep their window" in " ".join(hf_rope_ext.describe(model).notes)


@pytest.mark.parametrize("family", ONLY_SLIDING_LAYERS_ROTATE)
def test_model_with_only_sliding_rotary_layers_rejects_methods(checkpoint_directories, family):
    upstream = tiny.config(checkpoint_directories[family])
    upstream.rope_parameters |= YARN_4 | {"rope_type": "yarn", "original_max_position_embeddings": tiny.NATIVE}
    model = tiny.load(checkpoint_directories[family], YARN_4)
    assert error(tiny.logits(model), tiny.logits(tiny.load(checkpoint_directories[family], config=upstream))) < 2e-5
    assert hf_rope_ext.describe(model).rotating_layers == ((0,) if family == "exaone4" else (0, 1))
    for rope in tiny.JORDAN, tiny.CHUNKED:
        with pytest.raises(ValueError, match="every layer that rotates has a sliding window"):
            tiny.load(checkpoint_directories[family], rope)


def test_sliding_window_none_enables_jordan(checkpoint_directories):
    model = tiny.load(checkpoint_directories["mistral"], tiny.JORDAN, sliding_window=None)
    assert torch.equal(tiny.logits(model), tiny.logits(tiny.load("mistral", tiny.JORDAN)))


def test_dual_chunk_rejects_window_above_native_length():
    tiny.config("gpt_oss", sliding_window=16).rope_scaling = tiny.CHUNKED
    with pytest.raises(ValueError, match="sliding_window=17 exceeds"):
        tiny.config("gpt_oss", sliding_window=17).rope_scaling = tiny.CHUNKED


class MaxTensorSizeRecorder(TorchDispatchMode):
    max_element_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        sizes = [each.numel() for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        self.max_element_count = max([self.max_element_count, *sizes])
        return result


@pytest.mark.parametrize("family", ["gemma3", "olmo3", "gpt_oss"])
def test_long_forward_allocates_no_quadratic_tensor(family):
    def measure_max_tensor_size(model, length):
        with MaxTensorSizeRecorder() as recorder:
            tiny.logits(model, tiny.tokens(1, length), attention_mask=torch.arange(length)[None] > 2)
        return recorder.max_element_count

    assert measure_max_tensor_size(tiny.load(family), 1000) >= 1000**2
    assert measure_max_tensor_size(tiny.load(family, YARN_4), 6000) < 6000**2 / 8
