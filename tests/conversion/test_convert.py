import json
from pathlib import Path

import pytest
import torch
from accelerate import init_empty_weights, load_checkpoint_and_dispatch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import hf_rope_ext
from tests import tiny
from tests.checkpoints.test_checkpoints import edit_safetensors
from tests.cli.commands import create_lora_model, read_directory, run_cli, run_cli_error, run_cli_json, save_model
from tests.measures import error

YARN_BASE = {"base_rope_type": "yarn-1M"}


@pytest.mark.parametrize("family", ["qwen3_5", "llama"])
@pytest.mark.parametrize("rope", tiny.ALL_TYPES, ids=tiny.name_of)
def test_converted_model_matches_model_with_override(tmp_path, family, rope):
    before = read_directory(tiny.checkpoint(family))
    written = run_cli_json("convert", tiny.checkpoint(family), tmp_path / "a" / "b", "--rope", rope)
    model, expected = tiny.auto_class(family).from_pretrained(tmp_path / "a" / "b"), tiny.load(family, rope)
    assert torch.equal(tiny.logits(model), tiny.logits(expected))
    assert written["rope_parameters"] == expected.config.get_text_config().rope_parameters
    assert read_directory(tiny.checkpoint(family)) == before
    source_tensors, output_tensors = (
        load_file(Path(directory, "model.safetensors")) for directory in (tiny.checkpoint(family), tmp_path / "a/b")
    )
    assert all(torch.equal(output_tensors.pop(key), value) for key, value in source_tensors.items())
    assert len(output_tensors) == sum(".jordan." in key for key in model.state_dict())


