"""The code that `inspect --memory` prints, run with the real quantization libraries."""

import ast
import shlex
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.quantizers.quantizers_utils import should_convert_module

import hf_rope_ext
from hf_rope_ext.conversion.loading import create_quantization_config, load_model
from hf_rope_ext.evaluation.models import Candidate
from hf_rope_ext.inspection.loading_code import generate_loading_code
from hf_rope_ext.inspection.memory_budget import MemoryBudget
from hf_rope_ext.inspection.python_code import format_value
from hf_rope_ext.inspection.requirements import SKIP_LIST_REQUIREMENT
from hf_rope_ext.inspection.sources import SavedModel
from tests import tiny
from tests.cli.commands import create_lora_model, edit_config, run_cli_json, save_model

LIBRARIES = {8: "torchao", 4: "bitsandbytes"}
FAMILY, LAYERS = "qwen3_5", "model.language_model.layers"
SKIPPED = [
    "lm_head",
    "model.visual",
    f"{LAYERS}.0.linear_attn.in_proj_a",
    f"{LAYERS}.0.linear_attn.in_proj_b",
    f"{LAYERS}.1.self_attn.q_proj",
]


def run_code(code):
    """Return the model, after a prefill and a completion."""
    namespace = {}
    exec(code, namespace)
    assert namespace["reader"].read(tiny.tokens(1, 70)).generate([1], max_new_tokens=2).shape == (1, 3)
    return namespace["model"]


def count_weight_bytes(model):
    total_bytes = 0
    for module in model.modules():
        tensors = [getattr(getattr(module, "state", None), "SCB", None)]
        for weight in module.parameters(recurse=False):
            names = weight.__tensor_flatten__()[0] if hasattr(weight, "__tensor_flatten__") else ()
            tensors += [getattr(weight, name) for name in names] or [weight]
            tensors.append(getattr(getattr(weight, "quant_state", None), "absmax", None))
        total_bytes += sum(tensor.nbytes for tensor in tensors if tensor is not None)
    return total_bytes


def list_dense_linear_layers(model):
    return {
        name.rpartition(".")[2]
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and type(module.weight) is torch.nn.Parameter
    }


@pytest.mark.parametrize(
    ("family", "bits", "gates"),
    [
        ("qwen3_5_text", 8, {"in_proj_a", "in_proj_b"}),
        ("qwen3_5_text", 4, {"in_proj_a", "in_proj_b"}),
        ("qwen3_next", 8, {"in_proj_ba", "shared_expert_gate"}),
        ("olmo_hybrid", 8, {"a_proj", "b_proj"}),
    ],
)
def test_printed_code_and_eval_quantize_identically_except_gates(family, bits, gates, tmp_path):
    pytest.importorskip(LIBRARIES[bits])
    # bitsandbytes' 4-bit CPU kernels need dimensions that are multiples of 32, which the gates' are not.
    config = tiny.config(family, linear_key_head_dim=32, linear_value_head_dim=32, intermediate_size=64)
    tiny.auto_class(family).from_config(config).save_pretrained(tmp_path)
    budget, rope = MemoryBudget(SavedModel(tmp_path).load_config(), 1 << 30, cpu=True), {"rope_type": "self_extend"}
    option = next(option for option in budget.options if option.weights == f"{bits} bits")
    model = run_code(generate_loading_code(str(tmp_path), budget, option, rope, [range(3)], []))
    assert list_dense_linear_layers(model) == {"lm_head", *gates}
    assert count_weight_bytes(model) == pytest.approx(budget.weight_options[option.weights].total_bytes, rel=0.01)
    assert torch.get_float32_matmul_precision() == "highest"

    candidate, ids = Candidate(str(tmp_path), rope, "cpu", "auto", bits), tiny.tokens(1, 40)
    candidate.check_loadable()
    assert candidate.description.weight_bytes == budget.weight_options[option.weights].total_bytes
    logits = tiny.logits(model, ids)
    assert torch.equal(tiny.logits(candidate.load(), ids), logits)
    ids[:, 20:] = 1
    assert torch.equal(tiny.logits(model, ids)[:, :20], logits[:, :20])


# Each of these returns a model with the weights that its checkpoint represents.
def save_torchao(directory):
    from torchao.quantization import Int8WeightOnlyConfig
    from transformers import TorchAoConfig

    quantization = TorchAoConfig(Int8WeightOnlyConfig(set_inductor_config=False), SKIPPED)
    model = tiny.load(FAMILY, quantization_config=quantization)
    model.save_pretrained(directory)
    return model


def save_bitsandbytes(directory, **options):
    pytest.importorskip("bitsandbytes")
    from transformers import BitsAndBytesConfig

    # The skipped DeltaNet and MLP have dimensions that the 4-bit CPU kernels reject.
    skipped = [*SKIPPED, f"{LAYERS}.0", f"{LAYERS}.*.mlp"]
    quantization = BitsAndBytesConfig(llm_int8_skip_modules=skipped, **options)
    model = tiny.load(FAMILY, quantization_config=quantization, device_map="cpu")
    model.save_pretrained(directory)
    return model


