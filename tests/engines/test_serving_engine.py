"""The plugin in vLLM's engine, without the HTTP server: every family, and every option that is supported or rejected.

0.32 is a build for the CPU. 0.36 is the official CUDA wheel, as readers/vllm_on_cpu.py runs it.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoTokenizer

from tests import tiny
from tests.engines import serving
from tests.engines.exports import ROOT, SMOL, run
from tests.engines.serving import CHUNKED, JORDAN, NATIVE, SECTIONED, STABILIZED, YARN, load_model, save_checkpoint

# vLLM's DeltaNet needs bf16 on the CPU. Without those layers, a hybrid's attention can be checked in fp32.
NO_DELTANET = {"layer_types": ["full_attention"] * 3}
DUAL_CHUNK_CONFIG = {
    "dual_chunk_attention_config": {"chunk_size": 40, "local_size": 8, "original_max_position_embeddings": 48}
}
LLAMA3 = {"base_rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
MODELS = {
    "llama-jordan": ("llama", JORDAN | LLAMA3 | {"original_max_position_embeddings": 64}, {}),
    "llama-tied-alibi": ("llama", STABILIZED | {"tie_frequencies": True, "alibi": True, "learn": ["eta"]}, {}),
    "llama-sectioned": (
        "llama",
        {"rope_type": "mrope-sectioned", "rope_theta": 50.0, "partial_rotary_factor": 0.5},
        {},
    ),
    "qwen2-chunks": ("qwen2", {"rope_type": "dual_chunk"}, DUAL_CHUNK_CONFIG),
    "qwen2-window": ("qwen2", YARN, {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 0}),
    "qwen3-yarn": ("qwen3", YARN, {}),
    "qwen3-jordan-yarn": ("qwen3", STABILIZED | {"base_rope_type": "yarn-1M", "factor": 4}, {}),
    "qwen3_moe-jordan": ("qwen3_moe", JORDAN, {}),
    "hybrid-chunks": ("qwen3_5_text", CHUNKED, {}),
    "hybrid-groups": ("qwen3_5_text", {"rope_type": "self_extend", "original_max_position_embeddings": 48}, {}),
    "hybrid-yarn": ("qwen3_5", YARN, {}),
    "hybrid_moe-jordan": ("qwen3_5_moe", STABILIZED, {}),
    "hybrid_moe_text-jordan": ("qwen3_5_moe_text", JORDAN, {}),
    "next-jordan": ("qwen3_next", JORDAN, {}),
    "image-jordan": ("qwen3_5", JORDAN, NO_DELTANET),
    "image-sectioned": ("qwen3_5", SECTIONED, NO_DELTANET),
    "image-yarn": ("qwen3_5", YARN, NO_DELTANET),
    "image-chunks": ("qwen3_5", {"rope_type": "dual_chunk", "chunk_size": 12, "rope_theta": 50.0}, NO_DELTANET),
}
# name: the family, its type, vLLM's options, and what the error must say.
REJECTION_CASES = {
    "back-end": ("llama", YARN, {"model_impl": "transformers"}, "in TransformersForCausalLM"),
    "architecture": ("qwen3_vl", YARN, {}, "in Qwen3VLForConditionalGeneration"),
    "pooling": ("llama", JORDAN, {"runner": "pooling"}, "as a pooling model"),
    "length": ("llama", YARN, {"max_model_len": 4 * NATIVE + 1}, "max_position_embeddings is 1,024"),
    "per_request": ("llama", tiny.BARE_YARN, {"max_model_len": NATIVE + 1}, '"yarn-1M", "factor": 2'),
    "pipeline": ("llama", JORDAN, {"pipeline_parallel_size": 2}, "with --pipeline-parallel-size"),
    "cache": ("llama", JORDAN, {"kv_cache_dtype": "fp8"}, "--kv-cache-dtype bfloat16"),
    "window": ("llama", JORDAN, {"hf_overrides": {"sliding_window": 32}}, "--disable-sliding-window"),
    "drafts": (
        "llama",
        YARN,
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
        "with --speculative-config",
    ),
    "dropped": ("llama", JORDAN, {"hf_overrides": {"rope_parameters": YARN}}, "would drop this model's learned"),
    "theta": ("llama", YARN, {"hf_overrides": {"rope_theta": 50.0}}, "Move it into rope_scaling"),
    "positions": ("llama", YARN, {"hf_overrides": {"max_position_embeddings": 2000}}, "use --max-model-len"),
    "no-offsets": ("llama", JORDAN, {"load_format": "dummy"}, "gamma_offset is missing"),
    "long-images": ("qwen3_5", CHUNKED, {"limit_mm_per_prompt": {"image": 1}}, "--max-model-len 48"),
}


def build_job(directory, batches=None, **options):
    first, second = serving.build_prompts()
    batches = batches or [{"prompts": first, "score_prompt": True}, {"prompts": second, "score_prompt": False}]
    options = serving.SMALL_BATCH_OPTIONS | {"model": str(directory), "dtype": "float32"} | options
    if NO_DELTANET.items() <= vars(AutoConfig.from_pretrained(directory).get_text_config()).items():
        options["enable_prefix_caching"] = False  # vLLM's would look for DeltaNet's state
    return {"options": options, "batches": [{"new_tokens": serving.NEW_TOKENS} | batch for batch in batches]}


def build_model_job(name, directory):
    family, rope, changes = MODELS[name]
    model_directory = save_checkpoint(directory, family, rope, **changes)
    options = {} if rope["rope_type"] not in ("yarn-1M", "mrope-sectioned") else {"enforce_eager": True}
    if name.startswith("image"):
        text = serving.build_prompts()[0]
        image_prompts = [[*before, tiny.VISION_START, tiny.IMAGE, tiny.VISION_END, *text[3]] for before in text[1:3]]
        batch = {"prompts": image_prompts, "score_prompt": True, "image": serving.save_image(directory / "picture.png")}
        return build_job(model_directory, [batch], **options | {"max_num_batched_tokens": 80})
    return build_job(
        model_directory, dtype="bfloat16" if family in tiny.HYBRIDS and not changes else "float32", **options
    )


def save_adapter(directory, base, rope):
    config = LoraConfig(r=8, target_modules=["q_proj", "k_proj"], task_type="CAUSAL_LM")
    tiny.tune(get_peft_model(load_model(base, **{"rope_scaling": rope} if rope else {}), config)).save_pretrained(
        directory
    )
    return str(directory)


def build_lora_job(directory, served_rope):
    upstream = serving.save_upstream_checkpoint(directory / "upstream", "llama")
    ropes = {"tuned": JORDAN, "yarn": YARN} | ({"fixed": JORDAN | {"learn": []}} if served_rope else {"plain": None})
    options = {"enable_lora": True, "enforce_eager": True}
    options |= {"hf_overrides": {"rope_scaling": served_rope}} if served_rope else {}
    adapters = {name: save_adapter(directory / name, upstream, ropes[name]) for name in ropes}
    # vLLM's CPU LoRA fails on prompt_logprobs.
    batches = [{"prompts": each, "score_prompt": False} for each in serving.build_prompts()]
    return build_job(upstream, batches, **options) | {"adapters": adapters}


def build_quantized_job(directory):
    """Each projection as int8 with per-row scales, and the same weights in floating point as `exact`."""
    model_directory = save_checkpoint(directory, "llama", JORDAN)
    weights, exact = (
        load_file(model_directory / "model.safetensors"),
        shutil.copytree(model_directory, directory / "exact"),
    )
    rounded = dict(weights)
    for key in [key for key in weights if key.endswith("_proj.weight")]:
        scale = weights[key].abs().amax(1, keepdim=True) / 127
        weights |= {key: (weights[key] / scale).round().to(torch.int8), f"{key}_scale": scale}
        rounded[key] = weights[key] * scale
    save_file(weights, model_directory / "model.safetensors"), save_file(rounded, exact / "model.safetensors")
    int8 = {"num_bits": 8, "type": "int", "symmetric": True}
    group = {"targets": ["Linear"], "weights": int8 | {"strategy": "channel"}}
    group["input_activations"] = int8 | {"strategy": "token", "dynamic": True}
    method = {"quant_method": "compressed-tensors", "format": "int-quantized", "ignore": ["lm_head"]}
    config = json.loads((model_directory / "config.json").read_text())
    config["quantization_config"] = method | {"config_groups": {"all": group}}
    (model_directory / "config.json").write_text(json.dumps(config))
    return build_job(model_directory)


def build_format1_job(directory):
    """The current layer sizes, with the config and the unbounded offsets of format 1."""
    model_directory = save_checkpoint(directory, "llama", STABILIZED | {"drift": None})
    config = json.loads((model_directory / "config.json").read_text())
    for each in config["rope_parameters"], config["rope_parameters"]["tuned_with"]:
        del each["drift"], each["drift_length"]
    config["rope_parameters"]["format_version"] = 1
    (model_directory / "config.json").write_text(json.dumps(config))
    return build_job(model_directory)


def build_smol_job(directory):
    rope, tokenizer = {"rope_type": "jordan_stabilized", "gamma": 0.001}, AutoTokenizer.from_pretrained(SMOL)
    for part in tiny.tune(load_model(SMOL, rope_scaling=rope | {"drift": None})), tokenizer:
        part.save_pretrained(directory / "plugin")
    for part in load_model(SMOL, rope_scaling=rope), tokenizer:
        part.save_pretrained(directory / "upstream")
    text = tokenizer((ROOT / "LICENSE").read_text()).input_ids
    batches = [text[:130], text[300:340], text[400:470]], [text[:140], text[:150]]
    return build_job(directory / "plugin", [{"prompts": each, "score_prompt": False} for each in batches])


def build_nested_job(directory):
    model_directory = save_checkpoint(directory, "qwen3_5", tiny.BARE_YARN, **NO_DELTANET)
    override = {"text_config": {"rope_parameters": {"factor": 4}}}
    return build_job(model_directory, enforce_eager=True, max_model_len=None, hf_overrides=override)


JOBS = {
    **{name: lambda directory, name=name: build_model_job(name, directory) for name in MODELS},
    **{
        name: lambda directory, case=case: build_job(save_checkpoint(directory, *case[:2]), **case[2])
        for name, case in REJECTION_CASES.items()
    },
    "compiled": lambda directory: build_job(save_checkpoint(directory, "llama", YARN)),
    "upstream": lambda directory: build_job(
        save_checkpoint(directory, "llama", JORDAN).with_name("upstream"), enforce_eager=True
    ),
    "bare": lambda directory: build_job(
        save_checkpoint(directory, "llama", tiny.BARE_YARN), enforce_eager=True, max_model_len=None
    ),
    "text-only": lambda directory: build_job(save_checkpoint(directory, "qwen3_5", CHUNKED, **NO_DELTANET)),
    "lora": lambda directory: build_lora_job(directory, JORDAN | {"learn": []}),
    "upstream-lora": lambda directory: build_lora_job(directory, None),
    "quantized": build_quantized_job,
    "format1": build_format1_job,
    "smol": build_smol_job,
    "nested": build_nested_job,
}


SKIP_REASONS = {
    ("0.32", "compiled"): "the server's tests do that",
    ("0.32", "smol"): "the server's tests do that",
    ("0.36", "quantized"): "it needs compiled kernels",
}
RELEASE_ERRORS = {("0.36", "llama-sectioned"): "partial_rotary_factor on vLLM's Transformers backend"}


def adapt_job_to_interpreter(spec):
    """No compiled operators, and few steps. The hybrids' kernels take 16 bits, and the interpreter has no bf16."""
    spec["options"]["compilation_config"] = {"custom_ops": ["none"]}
    is_qwen3_5 = AutoConfig.from_pretrained(spec["options"]["model"]).model_type.startswith("qwen3_5")
    if is_qwen3_5 or spec["options"]["dtype"] == "bfloat16":
        spec["options"]["dtype"] = "float16"
    return spec | {"batches": [batch | {"new_tokens": 4} for batch in spec["batches"]]}


