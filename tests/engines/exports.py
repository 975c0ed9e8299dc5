"""The export test cases, and helpers that run a script in an engine's virtual environment."""

import json
import os
import subprocess
from pathlib import Path

import torch

import hf_rope_ext
from tests import tiny

ROOT = Path(__file__).parents[2]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# With this θ, YaRN's ramp spans several of a tiny model's 8 rotary pairs.
YARN = {"rope_type": "yarn-1M", "factor": 4, "rope_theta": 300.0, "original_max_position_embeddings": 512}
OPTIONS = YARN | {"attention_factor": 1.3, "beta_fast": 8, "beta_slow": 2}
SECTIONS = {"rope_type": "mrope-sectioned", "mrope_section": [5, 2, 1]}
CASES = {
    **{family: (family, YARN) for family in tiny.FAMILIES if family != "qwen3_5_moe_text"},
    **{f"{family}-old": (family, YARN) for family in ("llama", "qwen3_next", "qwen2_5_vl", "qwen3_vl")},
    **{f"{family}-sections": (family, SECTIONS) for family in ("qwen3_5", "qwen2_5_vl", "qwen3_vl")},
    **{f"{family}-wider": (family, YARN | {"partial_rotary_factor": 0.5}) for family in ["qwen3_next"]},
    "qwen3_5-wider": ("qwen3_5", YARN | {"partial_rotary_factor": 0.5, "mrope_section": [6, 5, 5]}),
    "options": ("llama", OPTIONS),
    "untruncated": ("llama", YARN | {"truncate": False}),
    "mscale": ("qwen3_vl", YARN | {"mscale": 2, "mscale_all_dim": 0.5}),
    "plain": ("qwen3", {"rope_type": "jordan", "rope_theta": 300.0}),
}

# Without VLLM_HOST_IP, vLLM opens a socket to a public address to learn its own.
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_USE_CPU_ENGINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


def run(engine, program, *arguments, **variables):
    """Run a program in `.venv-ENGINE/bin` and return its output."""
    environment = os.environ | ENVIRONMENT | {"PYTHONPATH": ""} | variables
    command = [ROOT / f".venv-{engine}" / "bin" / program, *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace", check=False)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout + result.stderr


def run_reader(engine, reader, directory):
    """Run a script in readers/ on `directory` with vLLM's plugins disabled, and return its JSON output."""
    output_path = directory.with_name(f"{directory.name}-{reader}.json")
    run(engine, "python", Path(__file__).with_name("readers") / f"{reader}.py", directory, output_path, VLLM_PLUGINS="")
    return json.loads(output_path.read_text())


def rewrite_as_transformers_4(directory):
    """Rewrite config.json as Transformers 4 saved it. Qwen2.5-VL's has its settings at both levels."""
    config = json.loads((directory / "config.json").read_text())
    text = config.get("text_config", config)
    scaling = text.pop("rope_parameters")
    text |= {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in scaling}
    text["rope_scaling"] = scaling | {"type": "default"} if "mrope_section" in scaling else None
    if config["model_type"] == "qwen2_5_vl":
        config |= {key: text[key] for key in ("rope_theta", "rope_scaling", "max_position_embeddings")}
    (directory / "config.json").write_text(json.dumps(config))


def assert_table_matches(name, actual):
    """`actual`: the length that an engine allows, its sections, and its cosines and sines at position 1."""
    family, rope = CASES[name]
    description = hf_rope_ext.describe(tiny.checkpoint(family), rope)
    assert actual["length"] == description.max_positions
    assert actual["sections"] == description.settings.get("mrope_section")
    assert not count_mismatched_pairs(name, actual["row"])


def count_mismatched_pairs(name, row):
    family, rope = CASES[name]
    description = hf_rope_ext.describe(tiny.checkpoint(family), rope)
    angles = torch.tensor([torch.pi * 2 / pair.wavelength for pair in description.planes])
    expected = description.attention_factor * torch.stack([angles.cos(), angles.sin()])
    return int((~torch.tensor(row).view(2, -1).isclose(expected, rtol=1e-5, atol=0)).any(0).sum())