def save_w4a16(directory):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model, group = tiny.load(FAMILY), {"num_bits": 4, "strategy": "group", "group_size": 16}
    groups = {"group_0": {"targets": ["Linear"], "weights": group}}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=[*SKIPPED, "re:.*visual.*"]))
    reference = tiny.load(FAMILY)
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            blocks = module.weight.data.unflatten(1, (-1, 16))
            scales = blocks.abs().amax(2, keepdim=True) / 7
            module.weight_scale.data = scales[..., 0]
            module.weight_zero_point.data.zero_()
            reference.get_submodule(name).weight.data = ((blocks / scales).round() * scales).flatten(1)
    compressor = ModelCompressor.from_pretrained_model(model, "pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(directory)
    compressor.update_config(directory)
    return reference


def save_fp8(directory):
    """Transformers quantizes to FP8 only on a GPU, so this writes the format directly."""
    shutil.copytree(tiny.checkpoint(FAMILY), directory, dirs_exist_ok=True)
    tensors, reference = load_file(directory / "model.safetensors"), tiny.load(FAMILY)
    for name, module in reference.named_modules():
        if isinstance(module, torch.nn.Linear) and not name.startswith(tuple(SKIPPED)):
            tensors[f"{name}.weight"] = (module.weight.data * 64).to(torch.float8_e4m3fn)
            tensors[f"{name}.weight_scale_inv"] = torch.full([size // 16 for size in module.weight.shape], 1 / 64)
            module.weight.data = tensors[f"{name}.weight"].float() / 64
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})
    quantization = {"quant_method": "fp8", "weight_block_size": [16, 16], "modules_to_not_convert": SKIPPED}
    edit_config(directory, quantization_config=quantization)
    return reference


@pytest.mark.parametrize(
    ("save_checkpoint", "options", "packages", "note"),
    [
        (save_torchao, {}, ["torchao"], None),
        (save_bitsandbytes, {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, ["bitsandbytes"], None),
        (save_bitsandbytes, {"load_in_8bit": True}, ["bitsandbytes"], "LLM.int8"),
        (save_w4a16, {}, ["compressed-tensors"], "counted decompressed"),
        (save_fp8, {}, [], "counted dequantized"),
    ],
    ids=["torchao", "nf4", "llm_int8", "w4a16", "fp8"],
)
def test_quantized_vision_checkpoint_runs_in_estimated_bytes(save_checkpoint, options, packages, note, tmp_path):
    if save_checkpoint is save_fp8 and torch.accelerator.is_available():
        pytest.skip("Transformers selects FP8 kernels by the machine's GPU, even for a model on the CPU")
    reference = hf_rope_ext.apply(save_checkpoint(tmp_path, **options), {"rope_type": "self_extend"})
    report = run_cli_json("inspect", tmp_path, "--memory", "1G", "--cpu", "--length", 60)
    best = report["best"]
    assert best["packages"] == packages and "AutoModelForImageTextToText" in best["code"]
    assert [note in entry for entry in report["notes"]] == [True] * bool(note)
    model = run_code(best["code"])
    assert count_weight_bytes(model) == pytest.approx(best["need"]["weights"], rel=0.01)
    torch.testing.assert_close(tiny.logits(model), tiny.logits(reference))


def test_fp8_skip_list_with_prefix_of_quantized_layer_requires_newer_transformers(tmp_path):
    skipped = [*SKIPPED, f"{LAYERS}.1.mlp.gate"]
    quantization = {"quant_method": "fp8", "weight_block_size": [16, 16], "modules_to_not_convert": skipped}
    config = tiny.config(FAMILY)
    config.quantization_config = quantization
    config.save_pretrained(tmp_path)
    code = run_cli_json("inspect", tmp_path, "--memory", "80G", "--compute-capability", "9.0")["best"]["code"]
    expected = ["#", "pip", "install", "transformers[kernels]", "flash-linear-attention", SKIP_LIST_REQUIREMENT]
    assert shlex.split(code.splitlines()[0]) == expected
    is_affected = not should_convert_module(f"{LAYERS}.1.mlp.gate_proj", skipped)
    error, message = (ValueError, "gate_proj without its scales") if is_affected else (OSError, "model.safetensors")
    with pytest.raises(error, match=message):
        load_model(SavedModel(tmp_path))


def test_eval_runs_lora_adapter_on_8_bit_weights(tmp_path):
    adapted = create_lora_model(None)
    model = Candidate(str(save_model(adapted, tmp_path)), "stock", "cpu", "auto", 8).load()
    actual = tiny.logits(model)
    assert torch.dist(actual, tiny.logits(adapted)) < torch.dist(actual, tiny.logits(tiny.load("llama")))


def test_missing_torchao_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao.quantization", None)
    with pytest.raises(ValueError, match="pip install torchao"):
        create_quantization_config(8, tiny.config("llama"), "float32")


def test_model_name_stays_text_in_code_and_command(tmp_path):
    directory = tmp_path / 'it\'s "a" $(model)\\; {x}'
    tiny.config("llama").save_pretrained(directory)
    report = run_cli_json("inspect", directory, "--memory", "1G", "--length", 200)
    assert ast.parse(report["best"]["code"]).body[2].value.args[0].value == str(directory)
    command = shlex.split(report["notes"][-1].partition("To compare them: ")[2])
    assert command == ["hf-rope-ext", "eval", str(directory), "--text", "PATH"]
    value = {"it's": ['"', "a\nb", "\udcff", "é😀", None, True, 1.5]}
    assert ast.literal_eval(format_value(value)) == value
