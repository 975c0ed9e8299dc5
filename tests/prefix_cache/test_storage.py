import json
import shutil
import threading

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from hf_rope_ext import Reader
from hf_rope_ext.prefix_cache import storage
from tests import tiny
from tests.prefix_cache.completions import FIRST_PROMPT, PREFIX, SECOND_PROMPT, assert_completion_matches


@pytest.fixture(autouse=True)
def small_files(monkeypatch):
    monkeypatch.setattr(storage, "_FILE_BYTES", 10_000)


@pytest.fixture
def directory(tmp_path):
    Reader(tiny.load(rope=tiny.CHUNKED)).read(PREFIX).save(tmp_path / "saved")
    return tmp_path / "saved"


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.name != ".reader.lock"}


def test_another_copy_of_the_model_goes_on_from_small_files(directory):
    files = read_files(directory)
    assert {name.rpartition(".")[2] for name in files} == {"json", "safetensors"}
    assert max(map(len, files.values())) < 10_000 < sum(map(len, files.values())) / 7
    reader = Reader.load(tiny.load(rope=tiny.CHUNKED), str(directory))
    assert_completion_matches(reader, PREFIX, FIRST_PROMPT, repetition_penalty=1.5)
    assert_completion_matches(reader.read(FIRST_PROMPT), torch.cat([PREFIX, FIRST_PROMPT], 1), SECOND_PROMPT)
    assert read_files(directory) == files


@pytest.mark.parametrize("length", [0, 37, 100])
def test_yarn_factor_and_the_reserve_come_back(length, tmp_path):
    model, text = tiny.load("llama", tiny.BARE_YARN | {"factor": 4, "per_request": True}), tiny.tokens(1, length)
    Reader(model).reserve(5000).read(text).save(tmp_path)
    reader = Reader.load(model, tmp_path)
    assert_completion_matches(reader, text, FIRST_PROMPT)
    assert not length or reader.cache.layers[0].keys.stride(1) == (length + 5000) * 16


def test_text_class_and_offloaded_weights_are_the_same_model(tmp_path):
    Reader(tiny.load("qwen3_5", tiny.YARN)).read(PREFIX).save(tmp_path / "saved")
    device_map = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.layers.1"], "disk")
    device_map |= dict.fromkeys(["model.layers.2", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    model = AutoModelForCausalLM.from_pretrained(
        tiny.checkpoint("qwen3_5"), rope_scaling=tiny.YARN, device_map=device_map, offload_folder=tmp_path / "weights"
    )
    assert_completion_matches(
        Reader.load(model, tmp_path / "saved"), PREFIX, FIRST_PROMPT, reference=tiny.load("qwen3_5", tiny.YARN)
    )


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"rope": tiny.CHUNKED | {"temperature": 0.3}}, r"\{'temperature': 0.2\}, .* has \{'temperature': 0.3\}"),
        ({"rope": None}, "rope settings"),
        ({"dtype": torch.bfloat16}, "dtype float32, and this model has bfloat16"),
        ({"rms_norm_eps": 0.1}, "rms_norm_eps=1e-06, and this model has 0.1"),
        ({"family": "qwen3_5_moe_text"}, "model_type=qwen3_5_text"),
    ],
    ids=["a setting", "stock", "dtype", "config", "family"],
)
def test_another_model_is_refused(directory, changes, reason):
    with pytest.raises(ValueError, match=reason):
        Reader.load(tiny.load(**{"rope": tiny.CHUNKED} | changes), directory)


@pytest.mark.parametrize("name", ["model.layers.1.self_attn.q_proj.weight", "model.layers.0.linear_attn.dt_bias"])
def test_one_changed_weight_is_refused(directory, name):
    model = tiny.load(rope=tiny.CHUNKED)
    model.get_parameter(name).data.view(-1)[-1] += 1e-3
    with pytest.raises(ValueError, match="other weights"):
        Reader.load(model, directory)


@pytest.mark.parametrize("dim", [0, 1], ids=["rows", "columns"])
def test_weights_in_another_order_are_refused(tmp_path, dim):
    model = tiny.load(rope=tiny.CHUNKED)
    model.resize_token_embeddings(4096, mean_resizing=False)  # long enough to be summed in blocks
    Reader(model).read(PREFIX).save(tmp_path)
    weight = model.get_input_embeddings().weight.data.movedim(dim, 0)
    weight[[3, 5]] = weight[[5, 3]]
    with pytest.raises(ValueError, match="other weights"):
        Reader.load(model, tmp_path)