@pytest.fixture(scope="module", params=["0.32", "0.36"])
def release(request):
    return request.param


@pytest.fixture(scope="module")
def engines(request, release, tmp_path_factory):
    """One process serves the jobs of all selected tests."""
    root, readers = tmp_path_factory.mktemp("engines"), Path(__file__).with_name("readers")
    cases = [test.callspec.params for test in request.session.items if test.module is request.module]
    names = [
        case["name"] for case in cases if case["release"] == release and (release, case["name"]) not in SKIP_REASONS
    ]
    jobs, command = {name: JOBS[name](root / name) for name in names}, ["vllm", "python"]
    if release == "0.36":
        jobs = {name: adapt_job_to_interpreter(spec) for name, spec in jobs.items()}
        command = ["vllm36", "python", readers / "vllm_on_cpu.py"]
    (root / "jobs.json").write_text(json.dumps(jobs))
    files = readers / "vllm_engines.py", root / "jobs.json", root / "out.json"
    (root / "log").write_text(run(*command, *files, PYTHONPATH=str(ROOT), VLLM_ENABLE_V1_MULTIPROCESSING="0"))
    return root, json.loads((root / "out.json").read_text())


@pytest.fixture
def outcome(engines, release, name):
    root, result = engines
    if reason := SKIP_REASONS.get((release, name)):
        pytest.skip(reason)
    if "error" in result[name] and name not in REJECTION_CASES and (release, name) not in RELEASE_ERRORS:
        pytest.fail(f"{result[name]['error']} See {root / 'log'}.")
    return root / name, result[name]


