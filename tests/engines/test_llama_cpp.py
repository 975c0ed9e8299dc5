import re
import shlex

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoTokenizer

import hf_rope_ext
from tests import tiny
from tests.cli.commands import run_cli_json, save_model
from tests.engines.exports import OPTIONS, ROOT, SMOL, YARN, run

WINDOW = 512
# With single spaces: the two sides' tokenizers split a run of them before a digit differently.
TEXT = " ".join((ROOT / "LICENSE").read_text().split())


def convert_to_gguf(directory, *flags):
    converter = ROOT / ".venv-llama-cpp" / "source" / "convert_hf_to_gguf.py"
    gguf = directory.with_suffix(".gguf")
    run("transformers4", "python", converter, directory, "--outtype", "f32", "--outfile", gguf, *flags)
    return gguf


def measure_llama_cpp_perplexity(gguf, *flags):
    exact = "-ctk", "f32", "-ctv", "f32", "-fa", "off"
    window = "-c", WINDOW, "-b", WINDOW, "--chunks", 1, "-t", 1
    output = run("llama-cpp", "llama-perplexity", "-m", gguf, "-p", TEXT, *window, *exact, *flags)
    return float(re.search(r"PPL = ([\d.]+)", output)[1])


def measure_transformers_perplexity(model):
    """llama-perplexity scores the second half of a window."""
    ids = torch.tensor([AutoTokenizer.from_pretrained(SMOL).encode(TEXT)[:WINDOW]])
    return F.cross_entropy(tiny.logits(model, ids)[0, WINDOW // 2 : -1], ids[0, WINDOW // 2 + 1 :]).exp().item()


def test_smollm2_keeps_its_perplexity(smol):
    model, directory = smol
    gguf, expected = convert_to_gguf(directory), pytest.approx(measure_transformers_perplexity(model), rel=1e-4)
    actual, without_yarn = (
        measure_llama_cpp_perplexity(gguf),
        measure_llama_cpp_perplexity(gguf, "--rope-scaling", "none"),
    )
    print("Transformers:", expected.expected, "llama.cpp:", actual, "without YaRN:", without_yarn)
    assert actual == expected and without_yarn != expected


@pytest.mark.parametrize(
    ("family", "rope"), [("qwen3", YARN), ("qwen3_next", YARN), ("qwen3_5_text", YARN), ("qwen3_5_text", OPTIONS)]
)
def test_tiny_model_keeps_perplexity_with_exported_flags(tmp_path, family, rope):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)  # the converter takes only tokenizers that it knows
    shape = {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "full_attention_interval": 2,
    }
    config = tiny.config(family, vocab_size=len(tokenizer), **(shape if family in tiny.HYBRIDS else {}))
    model = tiny.auto_class(family).from_config(config).eval()
    tokenizer.save_pretrained(save_model(model, tmp_path / "source"))
    notes = run_cli_json("export", tmp_path / "source", tmp_path / "out", "--rope", rope)["notes"]
    flags = [flag for note in notes for flag in shlex.split(note.partition("Run it with: ")[2])]
    gguf = convert_to_gguf(tmp_path / "out", *["--no-mtp"] * (family in tiny.HYBRIDS))
    expected = pytest.approx(measure_transformers_perplexity(hf_rope_ext.apply(model, rope)), rel=1e-4)
    assert measure_llama_cpp_perplexity(gguf, *flags) == expected
    assert measure_llama_cpp_perplexity(gguf, *([] if flags else ["--rope-scaling", "none"])) != expected