def test_it_takes_the_adapter_that_read(tmp_path):
    model = tiny.tune(get_peft_model(tiny.load("llama", tiny.JORDAN), LoraConfig(target_modules=["k_proj"]))).eval()
    model.save_pretrained(tmp_path / "adapter")
    Reader(model).read(PREFIX).save(tmp_path)
    again = PeftModel.from_pretrained(tiny.load("llama"), tmp_path / "adapter")
    assert_completion_matches(Reader.load(again, tmp_path), PREFIX, FIRST_PROMPT)
    with pytest.raises(ValueError, match="active adapters"):
        Reader.load(tiny.load("llama", tiny.JORDAN), tmp_path)
    again.base_model.model.model.layers[0].self_attn.k_proj.set_scale("default", 2)
    with pytest.raises(ValueError, match="other weights"):
        Reader.load(again, tmp_path)


def test_each_damaged_file_is_named(directory):
    model = tiny.load(rope=tiny.CHUNKED)
    for name, full in read_files(directory).items():
        middle = len(full) - 60
        for damaged in full[:middle], full[:middle] + bytes([full[middle] ^ 1]) + full[middle + 1 :], None:
            (directory / name).unlink() if damaged is None else (directory / name).write_bytes(damaged)
            with pytest.raises((ValueError, FileNotFoundError), match=name):
                Reader.load(model, directory)
        (directory / name).write_bytes(full)
    assert_completion_matches(Reader.load(model, directory), PREFIX, FIRST_PROMPT)


@pytest.mark.parametrize("error", [OSError("No space left on device"), KeyboardInterrupt()], ids=repr)
def test_failed_save_loses_nothing_and_a_good_one_replaces_only_the_reader(directory, error, monkeypatch):
    (directory / "notes.txt").write_text("mine")
    before, reader = read_files(directory), Reader(tiny.load(rope=tiny.CHUNKED)).read(SECOND_PROMPT)
    save_file, written = storage.save_file, []

    def fail_on_the_third(tensors, path):
        save_file(tensors, path)
        written.append(path)
        if len(written) == 3:
            raise error

    monkeypatch.setattr(storage, "save_file", fail_on_the_third)
    with pytest.raises(type(error)):
        reader.save(directory)
    assert read_files(directory) == before
    reader.save(directory)
    assert read_files(directory).keys() & before.keys() == {"notes.txt", "reader.json"}
    assert_completion_matches(Reader.load(reader.model, directory), SECOND_PROMPT, FIRST_PROMPT)


def assert_holds_one_save(directory, other_files=()):
    indexed_files = json.loads((directory / "reader.json").read_text())["files"]
    assert read_files(directory).keys() == {"reader.json", *indexed_files, *other_files}


@pytest.mark.parametrize("name", ["saved", "first"])
def test_save_removes_the_files_of_a_killed_one(directory, name, tmp_path, monkeypatch):
    reader, killed_directory = Reader(tiny.load(rope=tiny.CHUNKED)).read(PREFIX), tmp_path / "killed"
    save_file = storage.save_file

    def copy_state_on_third_file(tensors, path):
        save_file(tensors, path)
        if path.name.endswith("00002.safetensors"):
            shutil.copytree(tmp_path / name, killed_directory)

    with monkeypatch.context() as patch:
        patch.setattr(storage, "save_file", copy_state_on_third_file)
        reader.save(tmp_path / name)
    (killed_directory / "reader-notes.json").write_text("mine")
    reader.save(killed_directory)
    assert_holds_one_save(killed_directory, ["reader-notes.json"])


def test_concurrent_saves_leave_one_reader(tmp_path, monkeypatch):
    model, save_file = tiny.load("llama", tiny.CHUNKED), storage.save_file
    second_save = threading.Thread(target=Reader(model).read(SECOND_PROMPT).save, args=[tmp_path])

    def start_second_save(tensors, path):
        save_file(tensors, path)
        if second_save.ident is None:
            second_save.start()
            second_save.join(0.2)

    monkeypatch.setattr(storage, "save_file", start_second_save)
    Reader(model).read(PREFIX).save(tmp_path)
    second_save.join()
    assert_holds_one_save(tmp_path)
    assert_completion_matches(Reader.load(model, tmp_path), SECOND_PROMPT, FIRST_PROMPT)


def test_someone_elses_index_is_left_alone(tmp_path):
    (tmp_path / "reader.json").write_text(json.dumps({"files": ["notes.txt"]}))
    before = read_files(tmp_path)
    with pytest.raises(ValueError, match="not a reader's"):
        Reader(tiny.load("llama")).read(PREFIX).save(tmp_path)
    assert read_files(tmp_path) == before
