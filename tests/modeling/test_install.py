"""Installing the encoding: the modules that it changes, the backends that it uses and the inputs that it rejects."""

import copy
import functools
import pickle
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from transformers import AttentionInterface, AutoConfig, AutoModelForImageTextToText
from transformers.integrations import flash_attention as flash
from transformers.integrations import flex_attention as flex
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.llama.modeling_llama import (
    LlamaAttention,
    LlamaPreTrainedModel,
    LlamaRotaryEmbedding,
    apply_rotary_pos_emb,
)

import hf_rope_ext
from tests import tiny
from tests.measures import error


def build_27b_config(**options):
    rope = {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10], "mrope_interleaved": True}
    text = {"hidden_size": 5120, "num_hidden_layers": 64, "num_attention_heads": 24, "num_key_value_heads": 4}
    text |= {"head_dim": 256, "max_position_embeddings": 262_144, "dtype": "bfloat16", "rope_parameters": rope}
    return AutoConfig.for_model("qwen3_5", text_config=text, **options)


def test_only_full_attention_layers_change():
    with torch.device("meta"):
        upstream = dict(AutoModelForImageTextToText.from_config(build_27b_config()).named_modules())
        plugin = AutoModelForImageTextToText.from_config(build_27b_config(rope_scaling=tiny.JORDAN))
    changed = {name for name, module in plugin.named_modules() if type(module) is not type(upstream.get(name))}
    layers = [f"model.language_model.layers.{index}.self_attn" for index in range(3, 64, 4)]
    assert changed == {"model.language_model.rotary_emb", *(f"{layer}.jordan" for layer in layers)}
    assert [name for name, module in plugin.named_modules() if module._forward_pre_hooks] == layers


def test_describe_reports_27b_geometry():
    config = build_27b_config()
    description = hf_rope_ext.describe(config, tiny.BARE_YARN)
    assert (len(description.rotating_layers), description.layers, description.rotary_dim, description.head_dim) == (
        16,
        64,
        64,
        256,
    )
    assert [plane.axis for plane in description.planes[:4]] == ["time", "height", "width", "time"]
    assert (description.planes[0].stretch, description.planes[-1].stretch) == (1, pytest.approx(4))
    assert description.attention_factor == pytest.approx(1.1386, abs=1e-4)
    assert description.memory(2**20).kv_cache == 64 * 2**30
    assert "16 of 64 rotate" in str(description)
    assert hf_rope_ext.describe(config).settings["rope_type"] == "default"


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "qwen3_vl"])
def test_describe_matches_loaded_model(family):
    model = tiny.load(family, tiny.JORDAN)
    description = hf_rope_ext.describe(model)
    assert (
        description == hf_rope_ext.describe(tiny.checkpoint(family), tiny.JORDAN) == hf_rope_ext.describe(model.config)
    )
    cache = model.generate(tiny.tokens(1), max_new_tokens=1, return_dict_in_generate=True).past_key_values
    assert description.memory(40).kv_cache == sum(
        2 * cache.layers[index].keys.nbytes for index in description.rotating_layers
    )
    assert description.weight_bytes == 4 * model.num_parameters()


@pytest.mark.parametrize(
    ("rope", "expected_text"),
    [
        (tiny.BARE_YARN, "Texts of up to 64 tokens run, and train, unscaled"),
        (tiny.YARN, "however short it is"),
        (tiny.GROUPED, "no relative distance exceeds 12"),
        (tiny.CHUNKED, "in chunks of 8, and no token appears 12 or more positions back"),
        (tiny.JORDAN, "changes γ and η by at most 0.1/64"),
    ],
    ids=tiny.name_of,
)
def test_describe_explains_settings(rope, expected_text):
    model = tiny.load("llama", rope)
    assert expected_text in " ".join(str(hf_rope_ext.describe(model)).split())
    assert ("learned γ and η" in str(hf_rope_ext.describe(tiny.tune(model)))) == (rope is tiny.JORDAN)


def test_types_are_in_rope_init_functions():
    for rope in tiny.ALL_TYPES:
        inv_freq, _ = ROPE_INIT_FUNCTIONS[rope["rope_type"]](tiny.config("llama", rope_scaling=rope))
        assert inv_freq.shape == (8,)