def assert_parity(result, directory, control_model, **options):
    if result["dtype"] == "float32":
        serving.assert_parity(result["completions"], load_model(directory, **options), control_model, directory)
    else:
        serving.assert_parity_in_16_bits(result["completions"], directory, control_model, result["dtype"], **options)


@pytest.mark.parametrize("name", [*MODELS, "format1", "text-only", "compiled", "smol"])
def test_engine_scores_match_transformers(outcome, release, name):
    directory, result = outcome
    if cause := RELEASE_ERRORS.get((release, name)):
        assert cause in result.get("error", "it ran")
        return
    assert_parity(result, directory / "plugin", load_model(directory / "upstream"))
    assert result["eager"] == (name != "compiled") and result["version"].startswith(release)
    assert result["completions"][-1]["cached"] >= 64 or not result["caching"]


@pytest.mark.parametrize("name", REJECTION_CASES)
def test_unsupported_option_error_names_remedy(outcome, name):
    assert REJECTION_CASES[name][3] in outcome[1].get("error", "it ran")


@pytest.mark.parametrize("name", ["upstream"])
def test_upstream_model_is_unchanged(outcome):
    directory, result = outcome
    serving.assert_parity(result["completions"], load_model(directory / "upstream"), load_model(directory / "plugin"))


@pytest.mark.parametrize("name", ["bare"])
def test_per_request_serves_the_native_length(outcome):
    directory, result = outcome
    assert result["length"] == NATIVE
    serving.assert_parity(
        result["completions"], load_model(directory / "plugin"), load_model(directory / "upstream", rope_scaling=YARN)
    )


