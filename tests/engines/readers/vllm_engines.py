"""JOBS OUT: start vLLM's engine for each job and run its prompts. Each job is a fork, so vLLM is imported once."""

import gc
import json
import multiprocessing
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import vllm.v1.worker.cpu_worker
from PIL import Image
from vllm import LLM, ModelRegistry, SamplingParams
from vllm.lora.request import LoRARequest

from hf_rope_ext.integrations.vllm.options import ARCHITECTURES


def generate_completions(engine, prompts, score_prompt, new_tokens, image=None, adapter=None):
    """vLLM bypasses the prefix cache for a request with `score_prompt`."""
    sampling = SamplingParams.from_optional(
        max_tokens=new_tokens,
        ignore_eos=True,
        logprobs=0,
        prompt_logprobs=0 if score_prompt else None,
        logit_bias=dict.fromkeys(range(92, 96), -100) if image else None,  # no further image tokens
    )
    media = {"multi_modal_data": {"image": Image.open(image)}} if image else {}
    prompts = [{"prompt_token_ids": prompt} | media for prompt in prompts]
    for result in engine.generate(prompts, sampling, lora_request=adapter, use_tqdm=False):
        ids = [*result.prompt_token_ids, *result.outputs[0].token_ids]
        scored = [*(result.prompt_logprobs or [None])[1:], *result.outputs[0].logprobs]
        scores = [each[token].logprob for each, token in zip(scored, ids[-len(scored) :], strict=True)]
        yield {"ids": ids, "scores": scores, "cached": result.num_cached_tokens} | ({"image": image} if image else {})


def run_job(job):
    try:
        engine = LLM(**job["options"])
        config, adapter, rejected = engine.llm_engine.model_config, None, {}
        for number, (name, path) in enumerate(job.get("adapters", {}).items(), 1):
            try:
                engine.llm_engine.add_lora(request := LoRARequest(name, number, path))
                adapter = request
            except ValueError as error:
                rejected[name] = str(error)
        completions = [
            each for batch in job["batches"] for each in generate_completions(engine, **batch, adapter=adapter)
        ]
        summary = {"length": config.max_model_len, "eager": config.enforce_eager, "rejected": rejected}
        summary |= {"dtype": job["options"]["dtype"], "version": vllm.__version__}
        return summary | {"completions": completions, "caching": job["options"]["enable_prefix_caching"]}
    except Exception as error:
        traceback.print_exc()
        return {"error": str(error) or traceback.format_exc()}


if __name__ == "__main__":
    for name in *ARCHITECTURES, "Qwen3VLForConditionalGeneration", "TransformersForCausalLM":
        # Or vLLM would start a process to inspect each one.
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    gc.freeze()  # or each fork would scan, and so copy, all that is imported
    results = {}
    for name, job in json.loads(Path(sys.argv[1]).read_text()).items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            results[name] = pool.submit(run_job, job).result()
    Path(sys.argv[2]).write_text(json.dumps(results))
