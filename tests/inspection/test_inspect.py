import importlib.metadata
import json
import math

import huggingface_hub.constants
import pytest
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForCausalLM

import hf_rope_ext
from hf_rope_ext.conversion import Source
from hf_rope_ext.evaluation.models import Candidate
from hf_rope_ext.inspection.weights import get_weight_bytes
from hf_rope_ext.plots.envelope import compute_decay_curves
from tests import tiny
from tests.cli.commands import QWEN_27B, create_lora_model, run_cli, run_cli_error, run_cli_json, run_python, save_model


def test_help_imports_no_torch():
    result = run_python("-X", "importtime", "-m", "hf_rope_ext", "--help")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "typer" in imported
    assert not imported & {"torch", "transformers", "matplotlib", "numpy"}
    assert all(name in result.stdout for name in ("inspect", "convert", "export", "eval", "run"))


def test_version_option_prints_package_version():
    assert run_cli("--version") == f"hf-rope-ext {importlib.metadata.version('hf-rope-ext')}\n"


def test_length_beyond_native_gets_working_recommendations(tmp_path):
    assert run_cli_json("inspect", QWEN_27B, "--length", "256k")["notes"] == []
    no_tuning_advice, tuning_advice, eval_advice = run_cli("inspect", QWEN_27B, "--length", "600k").splitlines()[-3:]
    assert no_tuning_advice.endswith("no tuning: --rope self_extend")
    assert "depends on the model" in eval_advice and eval_advice.endswith(" --text PATH")
    assert tuning_advice.endswith("""to export: --rope '{"rope_type": "yarn-1M", "factor": 3}'""")
    untested_warning = run_cli("inspect", QWEN_27B, "--length", "8M").splitlines()[-3]
    assert "untested: it is 32.0 times" in untested_warning and "1,048,576" not in untested_warning

    tuned = save_model(tiny.tune(tiny.load("llama", tiny.JORDAN)), tmp_path / "tuned")
    advice = run_cli_json("inspect", tuned, "--length", 100)["notes"][-1]
    assert "no tuning" not in advice
    run_cli("convert", tuned, tmp_path / "longer", "--rope", advice.split("'")[1])
    assert "covers it" in run_cli("inspect", tmp_path / "longer", "--length", 100)


def test_27b_yarn_report_matches_formula():
    actual = run_cli_json("inspect", QWEN_27B, "--rope", "yarn-1M")
    assert (actual["layers"], actual["rotating_layers"]) == (64, list(range(3, 64, 4)))
    assert (actual["rotary_dim"], actual["head_dim"]) == (64, 256)
    planes = actual["planes"]
    assert [plane["axis"] for plane in planes] == (["time", "height", "width"] * 11)[:32]
    # YaRN keeps pairs with at least 32 cycles in the native length, and interpolates those with less than one.
    low, high = (32 * math.log(262144 / (math.tau * cycles)) / math.log(1e7) for cycles in (32, 1))
    kept, interpolated = math.floor(low) + 1, 32 - math.ceil(high)
    effects = ["kept"] * kept + ["blended"] * (32 - kept - interpolated) + ["interpolated"] * interpolated
    assert [plane["effect"] for plane in planes] == effects
    assert planes[-1]["wavelength"] == pytest.approx(4 * math.tau * 1e7 ** (31 / 32))
    memory = {row["tokens"]: row["kv_cache"] for row in actual["memory"]}
    assert (memory[262144], memory[1 << 20]) == (16 << 30, 64 << 30)


def test_text_report_lists_layers_dims_and_memory():
    text = run_cli("inspect", tiny.checkpoint("qwen3_5"), "--length", 1 << 30)
    assert all(part in text for part in ("2 of 3 rotate", "16 of 64 rotate", "[3, 3, 2]", "height", "2,048.000"))


@pytest.mark.parametrize("adapter", [False, True])
def test_plot_shows_learned_decay_and_shear(tmp_path, adapter):
    model = create_lora_model(tiny.STABILIZED, tiny.HYBRID) if adapter else tiny.tune(tiny.load(rope=tiny.STABILIZED))
    source = Source(save_model(model, tmp_path / "model"))
    actual = compute_decay_curves(source.load_config(), [1, 2], source.offsets)
    gamma, eta = (entry.double() for entry in hf_rope_ext.jordan_values(model)[2])
    assert actual.learned and actual.distances[-1] == tiny.NATIVE
    damping = torch.exp(-gamma * tiny.NATIVE)
    torch.testing.assert_close(actual.damping[1, -1], damping.mean())
    torch.testing.assert_close(actual.shear[1, -1], (eta.abs() * damping).mean() * tiny.NATIVE / (1 + tiny.NATIVE / 16))

    run_cli("inspect", source.name, "--plot", tmp_path / "new" / "plot.svg")
    assert "Learned damping and shear" in (tmp_path / "new" / "plot.svg").read_text(encoding="utf-8")
    assert "base_rope_type" in run_cli_error("inspect", source.name, "--rope", "yarn-1M")


