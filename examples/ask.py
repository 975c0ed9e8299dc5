"""Prefill a file once, then answer questions about it through the model's chat template."""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import hf_rope_ext
from hf_rope_ext.cli.options import parse_rope
from hf_rope_ext.evaluation.text import read_text
from hf_rope_ext.precision import CacheBits

QUESTION_PLACEHOLDER = "<<the question>>"


def split_chat_prompt(tokenizer, document: str) -> tuple[str, str]:
    """Renders one user message with `document` and a question. Returns the text before and after the question."""
    message = {"role": "user", "content": f"{document}\n\nAnswer from the text above.\n{QUESTION_PLACEHOLDER}"}
    prompt = tokenizer.apply_chat_template([message], tokenize=False, add_generation_prompt=True, enable_thinking=False)
    prefix, _, suffix = prompt.rpartition(QUESTION_PLACEHOLDER)
    return prefix, suffix


def main(
    file: Path,
    questions: Annotated[list[str] | None, typer.Argument(help="By default, each line of standard input.")] = None,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    rope: Annotated[str, typer.Option(help="A rope type name, or rope_scaling as JSON.")] = "self_extend",
    cache: Annotated[str, typer.Option(help="Bits for keys/values: 16, 8, 8/4 or 4.")] = "16",
    max_new_tokens: int = 64,
) -> None:
    bits, tokenizer = CacheBits.parse(cache), AutoTokenizer.from_pretrained(model)
    prefix, suffix = split_chat_prompt(tokenizer, read_text(str(file)))
    loaded_model = AutoModelForCausalLM.from_pretrained(model, rope_scaling=parse_rope(rope), device_map="auto")
    reader = hf_rope_ext.Reader(
        loaded_model, hf_rope_ext.CompactCache(loaded_model.config, *bits) if bits.is_compact else None
    )

    def encode(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False, verbose=False).input_ids  # the template includes them

    started = time.perf_counter()
    reader.read(encode(prefix))
    print(f"Read {reader.ids.shape[1]:,} tokens in {time.perf_counter() - started:,.0f} s.")
    for question in questions or filter(None, map(str.strip, sys.stdin)):
        print(f"\n> {question}")
        streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        reader.generate(encode(question + suffix), max_new_tokens=max_new_tokens, do_sample=False, streamer=streamer)


if __name__ == "__main__":
    typer.run(main)