@pytest.mark.parametrize("name", ["nested"])
def test_text_config_override_is_merged(outcome):
    directory, result = outcome
    assert result["length"] == 4 * NATIVE
    assert_parity(result, directory / "upstream", load_model(directory / "plugin"), rope_scaling=YARN)


@pytest.mark.parametrize("name", ["quantized"])
def test_quantized_weights_keep_the_encoding(outcome):
    """int8 activations add their own error, so this only distinguishes the encodings."""
    directory, result = outcome
    error, control = (
        (serving.get_served_scores(result["completions"]) - serving.compute_scores(each, result["completions"]))
        .square()
        .mean()
        .sqrt()
        for each in (load_model(directory / "exact"), load_model(directory / "upstream"))
    )
    print(f"RMS difference {error:.1e}, of the control {control:.1e}")
    assert 10 * error < control


@pytest.mark.parametrize("name", ["lora", "upstream-lora"])
def test_adapter_runs_only_with_its_training_settings(outcome, name):
    directory, result = outcome
    assert result["rejected"].keys() == {"tuned", "yarn"}
    assert "--merge" in result["rejected"]["tuned"] and "--hf-overrides" in result["rejected"]["yarn"]
    reference, control_model = (  # by tune's seed, the adapters have the same weights
        PeftModel.from_pretrained(load_model(directory / "upstream"), directory / each)
        for each in ("fixed" if name == "lora" else "plain", "yarn")
    )
    serving.assert_parity(result["completions"], reference, control_model)