def test_upstream_model_is_plotted_without_weights(tmp_path):
    tiny.config("llama").save_pretrained(tmp_path)
    run_cli("inspect", tmp_path, "--plot", tmp_path / "plot.png")
    with Image.open(tmp_path / "plot.png") as image:
        assert image.convert("L").getextrema() == (0, 255)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["--rope", '{"rope_type": '], "not valid JSON"),
        (["--rope", "[1]"], "not a non-empty JSON object"),
        (["--rope", "jordn"], "Did you mean 'jordan'"),
        (["--rope", "nonsense"], "nonsense"),
        (["--rope", {"rope_type": "yarn-1M", "factr": 4}], "Did you mean 'factor'"),
        (["--length", "0"], "at least 1"),
        (["--length", "9" * 400], "more than 2,147,483,648"),
        (["--rope", "[" * 100_000], "nested too deeply"),
        (["--plot", "plot.txt"], ".png"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_invalid_option_prints_one_error_line(arguments, reason):
    assert reason in run_cli_error("inspect", tiny.checkpoint("llama"), *arguments)


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("notes.txt", "", "not a directory with a config.json"),
        ("config.json", "{", "not a valid JSON"),
        ("config.json", "[]", "not contain a JSON object"),
        ("config.json", '{"model_type": "llama", "hidden_size": "wide"}', "hidden_size"),
        ("config.json", '{"model_type": "llama", "hidden_act": "SILU"}', "SILU"),
        ("config.json", '{"model_type": "gpt2"}', "'gpt2' family"),
        pytest.param("config.json", '{"a": ' * 100_000, "nested too deeply", id="deep"),
        ("adapter_config.json", '{"peft_type": null}', "Error"),
        ("adapter_config.json", "{", "is invalid: JSONDecodeError"),
        ("adapter_config.json", '{"peft_type": "LORA"}', "names no base model"),
        ("adapter_config.json", '{"peft_type": "LORA", "base_model_name_or_path": "./moved/away/x"}', "base model"),
    ],
)
def test_invalid_model_directory_prints_one_error_line(tmp_path, name, content, reason):
    (tmp_path / name).write_text(content, encoding="utf-8")
    assert reason in run_cli_error("inspect", tmp_path)


@pytest.mark.parametrize("name", ["./missing", "runs/missing", ""])
def test_missing_path_prints_one_error_line(name, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert f"{name!r} is not an existing path" in run_cli_error("inspect", name)


@pytest.mark.parametrize("rope", [{"factor": 4}, {"gamma": 0.1}], ids=str)
def test_keys_ignored_by_default_rope_are_rejected(rope):
    assert f"would ignore {min(rope)}" in run_cli_error("inspect", tiny.checkpoint("llama"), "--rope", rope)


@pytest.mark.parametrize("family", ["gemma3_text", "olmo3"])
def test_family_with_per_layer_type_rope_gets_recommendation(family):
    assert "--rope self_extend" in run_cli("inspect", tiny.checkpoint(family), "--length", 4 * tiny.NATIVE)


YARN_4 = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 16}
QWEN3 = {"max_position_embeddings": 40_960, "rope_parameters": {"rope_theta": 1e6}}


@pytest.mark.parametrize(
    ("changes", "rope", "expected"),
    [
        ({}, None, "64 tokens, from the checkpoint's max_position_embeddings"),
        ({}, tiny.BARE_YARN, "64 tokens, from the checkpoint's max_position_embeddings"),
        ({}, tiny.CHUNKED, "16 tokens, from the settings"),
        ({"original_max_position_embeddings": 32}, tiny.YARN, "32 tokens, from the checkpoint's original_max"),
        (QWEN3, None, "32,768 tokens, from the model card, though the config says 40,960"),
        (QWEN3, {"rope_type": "dual_chunk"}, "32,768 tokens, from the model card"),
        ({"rope_parameters": YARN_4}, None, "64 tokens, from its YaRN, 4 ×"),
        ({"rope_parameters": YARN_4}, tiny.BARE_YARN, "64 tokens, from its YaRN, 4 ×"),
    ],
)
def test_description_reports_native_length_source(changes, rope, expected):
    assert f"native length     {expected}" in str(hf_rope_ext.describe(tiny.config("qwen3", **changes), rope))


def test_recommended_factor_for_yarn_checkpoint_uses_unscaled_length(tmp_path):
    tiny.config("llama", rope_parameters=dict(YARN_4)).save_pretrained(tmp_path)
    assert run_cli_json("inspect", tmp_path, "--length", 64)["notes"] == []
    advice = run_cli_json("inspect", tmp_path, "--length", 256)["notes"][0]
    assert "--rope self_extend" in advice and '"factor": 16}' in advice


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [1.0 + p for p in range(8)]}