WITHOUT_THE_PLUGIN = """
import sys, peft, pytest, torch
from transformers import AutoModelForCausalLM as Auto
upstream, plugin, adapter = sys.argv[1:]
ids = torch.arange(1, 30)[None]
def run_upstream():
    model = Auto.from_pretrained(upstream)
    return model(ids).logits, model.generate(ids, max_new_tokens=4), model.config.to_json_string()
before = run_upstream()
for load in (
    lambda: Auto.from_pretrained(plugin),
    lambda: Auto.from_pretrained(adapter),
    lambda: Auto.from_pretrained(upstream).load_adapter(adapter),
    lambda: peft.AutoPeftModelForCausalLM.from_pretrained(adapter),
    lambda: peft.PeftModel.from_pretrained(Auto.from_pretrained(upstream), adapter),
):
    with pytest.raises(KeyError, match="yarn-1M|import hf_rope_ext"):
        load()
loaded_before_import = Auto.from_pretrained(upstream)
import hf_rope_ext
expected = Auto.from_pretrained(plugin)(ids).logits
applied = hf_rope_ext.apply(loaded_before_import, {"rope_type": "yarn-1M", "factor": 2**14})
assert torch.equal(applied(ids).logits, expected)
after = run_upstream()
assert torch.equal(before[0], after[0]) and torch.equal(before[1], after[1]) and before[2] == after[2]
"""


def test_import_is_required_for_plugin_types_and_leaves_upstream_unchanged(tmp_path):
    from peft import LoraConfig, get_peft_model

    model = tiny.load(rope=tiny.YARN)
    model.save_pretrained(tmp_path / "model")
    lora = LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM")
    get_peft_model(model, lora).save_pretrained(tmp_path / "adapter")
    directories = tiny.checkpoint(tiny.HYBRID), tmp_path / "model", tmp_path / "adapter"
    subprocess.run([sys.executable, "-c", WITHOUT_THE_PLUGIN, *directories], check=True)


def test_import_loads_no_torch_and_ops_load_no_transformers():
    script = "import sys, hf_rope_ext; assert 'torch' not in sys.modules; hf_rope_ext.ops.rotate; "
    subprocess.run([sys.executable, "-c", script + "assert 'transformers' not in sys.modules"], check=True)


def test_copies_and_pickles_keep_the_encoding():
    model = tiny.tune(tiny.load(rope=tiny.JORDAN))
    for model_copy in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert torch.equal(tiny.logits(model_copy), tiny.logits(model))


def test_decoder_forward_accepts_direct_call():
    decoder, ids = tiny.load(rope=tiny.JORDAN).model, tiny.tokens()
    mask = (torch.arange(40) >= torch.tensor([[5], [0]])).long()
    assert torch.equal(decoder.forward(ids, mask)[0], decoder(input_ids=ids, attention_mask=mask)[0])


@pytest.mark.parametrize("rope", [tiny.JORDAN, tiny.YARN], ids=tiny.name_of)
def test_switching_backend_keeps_encoding(rope):
    model = tiny.load("llama", rope, attn_implementation="eager")
    expected = tiny.logits(model)
    model.set_attn_implementation("sdpa")
    assert torch.equal(tiny.logits(model), expected)
    assert torch.equal(tiny.logits(tiny.load("llama", rope)), expected)


def test_custom_backend_is_used_if_type_supports_it():
    spy = mock.Mock(side_effect=sdpa_attention_forward)
    AttentionInterface.register("spy", spy)
    AttentionMaskInterface.register("spy", sdpa_mask)
    mask = (torch.arange(40) >= torch.tensor([[5], [0]])).long()
    actual = tiny.logits(tiny.load(rope=tiny.YARN, attn_implementation="spy"), attention_mask=mask)
    assert spy.call_count == 2
    assert error(actual[:, 5:], tiny.logits(tiny.load(rope=tiny.YARN), attention_mask=mask)[:, 5:]) < 2e-5
    with pytest.raises(ValueError, match="registered as 'spy'"):
        tiny.logits(tiny.load(rope=tiny.JORDAN, attn_implementation="spy"))


@pytest.mark.parametrize(
    ("options", "inputs", "reason"),
    [
        ({"attn_implementation": "eager"}, {"output_attentions": True}, "output_attentions"),
        ({}, {"attention_mask": torch.ones(2, 1, 40, 40).tril().triu(-5).bool()}, "4D attention_mask"),
        ({"attention_dropout": 0.5}, {}, "attention_dropout=0.5"),
        ({}, {"is_causal": False}, "is_causal=False"),
        ({"use_sliding_window": True, "sliding_window": 5}, {}, "sliding window"),
    ],
)
def test_option_rejected_by_jordan_works_with_rotation_only_type(options, inputs, reason):
    def run_forward(rope):
        model = tiny.load("qwen3_moe", rope, **options).train()
        torch.manual_seed(0)
        return model(tiny.tokens(), **inputs)

    actual, expected = run_forward({"rope_type": "mrope-sectioned"}), run_forward(None)
    assert error(actual.logits, expected.logits) < 2e-5
    if "output_attentions" in inputs:
        assert error(torch.stack(actual.attentions), torch.stack(expected.attentions)) < 2e-5
    with pytest.raises(ValueError, match=reason):
        run_forward(tiny.JORDAN)