def test_convert_copies_tokenizer_and_skips_training_state(source, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.model_max_length, tokenizer.chat_template = tiny.NATIVE, {"default": "a", "tools": "b"}
    tokenizer.save_pretrained(source)
    (source / "checkpoint-1").mkdir()
    for name in "LICENSE", "model.gguf", "optimizer.pt":
        (source / name).write_text(name)
    written = run_cli_json("convert", source, tmp_path / "out", "--rope", "yarn-1M")
    assert written["left_out"] == ["checkpoint-1", "model.gguf", "optimizer.pt"]
    assert read_directory(tmp_path / "out").keys() == read_directory(source).keys() - set(written["left_out"]) | {
        "README.md"
    }
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (tokenizer.model_max_length, tokenizer.chat_template["tools"]) == (1 << 20, "b")


@pytest.mark.parametrize("adapter", [False, True])
def test_convert_keeps_learned_values_or_rejects_override(tmp_path, adapter):
    model = create_lora_model(tiny.JORDAN) if adapter else tiny.tune(tiny.load("llama", tiny.JORDAN))
    source, output_directory = save_model(model, tmp_path / "tuned"), tmp_path / "out"
    assert "base_rope_type" in run_cli_error("convert", source, output_directory, "--rope", "yarn-1M")
    assert "length_scale" in run_cli_error("convert", source, output_directory, "--rope", {"length_scale": 8})
    assert "number of blocks" in run_cli_error(
        "convert", source, output_directory, "--rope", {"partial_rotary_factor": 0.5}
    )
    run_cli("convert", source, output_directory, "--rope", YARN_BASE)
    loaded = (AutoPeftModelForCausalLM if adapter else AutoModelForCausalLM).from_pretrained(output_directory)
    assert torch.equal(tiny.logits(loaded), tiny.logits(hf_rope_ext.apply(model, YARN_BASE)))


def test_learned_values_are_detected_without_tuned_with(tmp_path):
    source = save_model(tiny.tune(tiny.load("llama", tiny.JORDAN)), tmp_path / "tuned")
    config = json.loads((source / "config.json").read_text())
    del config["rope_parameters"]["tuned_with"]
    (source / "config.json").write_text(json.dumps(config))
    assert "learned" in run_cli_error("convert", source, tmp_path / "out", "--rope", "yarn-1M")
    assert "learned" in run_cli_error("export", source, tmp_path / "out", "--rope", tiny.YARN)


def test_convert_adds_settings_to_upstream_adapter(tmp_path):
    model, output_directory = create_lora_model(None), tmp_path / "out"
    source = save_model(model, tmp_path / "adapter")
    assert '"learn": []' in run_cli_error("convert", source, output_directory, "--rope", "jordan")
    assert "PEFT runs no code" in run_cli_error(
        "convert", source, output_directory, "--rope", "yarn-1M", "--remote-code"
    )
    rope = tiny.JORDAN | {"learn": []}
    run_cli("convert", source, output_directory, "--rope", rope)
    loaded = AutoPeftModelForCausalLM.from_pretrained(output_directory)
    assert torch.equal(tiny.logits(loaded), tiny.logits(hf_rope_ext.apply(model, rope)))


def test_invalid_source_prints_one_error_line(source, tmp_path):
    arguments = "convert", source, tmp_path / "out", "--rope"
    assert "not one of this package's" in run_cli_error(*arguments, "linear")
    weights = source / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "corrupt or truncated" in run_cli_error(*arguments, "jordan")
    weights.unlink()
    assert "has no model.safetensors" in run_cli_error(*arguments, "jordan")
    assert list(tmp_path.iterdir()) == [source]


def test_auxiliary_model_files_are_copied(source, tmp_path):
    required_files = [
        "modules.json",
        "1_Pooling/config.json",
        "2_Dense/pytorch_model.bin",
        "3_Router/query/model.safetensors",
    ]
    required_files += ["value_head.safetensors", "sparse_linear.pt"]
    skipped_files = ["pytorch_model.bin", "onnx/model.onnx", "checkpoint-1/config.json", "ref/adapter_config.json"]
    skipped_files += ["model-00001-of-00002.safetensors", "model.safetensors.index.json"]
    for name in required_files + skipped_files:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text(name)
    (source / "1_Pooling" / "loop").symlink_to(source)
    for command in "convert", "export":
        written = run_cli_json(command, source, tmp_path / command, "--rope", tiny.YARN)
        assert [(tmp_path / command / name).read_text() for name in required_files] == required_files
        assert written["left_out"] == sorted(name.partition("/")[0] for name in skipped_files)


def test_report_notes_learned_values_only_for_tuned_models(tmp_path):
    source = save_model(tiny.tune(tiny.load("llama", {"rope_type": "jordan"})), tmp_path / "tuned")
    assert "learned γ and η" in run_cli("convert", source, tmp_path / "out", "--rope", {"gamma": 0, "learn": ["eta"]})
    assert "learned γ and η" in run_cli_json("inspect", tmp_path / "out")["notes"][0]
    assert not run_cli_json("convert", tiny.checkpoint("llama"), tmp_path / "untuned", "--rope", "jordan")["notes"]


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_merge_preserves_adapter_outputs_and_learned_values(tmp_path, family):
    model, output_directory = create_lora_model(tiny.JORDAN, family), tmp_path / "out"
    tiny.tokenizer().save_pretrained(save_model(model, tmp_path / "adapter"))
    assert run_cli_json("convert", tmp_path / "adapter", output_directory, "--merge")["adapter"] is None
    assert not list(output_directory.glob("adapter*")) and (output_directory / "tokenizer.json").exists()
    actual = tiny.logits(tiny.auto_class(family).from_pretrained(output_directory))
    torch.testing.assert_close(actual, tiny.logits(model), atol=1e-4, rtol=0)  # W + BA adds one rounding
    assert "not an adapter" in run_cli_error("convert", output_directory, tmp_path / "again", "--merge")


@pytest.mark.parametrize("target", ["embed_tokens", "lm_head"])
def test_merge_unties_embeddings_with_lora(tmp_path, target):
    torch.manual_seed(0)
    base = save_model(
        AutoModelForCausalLM.from_config(tiny.config("llama", tie_word_embeddings=True)), tmp_path / "base"
    )
    model = AutoModelForCausalLM.from_pretrained(base, rope_scaling=tiny.YARN)
    model = tiny.tune(get_peft_model(model, LoraConfig(r=2, target_modules=[target], task_type="CAUSAL_LM"))).eval()
    run_cli("convert", save_model(model, tmp_path / "adapter"), tmp_path / "out", "--merge")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(tiny.logits(merged), tiny.logits(model), atol=1e-4, rtol=0)


def test_merge_rejects_classifier(tmp_path):
    model = AutoModelForSequenceClassification.from_pretrained(tiny.checkpoint("llama"), rope_scaling=tiny.YARN)
    model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"], task_type="SEQ_CLS"))
    assert "SEQ_CLS" in run_cli_error("convert", save_model(model, tmp_path / "adapter"), tmp_path / "out", "--merge")


def test_text_only_adapter_merges_into_text_model(tmp_path):
    base = AutoModelForCausalLM.from_pretrained(tiny.checkpoint("qwen3_5"), rope_scaling=tiny.JORDAN)
    model = tiny.tune(get_peft_model(base, LoraConfig(r=2, target_modules=["q_proj"]))).eval()
    assert "no vision tower" in run_cli("convert", save_model(model, tmp_path / "adapter"), tmp_path / "out", "--merge")
    actual = tiny.logits(AutoModelForCausalLM.from_pretrained(tmp_path / "out"))
    torch.testing.assert_close(actual, tiny.logits(model), atol=1e-4, rtol=0)


@pytest.mark.parametrize("rope", [*tiny.ALL_TYPES, tiny.BARE_YARN], ids=tiny.name_of)
def test_convert_writes_rope_type_to_rope_scaling(tmp_path, rope):
    run_cli("convert", tiny.checkpoint("qwen3_vl"), tmp_path, "--rope", rope)
    text_config = json.loads((tmp_path / "config.json").read_text())["text_config"]
    assert text_config["rope_scaling"]["rope_type"] == rope["rope_type"]
    loaded_config = vars(AutoConfig.from_pretrained(tmp_path).text_config)
    assert all(loaded_config[key] == text_config[key] for key in ("rope_parameters", "max_position_embeddings"))


@pytest.mark.parametrize("kind", ["checkpoint", "adapter"])
def test_format_1_converts_and_exports(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(Path(__file__).parents[1] / "format1")  # the adapters name their base by a relative path
    expected = load_file("logits.safetensors")
    merge = ["--merge"] * (kind == "adapter")
    for name, command, options in [
        ("jordan", "convert", ["--rope", "jordan"]),
        ("stabilized", "convert", ["--rope", {"learn": ["eta"]}, *merge]),
        ("yarn", "export", merge),
        ("per_request", "export", ["--length", expected["input_ids"].shape[1], *merge]),
    ]:
        run_cli(command, f"{name}-{kind}", tmp_path / name, *options)
        actual = tiny.logits(AutoModelForCausalLM.from_pretrained(tmp_path / name), expected["input_ids"])
        torch.testing.assert_close(actual, expected[f"{name}-{kind}"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("command", ["convert", "export"])
def test_config_byte_order_mark_is_stripped(source, tmp_path, command):
    run_cli(command, source, tmp_path / "plain", "--rope", tiny.YARN)
    (source / "config.json").write_text((source / "config.json").read_text(), encoding="utf-8-sig")
    run_cli(command, source, tmp_path / "marked", "--rope", tiny.YARN)
    assert read_directory(tmp_path / "marked") == read_directory(tmp_path / "plain")


@pytest.mark.parametrize("family", ["qwen3_5_text", "smollm3", "olmo3"])
@pytest.mark.parametrize("shard", ["1GB", "40KB"])
def test_accelerate_strictly_loads_converted_checkpoint(tmp_path, family, shard):
    source, output_directory = (
        save_model(tiny.load(family), tmp_path / "source", max_shard_size=shard),
        tmp_path / "out",
    )
    run_cli("convert", source, output_directory, "--rope", tiny.JORDAN)
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(output_directory))
    model.tie_weights()
    model = load_checkpoint_and_dispatch(model, output_directory, device_map={"": "cpu"}, strict=True).eval()
    assert torch.equal(tiny.logits(model), tiny.logits(tiny.load(family, tiny.JORDAN)))

    run_cli("convert", output_directory, tmp_path / "back", "--rope", "yarn-1M")
    assert not any(b".jordan." in data for data in read_directory(tmp_path / "back").values())


def test_converting_format_1_adds_jordan_config_metadata(tmp_path):
    run_cli("convert", Path(__file__).parents[1] / "format1/jordan-checkpoint", tmp_path, "--rope", YARN_BASE)
    metadata = load_file(tmp_path / "model.safetensors")["model.layers.1.self_attn.jordan.meaning"]
    assert (
        json.loads(bytes(metadata.byte().tolist())).items() >= {"eta": 0.05, "length_scale": 32, "drift": None}.items()
    )


@pytest.mark.parametrize("command", ["convert", "export"])
def test_merge_preserves_tensors_that_transformers_skips(tmp_path, command):
    base = save_model(tiny.load(), tmp_path / "base")
    keys = "mtp.fc.weight", "model.layers.3.eh_proj.weight", "v_head.summary.weight"
    draft_tensors = {key: torch.randn(3, 5).bfloat16() for key in keys}
    edit_safetensors(base / "model.safetensors", lambda tensors: tensors.update(draft_tensors))
    model = AutoModelForCausalLM.from_pretrained(base, rope_scaling=tiny.YARN)
    model = tiny.tune(get_peft_model(model, LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM")))
    run_cli(command, save_model(model, tmp_path / "adapter"), tmp_path / "out", "--merge")
    merged = load_file(tmp_path / "out/model.safetensors")
    assert all(torch.equal(merged[key], value) for key, value in draft_tensors.items())
    assert error(tiny.logits(AutoModelForCausalLM.from_pretrained(tmp_path / "out")), tiny.logits(model)) < 2e-5


@pytest.mark.parametrize("rope", [None, tiny.YARN], ids=tiny.name_of)
def test_adapter_without_peft_type_is_rejected(tmp_path, rope):
    file = save_model(create_lora_model(rope), tmp_path / "adapter") / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"peft_type": None}))
    for arguments in ["inspect"], *([command, tmp_path / "out"] for command in ("convert", "export")):
        assert "peft_type" in run_cli_error(arguments[0], file.parent, *arguments[1:], "--rope", tiny.YARN)
