"""Time to first token on real text, with sparse prefill, the plugin's dense attention and upstream Transformers.

python -m benchmarks.sparse HuggingFaceTB/SmolLM-135M 32768 TEXT_FILE
"""

import functools
import json
import time
from typing import Annotated

import torch
import transformers
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.measure import DEVICE, get_machine_info, measure_interleaved
from hf_rope_ext.evaluation.corpus import Corpus
from hf_rope_ext.evaluation.text import read_text

TARGET_SPEEDUP = 2.5  # over dense attention


def main(
    name: str,
    length: int,
    text: str,
    rope: str = "dual_chunk",
    dtype: str = "bfloat16",
    seconds: Annotated[float, typer.Option(help="Timing budget after the first call. 0 reports that call.")] = 0,
    cpu_time: Annotated[bool, typer.Option(help="Measure CPU time, for one thread on a shared machine.")] = False,
) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    corpus = Corpus(AutoTokenizer.from_pretrained(name), read_text(text), required_tokens=length)
    corpus.check_token_count(length, "the prompt")
    ids, plugin_options = corpus.ids[None, :length].to(DEVICE), {"rope_scaling": {"rope_type": rope}}
    variants = {}
    for variant, options in {
        "sparse": plugin_options | {"attn_implementation": "sparse_prefill"},
        "dense": plugin_options,
        "stock": {},
    }.items():
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, device_map=DEVICE, **options)
        model.generate(ids[:, :64], max_new_tokens=1)
        variants[variant] = functools.partial(
            model.generate, ids, attention_mask=torch.ones_like(ids), max_new_tokens=1
        )
    results = measure_interleaved(variants, seconds, time.process_time if cpu_time else time.perf_counter)
    metadata = {"model": name, "tokens": length, "rope": rope, "dtype": dtype, "cpu_time": cpu_time}
    print(json.dumps(metadata | get_machine_info() | {"arms": results}))
    ratio = results["dense"]["ms"] / results["sparse"]["ms"]
    verdict = "met" if ratio >= TARGET_SPEEDUP else "MISSED"
    print(f"{ratio:.2f}× speed-up over dense attention; target {TARGET_SPEEDUP}: {verdict}")


if __name__ == "__main__":
    typer.run(main)