def forward_without_interface(layer, hidden_states, position_embeddings, **_):
    """A third-party forward that does not look up the attention function."""
    projections = layer.q_proj, layer.k_proj, layer.v_proj
    q, k, v = (
        projection(hidden_states).unflatten(2, (-1, layer.head_dim)).transpose(1, 2) for projection in projections
    )
    out = F.scaled_dot_product_attention(
        *apply_rotary_pos_emb(q, k, *position_embeddings), v, None, 0, True, enable_gqa=True
    )
    return layer.o_proj(out.transpose(1, 2).flatten(2)), None


@pytest.mark.parametrize("rope", [tiny.JORDAN, tiny.YARN, tiny.CHUNKED, tiny.GROUPED], ids=tiny.name_of)
@pytest.mark.parametrize("patch", ["class", "layer", "layer before apply", "module", "hook bypassed", "compiled"])
def test_patch_that_bypasses_plugin_attention_raises(rope, patch, monkeypatch):
    model = tiny.load("llama", None if patch == "layer before apply" else rope)
    decoder_layer = model.model.layers[1]
    if patch == "class":
        monkeypatch.setattr(LlamaAttention, "forward", forward_without_interface)
    elif patch == "module":
        decoder_layer.self_attn = tiny.load("llama").model.layers[1].self_attn
    elif patch == "hook bypassed":
        monkeypatch.setattr(LlamaAttention, "__call__", LlamaAttention.forward)
    else:
        decoder_layer.self_attn.forward = functools.partial(forward_without_interface, decoder_layer.self_attn)
    if patch == "layer before apply":
        hf_rope_ext.apply(model, rope)
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="would lose the encoding"):
        tiny.logits(torch.compile(model, backend="eager") if patch == "compiled" else model)


@pytest.mark.parametrize("rope", [tiny.JORDAN, tiny.YARN, tiny.CHUNKED, tiny.GROUPED], ids=tiny.name_of)
def test_patch_that_wraps_forward_is_applied(rope):
    upstream, scaled = LlamaAttention.forward, tiny.load("llama", rope)
    for layer in scaled.model.layers:
        layer.self_attn.o_proj.weight.data *= 2
    expected = tiny.logits(scaled)
    with mock.patch.object(LlamaAttention, "forward", lambda *args, **kwargs: (2 * upstream(*args, **kwargs)[0], None)):
        assert error(tiny.logits(tiny.load("llama", rope)), expected) < 2e-5
    assert error(tiny.logits(tiny.load("llama", rope)), expected) > 0.1


def test_encoding_forward_returns_exact_cos_and_sin():
    encoding = tiny.load("llama", tiny.JORDAN).model.rotary_emb
    positions, inv_freq = torch.arange(5)[None] + 10**6, tiny.load("llama").model.rotary_emb.inv_freq
    phases = (positions[..., None] * inv_freq.double()).repeat(1, 1, 2)
    assert error(torch.stack(encoding(torch.zeros(1), positions)), torch.stack([phases.cos(), phases.sin()])) < 1e-6


@pytest.mark.parametrize("regional", [False, True])
def test_checkpointed_training_compiles_without_graph_break(regional):
    torch.compiler.reset()
    model, ids = tiny.load("phi3", tiny.JORDAN).train(), tiny.tokens()  # upstream Llama has its own graph break
    model.gradient_checkpointing_enable({"use_reentrant": False})
    expected = model(ids, use_cache=False).logits
    for module in model.model.layers if regional else [model]:
        module.compile(fullgraph=True, backend="aot_eager")
    assert error(model(ids, use_cache=False).logits, expected) < 2e-5


