"""The code and the figures of docs/long-context.md, and the example, on a tiny model of Qwen3.8-27B's class."""

import functools
import importlib.util
import io
import re
import runpy
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from hf_rope_ext.cache.access import CACHE_KEYWORD
from tests import tiny
from tests.cli.commands import QWEN_27B, run_cli, run_cli_json

NAME = "Qwen/Qwen3.8-27B"
PAGE = Path("docs/long-context.md").read_text(encoding="utf-8")
RECIPE, READ, LOAD, ASK, EVALUATE = re.findall(r"```python\n(.*?)\n```", PAGE, re.DOTALL)
MEMORIES = "80G", "2x32G", "2x80G"
BOOK = " ".join(f"Line {number} says {number * 37 % 101}." for number in range(40))


@pytest.fixture
def model(tmp_path):
    """On a CPU, bitsandbytes' 4 bits need each matrix's sides to be multiples of 32."""
    folder, tokenizer = tmp_path / "model", tiny.tokenizer()
    config = tiny.config("qwen3_5", linear_num_value_heads=32, intermediate_size=64)
    tiny.auto_class("qwen3_5").from_config(config).save_pretrained(folder)
    tokenizer.chat_template = "[{{ messages[0].content }}]{{ ':' if add_generation_prompt }}"
    tokenizer.save_pretrained(folder)
    (tmp_path / "book.txt").write_text(BOOK)
    return str(folder)


@functools.cache
def best_for(memory):
    best = run_cli_json("inspect", QWEN_27B, "--memory", memory)["best"]
    return best | {"code": best["code"].replace(str(QWEN_27B), NAME)}


@pytest.mark.parametrize("memory", MEMORIES)
def test_each_row_is_what_inspect_chooses(memory):
    best = best_for(memory)
    assert best["tokens"] == 1 << 20
    sizes = " + ".join(f"{size / 2**30:.1f}" for size in best["need"].values())
    assert f"| `{memory}` | {best['weights']} | {best['cache']} | {sizes} |" in PAGE


def test_the_pages_output_is_the_commands():
    shown = re.search(r"```text\n(.*?)```", PAGE, re.DOTALL)[1].split()
    assert run_cli("inspect", QWEN_27B, "--memory", "80G").split()[: len(shown)] == shown
    assert best_for("80G")["code"] == RECIPE
    assert f'pip install ".[eval,triton]" {" ".join(best_for("80G")["packages"])} ' in PAGE


@pytest.mark.parametrize("memory", MEMORIES)
def test_each_recipe_reads_asks_and_evaluates(memory, model, tmp_path, monkeypatch, capsys):
    """Without bitsandbytes, the 4-bit recipe's weights stay as they are saved."""
    recipe, names = re.sub(r"device_map=\w+,", 'device_map="cpu",', best_for(memory)["code"]), {}
    has_bitsandbytes = importlib.util.find_spec("bitsandbytes") is not None
    is_quantised = "TorchAoConfig" in recipe or ("BitsAndBytesConfig" in recipe and has_bitsandbytes)
    if not is_quantised:
        recipe = re.sub(r"    quantization_config=.*?\n    \),\n", "", recipe, flags=re.DOTALL)
    monkeypatch.chdir(tmp_path)
    for block in recipe, READ, recipe, LOAD, ASK:
        exec(block.replace(NAME, model).replace("max_new_tokens=200", "max_new_tokens=4"), names)
    loaded, tokenizer, cache = names["model"], names["tokenizer"], names["reader"].cache
    assert getattr(loaded, "is_quantized", False) == is_quantised

    # The same passes by hand: in 16 bits, other pieces would round otherwise.
    whole = torch.tensor([tokenizer.encode(f"[{BOOK}\n\nHow does it end?]:")])
    cache = type(cache)(loaded.config, cache.key_bits, cache.value_bits) if memory != "2x80G" else None
    assert torch.equal(names["reader"].ids, whole[:, : -len(names["ids"])])
    with torch.no_grad():
        cache = loaded(names["reader"].ids, **{CACHE_KEYWORD: cache})[CACHE_KEYWORD]
    expected = loaded.generate(whole, **{CACHE_KEYWORD: cache}, max_new_tokens=4)
    assert torch.equal(names["output"][0, -4:], expected[0, -4:])
    assert names["answer"] == tokenizer.decode(expected[0, -4:], skip_special_tokens=True)

    exec(EVALUATE.replace("524_288", "256"), names)
    assert re.search(
        r"Perplexity over 1 × 256.*cache 8/8.*cache 8/4.*Tokens copied", capsys.readouterr().out, re.DOTALL
    )


def test_the_example_answers_as_generate_does_through_the_template(model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("Who?\n\nWhy?\n"))
    runpy.run_path("examples/ask.py")["main"](tmp_path / "book.txt", model=model, max_new_tokens=6)
    printed, tokenizer = capsys.readouterr().out, AutoTokenizer.from_pretrained(model)
    reference = tiny.load(model, {"rope_type": "self_extend"})
    for question in "Who?", "Why?":
        ids = torch.tensor([tokenizer.encode(f"[{BOOK}\n\nAnswer from the text above.\n{question}]:")])
        answer = tokenizer.decode(reference.generate(ids, max_new_tokens=6)[0, -6:], skip_special_tokens=True)
        assert f"> {question}\n{answer}\n" in printed
