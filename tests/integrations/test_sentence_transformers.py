"""An extended model is not truncated at its original length in sentence-transformers."""

import json
import shutil

import pytest
import torch
from transformers import AutoModel

from tests import tiny
from tests.cli.commands import edit_config, run_cli
from tests.measures import error

sentence_transformers = pytest.importorskip("sentence_transformers")

TEXTS = ["The same start. " * 10 + ending for ending in ("And one ending.", "But another one")]
ROPES = [tiny.BARE_YARN | {"factor": 4}, {"rope_type": "dual_chunk"}]


@pytest.fixture(params=[(None, tiny.NATIVE), (tiny.NATIVE, 10**30), (32, 32)], ids=str)
def model_directory(request, tmp_path):
    """Its limit is the tokenizer's or, as older releases saved it, `max_seq_length`."""
    source, model_directory = shutil.copytree(tiny.checkpoint("qwen3"), tmp_path / "source"), tmp_path / "embedder"
    tiny.tokenizer().save_pretrained(source)
    sentence_transformers.SentenceTransformer(str(source), device="cpu").save(
        str(model_directory), create_model_card=False
    )
    files = {"sentence_bert_config.json": "max_seq_length", "tokenizer_config.json": "model_max_length"}
    for (name, key), limit in zip(files.items(), request.param, strict=True):
        (model_directory / name).write_text(json.dumps(json.loads((model_directory / name).read_text()) | {key: limit}))
    return model_directory


def embed_texts(model_directory, **options):
    return sentence_transformers.SentenceTransformer(str(model_directory), device="cpu", **options).encode(
        TEXTS, convert_to_tensor=True
    )


@torch.no_grad()
def embed_untruncated(rope):
    model = AutoModel.from_pretrained(tiny.checkpoint("qwen3"), rope_scaling=rope)
    return model(tiny.tokenizer()(TEXTS, return_tensors="pt").input_ids).last_hidden_state[:, -1]


@pytest.mark.parametrize("rope", ROPES, ids=tiny.name_of)
def test_extended_model_embeds_untruncated_text(model_directory, rope, tmp_path):
    assert torch.equal(*embed_texts(model_directory))
    expected = embed_untruncated(rope)
    assert error(*expected) > 0.1
    assert error(embed_texts(model_directory, config_kwargs={"rope_scaling": rope}), expected) < 2e-5
    run_cli("convert", model_directory, tmp_path / "converted", "--rope", rope)
    assert error(embed_texts(tmp_path / "converted"), expected) < 2e-5


def test_limit_follows_maximum_that_was_raised_in_config_file(model_directory):
    rope = ROPES[0] | {"original_max_position_embeddings": tiny.NATIVE}
    edit_config(model_directory, rope_scaling=rope, max_position_embeddings=4 * tiny.NATIVE)
    assert error(embed_texts(model_directory), embed_untruncated(rope)) < 2e-5


def test_limit_is_kept_if_explicit_or_model_is_not_extended(model_directory, tmp_path):
    extended_options = {"config_kwargs": {"rope_scaling": ROPES[0]}}
    assert torch.equal(*embed_texts(model_directory, processor_kwargs={"model_max_length": 100}, **extended_options))
    assert torch.equal(*embed_texts(model_directory, config_kwargs={"rope_scaling": tiny.JORDAN}))
    model = sentence_transformers.SentenceTransformer(str(model_directory), device="cpu", **extended_options)
    model.max_seq_length = 100
    model.save(str(tmp_path / "saved"), create_model_card=False)
    assert sentence_transformers.SentenceTransformer(str(tmp_path / "saved"), device="cpu").max_seq_length == 100


def test_extended_reranker_scores_untruncated_text(source):
    tokenizer = tiny.tokenizer()
    tokenizer.model_max_length = tiny.NATIVE
    tokenizer.save_pretrained(source)
    config = json.loads((source / "config.json").read_text()) | {"architectures": ["LlamaForSequenceClassification"]}
    (source / "config.json").write_text(json.dumps(config))
    for options, is_truncated in ({}, True), ({"config_kwargs": {"rope_scaling": ROPES[0]}}, False):
        scores = sentence_transformers.CrossEncoder(str(source), device="cpu", **options).predict(
            [("Why?", text) for text in TEXTS]
        )
        assert (scores[0] == scores[1]).all() == is_truncated
