"""MODEL OUT: a prompt, and the log-probability that vLLM gives each of its tokens after the first."""

import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    engine = LLM(sys.argv[1], dtype="float32", enforce_eager=True, max_model_len=512)
    text = (Path(__file__).parents[3] / "LICENSE").read_text()[:1500]
    (result,) = engine.generate(text, SamplingParams(max_tokens=1, prompt_logprobs=0))
    ids = result.prompt_token_ids
    scores = [each[token].logprob for each, token in zip(result.prompt_logprobs[1:], ids[1:], strict=True)]
    Path(sys.argv[2]).write_text(json.dumps({"ids": ids, "scores": scores}))