@pytest.mark.parametrize(("family", "rope"), [("phi3", LONGROPE), ("llama", {"rope_type": "dynamic", "factor": 2.0})])
def test_length_dependent_types_match_upstream_at_max_length(family, rope, tmp_path):
    rope_parameters = tiny.config(family).rope_parameters | rope
    config = tiny.config(family, rope_parameters=rope_parameters, original_max_position_embeddings=16)
    config.save_pretrained(tmp_path)
    actual, model = run_cli_json("inspect", tmp_path, "--length", "1k"), AutoModelForCausalLM.from_config(config)
    tiny.logits(model, tiny.tokens(1, tiny.NATIVE))
    rotary = model.model.rotary_emb
    assert [plane["wavelength"] for plane in actual["planes"]] == pytest.approx((math.tau / rotary.inv_freq).tolist())
    assert (actual["attention_factor"], actual["native_length"]) == (
        pytest.approx(rotary.attention_scaling),
        tiny.NATIVE,
    )
    assert f"checkpoint has '{rope['rope_type']}' scaling" in run_cli_error("inspect", tmp_path, "--rope", "dual_chunk")


def build_compressed_config(ignore, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ignore}


# Weight counts of the tiny models' two layers. Llama's rows have 64 weights, except down_proj's, which have 32.
ATTENTION, MLP, HEAD = 2 * 64 * (64 + 32 + 32 + 64), 2 * 3 * 64 * 32, 64 * tiny.VOCAB
ROWS, EXPERTS = 2 * (64 + 32 + 32 + 64 + 32 + 32 + 64), 2 * 2 * 3 * 64 * 16
ALL_LINEAR, BNB = ATTENTION + MLP, {"quant_method": "bitsandbytes"}


@pytest.mark.parametrize(
    ("family", "quantization", "count", "size"),
    [
        ("llama", BNB | {"load_in_4bit": True}, ALL_LINEAR, ALL_LINEAR / 2 + 4 * ALL_LINEAR / 64),
        ("llama", BNB | {"load_in_8bit": True}, ALL_LINEAR, ALL_LINEAR + 4 * ROWS),
        ("llama", BNB | {"load_in_4bit": True, "llm_int8_skip_modules": ["mlp"]}, ATTENTION + HEAD, 17280),
        ("qwen3_moe", BNB | {"load_in_4bit": True}, ATTENTION, ATTENTION / 2 + 4 * ATTENTION / 64),
        ("qwen3_moe", {"quant_method": "fp8", "weight_block_size": [16, 16]}, ATTENTION + EXPERTS, 37440),
        ("llama", {"quant_method": "gptq", "bits": 4, "group_size": 32, "dynamic": {"-:.*attn.*": {}}}, MLP, 7104),
        ("llama", {"quant_method": "awq", "group_size": 32, "modules_to_not_convert": ["self_attn"]}, MLP, 7104),
        ("llama", build_compressed_config(["lm_head", "re:.*mlp"], num_bits=4, group_size=32), ATTENTION, 13824),
        (
            "llama",
            build_compressed_config(["lm_head"], num_bits=8, strategy="channel"),
            ALL_LINEAR,
            ALL_LINEAR + 2 * ROWS,
        ),
        (
            "gpt_oss",
            {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
            3 * EXPERTS,
            19584,
        ),
        ("llama", {"quant_method": "unheard-of"}, 0, 0),
    ],
)
def test_quantized_weight_bytes_match_storage_format(family, quantization, count, size):
    """`count` fp32 weights are replaced by `size` bytes."""
    actual = hf_rope_ext.describe(tiny.config(family, quantization_config=quantization))
    assert actual.weight_bytes == 4 * (tiny.load(family).num_parameters() - count) + size
    assert bool(actual.notes) == (count == 0)


def test_27b_weight_bytes_by_bit_width(tmp_path):
    nf4 = BNB | {"load_in_4bit": True, "bnb_4bit_use_double_quant": True}
    config_json = json.loads((QWEN_27B / "config.json").read_text()) | {"quantization_config": nf4}
    (tmp_path / "config.json").write_text(json.dumps(config_json))
    assert round(run_cli_json("inspect", tmp_path)["weight_bytes"] / 2**30) == 17
    config = AutoConfig.from_pretrained(tmp_path)
    assert [round(get_weight_bytes(config, torch.bfloat16, bits) / 2**30) for bits in (16, 8, 4)] == [51, 28, 17]


def test_eval_memory_check_accepts_27b_in_4_bits(tmp_path, monkeypatch):
    monkeypatch.setattr("hf_rope_ext.evaluation.models.get_max_memory", lambda: {"cpu": 24 << 30})
    config_json = json.loads((QWEN_27B / "config.json").read_text()) | {
        "quantization_config": BNB | {"load_in_4bit": True}
    }
    (tmp_path / "config.json").write_text(json.dumps(config_json))
    Candidate(str(tmp_path), "dual_chunk", "cpu", "bfloat16").check_fits(32768)
    with pytest.raises(MemoryError, match=r"51\.\d GiB of weights"):
        Candidate(str(QWEN_27B), "dual_chunk", "cpu", "bfloat16").check_fits(32768)