def test_custom_decoder_class_is_rejected():
    class CustomDecoder(LlamaPreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.attention, self.rotary_emb = LlamaAttention(config, 0), LlamaRotaryEmbedding(config)
            self.post_init()

    CustomDecoder(tiny.config("llama"))
    with pytest.raises(ValueError, match="cannot install jordan in CustomDecoder"):
        CustomDecoder.from_pretrained(tiny.checkpoint("llama"), rope_scaling=tiny.JORDAN)


def test_meta_device_model_initializes_offsets_to_zero():
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(tiny.config("qwen3_5", rope_scaling=tiny.JORDAN))
    with mock.patch("torch.empty_like", lambda x, **options: torch.ones_like(x, **options)):
        model.to_empty(device="cpu")
    assert not any(parameter.any() for parameter in hf_rope_ext.jordan_parameters(model))


def test_flex_attention_is_used_if_type_supports_it():
    ids, mask = tiny.tokens(), (torch.arange(40) >= torch.tensor([[5], [0]])).long()
    expected = tiny.logits(tiny.load("llama", tiny.YARN), ids, attention_mask=mask)
    with (
        torch.compiler.set_stance("force_eager"),  # compiling it for the CPU takes a minute
        mock.patch.object(flex, "compile_friendly_flex_attention", wraps=flex.compile_friendly_flex_attention) as spy,
    ):
        actual = tiny.logits(
            tiny.load("llama", tiny.YARN, attn_implementation="flex_attention"), ids, attention_mask=mask
        )
    assert spy.call_count == 2
    assert error(actual[:, 5:], expected[:, 5:]) < 2e-5


@pytest.mark.parametrize(
    ("rope", "call_count"), [(tiny.YARN, 2), (tiny.JORDAN, 0), (tiny.CHUNKED, 0)], ids=tiny.name_of
)
def test_flash_attention_is_used_if_supported_and_documents_are_isolated(rope, call_count):
    def run_fake_kernel(q, k, v, attention_mask, position_ids, softmax_scale, **_):
        """A fake of the CUDA kernel that Transformers' flash attention function calls."""
        documents = (position_ids[0] == 0).cumsum(0)
        visible = (documents[:, None] == documents).tril()
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, visible, scale=softmax_scale, enable_gqa=True).transpose(1, 2)

    model, ids = tiny.load("llama", rope), tiny.tokens(1)
    expected = torch.cat([tiny.logits(model, part) for part in ids.split(25, 1)], 1)
    model.config._attn_implementation = "flash_attention_2"
    with mock.patch.object(flash, "_flash_attention_forward", side_effect=run_fake_kernel) as spy:
        assert error(tiny.logits(model, ids, position_ids=torch.arange(40)[None] % 25), expected) < 2e-5
    assert spy.call_count == call_count


def test_forward_hook_on_q_norm_runs():
    model = tiny.load(rope=tiny.JORDAN)
    expected, hook = tiny.logits(model), mock.Mock(return_value=None)
    model.model.layers[1].self_attn.q_norm.register_forward_hook(hook)
    assert error(tiny.logits(model), expected) < 2e-5
    assert hook.call_count == 1


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"position_ids": torch.zeros(3, 2, 40, dtype=torch.long)}, "no sections"),
        ({"position_ids": torch.arange(39)[None]}, "position_ids has shape"),
        ({"attention_mask": torch.ones(2, 39)}, "must cover"),
    ],
)
def test_invalid_input_shape_error_names_the_argument(inputs, message):
    with pytest.raises(ValueError, match=message):
        tiny.logits(tiny.load("llama", tiny.JORDAN), **inputs)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize("rope", [tiny.STABILIZED, tiny.YARN | {"per_request": True}], ids=tiny.name_of)
def test_compile_has_no_graph_breaks(family, rope):
    torch.compiler.reset()
    model, ids = tiny.load(family, rope), tiny.tokens()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    mask = (torch.arange(40) >= torch.tensor([[5], [0]])).long()
    inputs = {"attention_mask": mask, "position_ids": mask.cumsum(-1) - 1} if family == "llama" else {}
    assert error(compiled(ids, **inputs).logits, model(ids, **inputs).logits) < 2e-5


def test_grid_positions_match_upstream():
    ids = torch.tensor(
        [[0] * 3 + [1] * 4 + [tiny.IMAGE] * 6 + [2] * 2 + ([3] + [tiny.VIDEO] * 4) * 2 + [4] * 3, [5] * 28]
    )
    image, video = torch.tensor([[1, 4, 6]]), torch.tensor([[2, 8, 2]])
    token_types = (ids == tiny.IMAGE) + 2 * (ids == tiny.VIDEO)
    expected, _ = tiny.load("qwen3_5").model.get_rope_index(
        ids, token_types, image, video, attention_mask=(ids > 0).long()
    )
    sequences = [4, image[0], 3, (8, 2), 1, (8, 2), 3], [28]
    assert torch.equal(hf_rope_ext.grid_positions(*sequences, spatial_merge_size=2), expected)


def test_grid_positions_of_contiguous_video():
    assert hf_rope_ext.grid_positions([1, (2, 1, 2), 1], time_step=3)[:, 0].tolist() == [
        [0, 1, 1, 4, 4, 5],
        [0, 1, 1, 1, 1, 5],
        [0, 1, 2, 1, 2, 5],
    ]
    for invalid_segments in [(3, 4)], [-1], ["text"], []:
        with pytest.raises(ValueError, match=r"segment|divisible"):
            hf_rope_ext.grid_positions(invalid_segments, spatial_merge_size=2)


def test_apply_rejects_multiple_decoders():
    with pytest.raises(ValueError, match="contains 2 supported decoders"):
        hf_rope_ext.apply(torch.nn.ModuleList([tiny.load(), tiny.load()]), tiny.YARN)
