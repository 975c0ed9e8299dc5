import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from datasets import Dataset
from huggingface_hub import HfApi, ModelCard
from transformers import AutoConfig, AutoModelForImageTextToText, Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer

import hf_rope_ext
from hf_rope_ext.settings.registry import ROPE_TYPES
from tests import tiny
from tests.cli.commands import QWEN_27B, create_lora_model, run_cli, save_model

CARDS_DIRECTORY = Path(__file__).parents[2] / "model_cards"
HEADING = "## Needs the hf-rope-ext plugin"
METADATA = "---\nlicense: mit  # a comment\n---\n"
BODY = "# Café\n\n{{ 7 * 7 }} {% raw %} {name} \\1 \\g<0> %s\n<!-- hf-rope-ext: start -->\nstray\n\n---\n\nThe end.\n"


def parse_card_settings(text):
    return json.loads(re.search(r"```json\n(.*?)```", text, re.DOTALL)[1])


def check_card(directory, model, adapter):
    card = ModelCard.load(Path(directory, "README.md"))
    assert card.data.library_name and card.text.count(HEADING) == 1
    assert parse_card_settings(card.text) == hf_rope_ext.describe(model).settings
    assert ("vLLM's LoRA loader, cannot be made to fail loudly" in card.text) == adapter


@pytest.mark.parametrize("name", ROPE_TYPES)
def test_published_card_config_matches_its_usage_example(name):
    card = ModelCard.load(CARDS_DIRECTORY / name / "README.md")
    assert card.data.base_model == "Qwen/Qwen3.8-27B"
    override = json.loads(re.search(r"rope_scaling=(\{.*\})", card.text)[1])
    config = AutoConfig.from_pretrained(QWEN_27B, rope_scaling=override)
    card_settings = parse_card_settings(card.text)
    assert card_settings["rope_parameters"]["rope_type"] == name
    assert card_settings == {
        key: getattr(config.text_config, key) for key in ("max_position_embeddings", "rope_parameters")
    }

    stored = json.loads((QWEN_27B / "config.json").read_text())
    stored["text_config"] |= card_settings | {"num_hidden_layers": 4}
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(type(config).from_dict(stored))
    assert model.model.language_model.rotary_emb.settings.to_dict() == card_settings["rope_parameters"]


@pytest.mark.parametrize("encode", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_convert_and_export_preserve_author_text(tmp_path, encode):
    source = Path(shutil.copytree(tiny.checkpoint("llama"), tmp_path / "source"))
    (source / "README.md").write_bytes(encode(METADATA + BODY))
    run_cli("convert", source, tmp_path / "first", "--rope", "jordan")
    run_cli("convert", tmp_path / "first", tmp_path / "second", "--rope", "yarn-1M")
    text = (tmp_path / "second" / "README.md").read_bytes().decode()
    assert text.startswith(METADATA) and text.endswith(BODY) and text.count(HEADING) == 1
    assert parse_card_settings(text)["rope_type"] == "yarn-1M"
    run_cli("export", tmp_path / "second", tmp_path / "stock", "--length", "1k")
    assert (tmp_path / "stock" / "README.md").read_bytes().decode() == METADATA + BODY


def test_peft_card_describes_last_saved_adapter(tmp_path):
    for rope in tiny.JORDAN, tiny.YARN:
        model = create_lora_model(rope)
        check_card(save_model(model, tmp_path), model, adapter=True)
    assert "hf-rope-ext" not in (save_model(create_lora_model(None), tmp_path) / "README.md").read_text()


@pytest.mark.parametrize("adapter", [False, True])
@pytest.mark.parametrize(("trainer_class", "arguments_class"), [(Trainer, TrainingArguments), (SFTTrainer, SFTConfig)])
def test_trainer_card_includes_section(tmp_path, monkeypatch, trainer_class, arguments_class, adapter):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # no telemetry, no look-ups
    model = create_lora_model(tiny.STABILIZED) if adapter else tiny.load("llama", tiny.STABILIZED)
    data = Dataset.from_dict({"input_ids": tiny.tokens().tolist()})
    args = arguments_class(str(tmp_path), use_cpu=True, bf16=False, report_to=[])
    trainer = trainer_class(model, args=args, train_dataset=data, processing_class=tiny.tokenizer())
    trainer.save_model()
    trainer.create_model_card()
    check_card(tmp_path, model, adapter)


def test_upstream_model_card_has_no_section(tmp_path):
    Trainer(tiny.load("llama"), TrainingArguments(str(tmp_path), use_cpu=True, report_to=[])).create_model_card()
    assert "hf-rope-ext" not in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize("adapter", [False, True])
def test_push_to_hub_uploads_card_with_section(tmp_path, monkeypatch, adapter):
    def commit(_, operations, **__):
        shutil.copy(next(op.path_or_fileobj for op in operations if op.path_in_repo == "README.md"), tmp_path)

    monkeypatch.setattr(HfApi, "create_repo", lambda *_, **__: SimpleNamespace(repo_id="me/model"))
    monkeypatch.setattr(HfApi, "create_commit", commit)
    hub_card = ModelCard("---\nlibrary_name: transformers\n---\nMine.\n")
    monkeypatch.setattr("transformers.utils.hub.create_and_tag_model_card", lambda *_, **__: hub_card)
    model = create_lora_model(tiny.YARN) if adapter else tiny.load("llama", tiny.YARN)
    model.push_to_hub("me/model")
    check_card(tmp_path, model, adapter)
