import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, load_peft_weights, set_peft_model_state_dict
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from hf_rope_ext.config.fields import get_settings
from hf_rope_ext.conversion import Source
from hf_rope_ext.conversion.upstream import check_upstream_matches
from tests import tiny
from tests.cli.commands import (
    create_lora_model,
    edit_config,
    read_directory,
    run_cli,
    run_cli_error,
    run_cli_json,
    run_python,
    save_model,
)
from tests.formula import stock_config
from tests.measures import error

SECTIONS = {"rope_type": "mrope-sectioned", "mrope_section": [5, 2, 1]}
CASES = {
    **{family: (family, tiny.YARN) for family in ("llama", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe")},
    **{f"{family}-sections": (family, SECTIONS) for family in ("qwen3_5", "qwen2_5_vl", "qwen3_vl")},
    "wider": ("qwen3_next", tiny.YARN | {"partial_rotary_factor": 0.5, "rope_theta": 500, "beta_fast": 4}),
    "linear": ("qwen3_vl", SECTIONS | {"base_rope_type": "linear", "factor": 2}),
}


def load_lora_without_jordan(adapter):
    """Return an upstream LoRA model with the adapter's matrices."""
    model = create_lora_model(None)
    set_peft_model_state_dict(model, {k: v for k, v in load_peft_weights(adapter, "cpu").items() if "lora_" in k})
    return model


@pytest.fixture(scope="module")
def upstream_run(tmp_path_factory):
    """Return the output root, each case's logits with the plugin, and the stdout of a subprocess without it."""
    root, expected = tmp_path_factory.mktemp("export"), {}

    def record_expected_logits(name, model):
        inputs = tiny.image_inputs() if hasattr(model.config, "vision_config") else {"input_ids": tiny.tokens()}
        save_file(inputs, root / f"{name}.inputs")
        expected[name] = tiny.logits(model, **inputs)
        return model

    for name, (family, rope) in CASES.items():
        model = record_expected_logits(f"exported-{name}", tiny.load(family, rope))
        run_cli("export", save_model(model, root / name), root / f"exported-{name}")
    run_cli(
        "export",
        save_model(record_expected_logits("exported-adapter", create_lora_model(tiny.YARN)), root / "adapter"),
        root / "exported-adapter",
    )

    model = create_lora_model(tiny.YARN, "qwen3_5")
    run_cli(
        "export",
        save_model(record_expected_logits("exported-merged", model), root / "to-merge"),
        root / "exported-merged",
        "--merge",
    )
    run_cli("export", tiny.checkpoint("llama"), root / "exported-length", "--rope", "yarn-1M", "--length", 200)
    record_expected_logits("exported-length", tiny.load("llama", {"rope_type": "yarn-1M", "factor": 4}))

    # Exports of Jordan models.
    untuned = save_model(tiny.load("llama", {"rope_type": "jordan"}), root / "plain")
    run_cli("export", untuned, root / "exported-untuned")
    record_expected_logits("exported-untuned", tiny.load("llama"))
    adapter = save_model(create_lora_model(tiny.JORDAN), root / "jordan")
    for name, options in ("dropped", []), ("dropped-merged", ["--merge"]):
        run_cli("export", adapter, root / f"exported-{name}", "--drop-jordan", *options)
        record_expected_logits(f"exported-{name}", load_lora_without_jordan(adapter))

    # Shards with initial γ and η, plus remote code. The export must contain neither.
    untuned = save_model(tiny.load("qwen3_5", {"rope_type": "jordan"}), root / "untuned", max_shard_size="100KB")
    run_cli("convert", untuned, root / "shimmed", "--rope", tiny.YARN, "--remote-code")
    run_cli("export", root / "shimmed", root / "exported-shards")
    record_expected_logits("exported-shards", tiny.load("qwen3_5", tiny.YARN))

    tuned = save_model(record_expected_logits("remote", tiny.tune(tiny.load("qwen3_5", tiny.JORDAN))), root / "tuned")
    run_cli("convert", tuned, root / "remote", "--rope", "jordan", "--remote-code")
    script = Path(__file__).with_name("upstream_process.py")
    result = run_python(script, root, environment={"HF_MODULES_CACHE": str(root / "modules")})
    assert result.returncode == 0, result.stderr
    return root, expected, result.stdout


@pytest.mark.parametrize(
    "name", [*CASES, "adapter", "merged", "length", "untuned", "dropped", "dropped-merged", "shards"]
)
def test_exported_model_gives_same_logits_without_plugin(upstream_run, name):
    root, expected, _ = upstream_run
    name = f"exported-{name}"
    # Upstream multiplies position by frequency in fp32, and sums in a different order.
    torch.testing.assert_close(load_file(root / "logits")[name], expected[name], atol=1e-4, rtol=0)
    for file, content in read_directory(root / name).items():
        assert not file.endswith(".py")
        assert not any(word in (content or b"") for word in (b"rope_ext", b"rope-ext", b".jordan.")), file


def test_remote_code_imports_plugin_and_survives_save(upstream_run):
    root, expected, output = upstream_run
    assert "Without trust_remote_code: 'jordan'" in output
    torch.testing.assert_close(load_file(root / "logits")["remote"], expected["remote"])
    resaved_files = read_directory(root / "remote-again")
    assert json.loads(resaved_files["config.json"])["auto_map"] == {
        "AutoConfig": "configuration_rope_ext.Qwen3_5Config"
    }
    assert resaved_files["configuration_rope_ext.py"] == read_directory(root / "remote")["configuration_rope_ext.py"]


@pytest.mark.parametrize(
    ("family", "rope", "reason"),
    [
        ("llama", tiny.JORDAN, "damping and shear"),
        ("qwen3_5", tiny.STABILIZED, "damping and shear"),
        ("qwen3_5", tiny.YARN | {"per_request": True}, "one factor for all requests"),
        ("qwen3_5", SECTIONS | {"base_rope_type": "yarn-1M", "per_request": True}, "one factor for all requests"),
        ("llama", tiny.BARE_YARN, "--length"),
        ("llama", {"rope_type": "dual_chunk"}, "vLLM plugin"),
        ("llama", {"rope_type": "jordan", "alibi": True}, "Cannot export alibi"),
        ("llama", {"rope_type": "jordan", "tie_frequencies": True}, "Cannot export tie_frequencies"),
        ("qwen3_5", tiny.SECTIONED, "always lays its sections out interleaved"),
        ("qwen2_5_vl", SECTIONS | {"mrope_interleaved": True}, "contiguously"),
        ("llama", SECTIONS, "stock llama ignores it"),
        ("qwen3_next", tiny.YARN | {"mrope_section": [5, 2, 1]}, "stock qwen3_next ignores it"),
        ("qwen3", tiny.YARN | {"partial_rotary_factor": 0.5}, "always rotates the whole head"),
        ("llama", {"rope_type": "default"}, "nothing to export"),
    ],
)
def test_export_rejects_settings_without_upstream_equivalent(tmp_path, family, rope, reason):
    assert reason in run_cli_error("export", tiny.checkpoint(family), tmp_path / "out", "--rope", rope)
    assert not read_directory(tmp_path)


def test_export_rejects_inapplicable_options(source, tmp_path):
    arguments = "export", source, tmp_path / "out", "--rope"
    assert "nothing to drop" in run_cli_error(*arguments, tiny.YARN, "--drop-jordan")
    assert "per_request is not set" in run_cli_error(*arguments, tiny.YARN, "--length", "1k")
    assert "up to 1,048,576" in run_cli_error(*arguments, "yarn-1M", "--length", "2M")
    tuned = save_model(tiny.tune(tiny.load("llama", {"rope_type": "jordan"})), tmp_path / "tuned")
    assert "learned γ and η" in run_cli_error("export", tuned, tmp_path / "out")


@pytest.mark.parametrize(("length", "factor"), [(1, None), (64, None), (65, 2), (256, 4), (257, 8)])
def test_length_selects_per_request_factor(source, tmp_path, length, factor):
    written = run_cli_json("export", source, tmp_path / "out", "--rope", "yarn-1M", "--length", length)
    assert written["rope_parameters"].get("factor") == factor
    assert written["max_position_embeddings"] == tiny.NATIVE * (factor or 1)


LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8}


@pytest.mark.parametrize("saved_scaling", [{"rope_type": "linear"}, LLAMA3], ids=tiny.name_of)
def test_export_rejects_yarn_on_top_of_saved_scaling(source, tmp_path, saved_scaling):
    edit_config(source, rope_parameters=saved_scaling | {"factor": 2.0, "rope_theta": 100.0})
    arguments = "export", source, tmp_path / "out", "--rope", "yarn-1M", "--length"
    assert f"on top of the checkpoint's {saved_scaling['rope_type']}" in run_cli_error(*arguments, 128)
    assert run_cli_json(*arguments, 64)["rope_parameters"] == saved_scaling | {"factor": 2.0, "rope_theta": 100.0}


@pytest.mark.parametrize(
    "change", [{"mrope_section": [3, 3, 2]}, {"partial_rotary_factor": 0.5}, {"factor": 2.0}, {"attention_factor": 1.1}]
)
def test_upstream_check_detects_mismatched_config(tmp_path, change):
    rope, source = SECTIONS | {"base_rope_type": "yarn-1M", "factor": 4}, tiny.checkpoint(tiny.HYBRID)
    run_cli("export", source, tmp_path, "--rope", rope)
    settings, upstream = get_settings(Source(source).load_config(rope)), AutoConfig.from_pretrained(tmp_path)
    check_upstream_matches(upstream, settings)
    upstream.rope_parameters.update(change)
    upstream.partial_rotary_factor = upstream.rope_parameters["partial_rotary_factor"]
    with pytest.raises(ValueError, match="computes other angles"):
        check_upstream_matches(upstream, settings)


@pytest.mark.parametrize("keys", [{"attention_factor": 1.5}, {"mscale": 2.0, "mscale_all_dim": 0.5}], ids=str)
def test_export_writes_attn_factor_for_other_engines(tmp_path, keys):
    rope = {"rope_type": "yarn-1M", "factor": 4.0} | keys
    written = run_cli_json("export", tiny.checkpoint("llama"), tmp_path, "--rope", rope)
    upstream = tiny.load("llama", config=stock_config("llama", rope | {"rope_type": "yarn"}))
    flag = " ".join(written["notes"]).partition("llama.rope.scaling.attn_factor=float:")[2].split()[0]
    for ratio in written["rope_parameters"]["attn_factor"], float(flag):
        # SGLang and llama.cpp multiply YaRN's default attention factor by this ratio.
        assert ratio * (1 + 0.1 * math.log(4)) == pytest.approx(upstream.model.rotary_emb.attention_scaling)


YARN_4 = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": tiny.NATIVE}


def export_and_read_config(source, output_directory):
    notes = run_cli_json("export", source, output_directory, "--rope", {"rope_type": "yarn-1M", "factor": 4})["notes"]
    return json.loads((output_directory / "config.json").read_text()), " ".join(notes)


def test_transformers_4_config_keeps_format_and_unknown_keys(source, tmp_path):
    scaling = {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": tiny.NATIVE, "attn_factor": 0.9}
    before = edit_config(source, rope_parameters=None, rope_theta=500, rope_scaling=scaling, mine={"é": [1]})
    after, notes = export_and_read_config(source, tmp_path / "out")
    assert after == before | {"rope_scaling": scaling | YARN_4, "max_position_embeddings": 4 * tiny.NATIVE}
    assert "attn_factor=0.9" in notes
    assert "attn_factor" in run_cli("convert", source, tmp_path / "converted", "--rope", "jordan")


@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_transformers_5_config_gains_transformers_4_keys(tmp_path, family):
    after, _ = export_and_read_config(tiny.checkpoint(family), tmp_path)
    assert (after["rope_theta"], after["rope_scaling"]) == (tiny.THETA, YARN_4)
    assert after.get("rope_parameters") == (YARN_4 | {"rope_theta": tiny.THETA} if family == "llama" else None)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5"])
def test_export_rewrites_top_level_settings_of_vision_language_config(tmp_path, family):
    source, rope = shutil.copytree(tiny.checkpoint(family), tmp_path / "source"), {"rope_type": "yarn-1M", "factor": 4}
    if family == "qwen2_5_vl":  # flat, as on the Hub
        text_config = edit_config(source)["text_config"] | {"model_type": family, "rope_parameters": None}
        scaling = {"type": "mrope", "mrope_section": [2, 3, 3]}
        edit_config(source, **text_config, text_config=None, rope_theta=tiny.THETA, rope_scaling=scaling)
    else:
        edit_config(source, rope_scaling=rope | {"original_max_position_embeddings": tiny.NATIVE})
    assert "yarn-1M" not in str(export_and_read_config(source, tmp_path / "out")[0])
    actual = tiny.logits(tiny.auto_class(family).from_pretrained(tmp_path / "out"), **tiny.image_inputs())
    torch.testing.assert_close(actual, tiny.logits(tiny.load(family, rope), **tiny.image_inputs()), atol=1e-4, rtol=0)


def test_export_removes_dual_chunk_attention_config(source, tmp_path):
    edit_config(source, dual_chunk_attention_config={"chunk_size": 48, "local_size": 8})
    after, notes = export_and_read_config(source, tmp_path / "out")
    assert "dual_chunk_attention_config" not in after and "dual_chunk_attention_config was removed" in notes


@pytest.mark.parametrize(("limit", "expected"), [(64, 256), (128, 256), (32, 32), (1000, 1000)])
def test_export_raises_tokenizer_length_limit(tmp_path, limit, expected):
    tokenizer = tiny.tokenizer()
    tokenizer.model_max_length = limit
    tokenizer.save_pretrained(save_model(tiny.load("llama", {"rope_type": "yarn-1M", "factor": 4}), tmp_path / "model"))
    run_cli("export", tmp_path / "model", tmp_path / "out")
    assert len(AutoTokenizer.from_pretrained(tmp_path / "out").encode("a" * 2000, truncation=True)) == expected


def test_adapter_exported_with_drop_jordan_loads(tmp_path):
    run_cli(
        "export",
        save_model(create_lora_model(tiny.STABILIZED), tmp_path / "adapter"),
        tmp_path / "out",
        "--drop-jordan",
    )
    model = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out" / "adapter")
    assert not model.peft_config["default"].modules_to_save


@pytest.mark.parametrize("merge", [[], ["--merge"]])
def test_dual_chunk_adapter_exports_at_native_length(tmp_path, merge):
    model, output_directory = create_lora_model({"rope_type": "dual_chunk"}), tmp_path / "out"
    source = save_model(model, tmp_path / "adapter")
    advice = run_cli_error("export", source, output_directory, *merge)
    assert "--rope stock" in advice and "another model" in advice
    written = run_cli_json("export", source, output_directory, "--rope", "stock", *merge)
    assert (written["rope_parameters"]["rope_type"], written["max_position_embeddings"]) == ("default", tiny.NATIVE)
    exported = AutoModelForCausalLM.from_pretrained(written["adapter"] or output_directory)
    assert error(tiny.logits(exported), tiny.logits(model)) < 2e-5
    assert "tuned under other settings" in run_cli("export", source, tmp_path / "yarn", "--rope", tiny.YARN, *merge)
