"""vLLM's HTTP server on loopback, against the plugin in Transformers."""

import contextlib
import os
import socket
import subprocess
import sys
import time

import psutil
import pytest
import torch
from transformers import AutoTokenizer

from tests import tiny
from tests.engines import serving
from tests.engines.exports import ENVIRONMENT, ROOT, SMOL
from tests.engines.serving import CHUNKED, JORDAN, STABILIZED, YARN, load_model, save_checkpoint

httpx = pytest.importorskip("httpx")  # vLLM brings it


@contextlib.contextmanager
def start_server(directory, **options):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options = (
        serving.SMALL_BATCH_OPTIONS
        | {"host": "127.0.0.1", "port": port, "enable_prompt_tokens_details": True}
        | options
    )
    flags = [f"--{key.replace('_', '-')}" + ("" if value is True else f"={value}") for key, value in options.items()]
    log = directory.with_name("server.log")
    with log.open("w") as output, httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
        # What `vllm serve` starts. That command looks for a package named vllm, and this build has another name.
        command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", directory, *flags]
        environment = os.environ | ENVIRONMENT | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}  # one process fewer
        process = psutil.Popen(command, env=environment, stdout=output, stderr=subprocess.STDOUT)
        try:
            deadline = time.monotonic() + 900
            while "Application startup complete" not in log.read_text():
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-4000:]
                time.sleep(1)
            yield client
        finally:
            if process.poll() is None:
                started = [*process.children(recursive=True), process]
                process.terminate()
                for survivor in psutil.wait_procs(started, timeout=20)[1]:
                    survivor.kill()


def request_completions(client, build_prompts, **options):
    body = {"prompt": build_prompts, "max_tokens": serving.NEW_TOKENS, "logprobs": 0, "ignore_eos": True} | options
    response = (
        client.post("/v1/completions", json=body | {"return_token_ids": True}, timeout=600).raise_for_status().json()
    )
    completions = []
    for choice in response["choices"]:
        prompt = build_prompts[choice["index"]]
        prompt_scores = zip((choice["prompt_logprobs"] or [None])[1:], prompt[1:], strict=False)
        scores = [each[str(token)]["logprob"] for each, token in prompt_scores] + choice["logprobs"]["token_logprobs"]
        completions.append({"ids": prompt + choice["token_ids"], "scores": scores})
    return completions, response["usage"]


def collect_completions(directory, batches=None, **options):
    """Score a batch of full prompts, then single prompts that hit the prefix cache."""
    first, second = batches or serving.build_prompts()
    with start_server(directory, **options) as client:
        completions, _ = request_completions(client, first, prompt_logprobs=0)
        for prompt in second:
            cached_completions, usage = request_completions(client, [prompt])
            assert usage["prompt_tokens_details"]["cached_tokens"] >= 64
            completions += cached_completions
    return completions


@pytest.mark.parametrize(
    ("family", "rope", "options"),
    [
        ("qwen3", CHUNKED, {}),
        ("llama", YARN, {}),  # compiled, as vLLM chooses
        ("llama", STABILIZED | {"alibi": True}, {"tensor_parallel_size": 2}),
    ],
    ids=["dual_chunk", "yarn-1M", "jordan-on-two-ranks"],
)
def test_server_scores_match_transformers(tmp_path, family, rope, options):
    model_directory = save_checkpoint(tmp_path, family, rope)
    serving.assert_parity(
        collect_completions(model_directory, **options, dtype="float32"),
        load_model(model_directory),
        load_model(tmp_path / "upstream"),
    )


def test_server_scores_match_transformers_for_hybrid(tmp_path):
    model_directory = save_checkpoint(
        tmp_path, "qwen3_5", JORDAN | {"gamma": 0.05}
    )  # far enough from upstream to show in bf16
    completions = collect_completions(model_directory, dtype="bfloat16")
    serving.assert_parity_in_16_bits(completions, model_directory, load_model(tmp_path / "upstream"))


def test_server_scores_smollm2_with_learned_gamma_and_eta(tmp_path):
    rope, tokenizer = {"rope_type": "jordan_stabilized", "gamma": 0.001}, AutoTokenizer.from_pretrained(SMOL)
    model = tiny.tune(load_model(SMOL, rope_scaling=rope | {"drift": None}))
    for part in model, tokenizer:
        part.save_pretrained(tmp_path / "plugin")
    text = tokenizer((ROOT / "LICENSE").read_text()).input_ids
    completions = collect_completions(
        tmp_path / "plugin", ([text[:130], text[300:340], text[400:470]], [text[:150]]), dtype="float32"
    )
    serving.assert_parity(completions, model, load_model(SMOL, rope_scaling=rope, dtype=torch.float32))
