"""End-to-end tests of each command, on profiles that run in seconds."""

import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import pytest
from transformers import AutoConfig
from typer.testing import CliRunner

from experiments import byte_lm, passkey, pretrained, synthetic
from experiments.__main__ import app
from experiments.arms import ModelShape
from experiments.result_store import ResultStore, read_records
from experiments.training import TrainingBudget
from tests import tiny

DOCS = Path(__file__).parents[2] / "docs"
PUBLISHED = sorted(DOCS.glob("results/experiments/*.jsonl"))
SHAPE, BUDGET = ModelShape(16, heads=1, layers=1), TrainingBudget(8, steps=2, batch=2, rate=1e-2)
TEXT = topics["types"]


def run_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def write_text_file(text, directory):
    (directory / "text.txt").write_text(text, encoding="utf-8")
    return directory / "text.txt"


def read_results(path, **filters):
    return [record["result"] for record in read_records(path) if filters.items() <= record["run"].items()]


def test_synthetic_learns_task_and_reuses_runs_when_seeds_are_added(tmp_path, monkeypatch):
    arms = {"exact": synthetic.get_trained_arms(8)["exact"]}
    monkeypatch.setattr(synthetic, "get_synthetic_arms", lambda _: arms)
    profile = synthetic.Profile(
        ModelShape(32, 2, 1), TrainingBudget(8, steps=150, batch=32, rate=1e-2), seeds=1, samples=200
    )
    monkeypatch.setitem(synthetic.PROFILES, "cpu", profile)
    run_command("synthetic", "--out", tmp_path)
    (first,) = read_records(tmp_path / "synthetic-cpu.jsonl")
    assert first["result"]["right"]["1"] > 160 and first["result"]["eta"]["max"] > 0
    assert "2 runs" in run_command("synthetic", "--out", tmp_path, "--seeds", 2)
    assert read_records(tmp_path / "synthetic-cpu.jsonl")[0] == first and (tmp_path / "synthetic-cpu.png").exists()
    arms["exact"] = arms["exact"].with_rope(eta=0.1)
    with pytest.raises(ValueError, match="which conflicts with"):
        run_command("synthetic", "--out", tmp_path)


def test_bytes_search_is_independent_of_test_split(tmp_path, monkeypatch):
    monkeypatch.setitem(byte_lm.PROFILES, "cpu", byte_lm.Profile(SHAPE, BUDGET, seeds=1, windows=2))
    text = "".join(filter(str.isalpha, TEXT.encode("ascii", "ignore").decode()))[:2000]
    for name, content in {"a": text, "b": text[:1800] + "z" * 200}.items():
        run_command("bytes", "--text", write_text_file(content, tmp_path), "--out", tmp_path / name)
    a, b = (tmp_path / name / "bytes-cpu.jsonl" for name in "ab")
    assert read_results(a, part="validation") == read_results(b, part="validation") != []
    assert read_results(a, part="test") != read_results(b, part="test")
    with pytest.raises(ValueError, match="different text"):
        run_command("bytes", "--text", write_text_file(text, tmp_path), "--out", tmp_path / "b")
    with pytest.raises(ValueError, match="longer text"):
        run_command("bytes", "--text", write_text_file("Short.", tmp_path), "--out", tmp_path / "c")


def test_pretrained_arms_start_equal_and_default_gamma_is_bounded(tmp_path, monkeypatch):
    model = shutil.copytree(tiny.checkpoint("llama"), tmp_path / "model")
    tiny.tokenizer().save_pretrained(model)
    profile = pretrained.Profile(TrainingBudget(8, steps=2, batch=2, rate=0.1), 1, 2, (16, 64), str(model))
    monkeypatch.setitem(pretrained.PROFILES, "cpu", profile)
    assert "16 to 64" in run_command("pretrained", "--text", write_text_file(TEXT, tmp_path), "--out", tmp_path)
    upstream, *jordan = read_results(tmp_path / "pretrained-cpu.jsonl")
    bound = 0.1 / AutoConfig.from_pretrained(model).max_position_embeddings
    for arm, result in zip(list(pretrained.ARMS)[1:], jordan, strict=True):
        assert result["training_loss"][0] == pytest.approx(upstream["training_loss"][0], abs=2e-4)
        assert result["loss"] != upstream["loss"]
        assert result["gamma"]["max"] > 0 and (result["gamma"]["max"] > 1.001 * bound) == ("no bound" in arm)
    with pytest.raises(ValueError, match="longer text"):
        run_command("pretrained", "--text", write_text_file("Short.", tmp_path), "--out", tmp_path / "short")


def test_passkey_starts_at_chance_and_resumes_without_work_directory(tmp_path, monkeypatch):
    budget = TrainingBudget(48, steps=1, batch=8, rate=1e-3)
    monkeypatch.setitem(passkey.PROFILES, "cpu", passkey.Profile(64, 1, budget, budget, 5, seeds=1, ratios=(1, 2)))
    assert "dual_chunk, tuned" in run_command("passkey", "--out", tmp_path)
    first, *tested = read_results(tmp_path / "passkey-cpu.jsonl")
    assert first["training_loss"][0] == pytest.approx(math.log(len(passkey.build_word_tokenizer())), rel=0.15)
    assert [result["right"] for result in tested] == [{"1": 0, "2": 0}] * 10

    path = tmp_path / "passkey-cpu.jsonl"
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-1]))
    shutil.rmtree(tmp_path / "work")
    run_command("passkey", "--out", tmp_path)
    assert read_results(path) == [first, *tested]


def test_result_store_is_shared_by_workers_and_survives_failed_run(tmp_path):
    runs, measured = [{"seed": seed} for seed in range(12)], []

    def measure(seed):
        measured.append(seed)
        return {"inverse": 1 / (seed - 3 or len(measured) - 4)}  # seed 3 fails the first time

    with pytest.raises(ZeroDivisionError):
        ResultStore(tmp_path, "x", {}).run_missing(runs, measure)
    with ThreadPoolExecutor(3) as pool:
        worker_records = list(pool.map(lambda _: ResultStore(tmp_path, "x", {}).run_missing(runs, measure), range(3)))
    assert sorted(measured) == [0, 1, 2, 3, *range(3, 12)]
    assert all([record["run"] for record in records] == runs for records in worker_records)


def test_result_files_accept_bom_and_crlf_and_report_corruption(tmp_path):
    path, clean = tmp_path / "probe.jsonl", DOCS / "results/experiments/probe.jsonl"
    path.write_bytes(b"\xef\xbb\xbf" + clean.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert read_records(path) == read_records(clean)
    path.write_bytes(clean.read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"Line {len(read_records(clean))} of .*probe.jsonl"):
        run_command("report", path)
    path.write_bytes(clean.read_bytes() * 2)
    with pytest.raises(ValueError, match="duplicates an earlier run"):
        run_command("report", path)
    with pytest.raises(ValueError, match="must be named"):
        run_command("report", DOCS / "results/experiments/bytes-cpu.png")


@pytest.mark.parametrize("path", PUBLISHED, ids=lambda path: path.stem)
def test_report_accepts_partial_results(path, tmp_path):
    lines = path.read_bytes().splitlines(keepends=True)
    for count in {1, len(lines) // 3, len(lines) // 2} - {0}:
        (tmp_path / path.name).write_bytes(b"".join(lines[:count]))
        assert f"{count} runs" in run_command("report", tmp_path / path.name)


@pytest.mark.parametrize("path", PUBLISHED, ids=lambda path: path.stem)
def test_docs_contain_tables_of_published_results(path, tmp_path):
    rows = [line for line in run_command("report", shutil.copy(path, tmp_path)).splitlines() if line.startswith("|")]
    pages = DOCS / "results/experiments.md", DOCS / "results/quality.md"
    assert rows and set(rows) <= {line for page in pages for line in page.read_text(encoding="utf-8").splitlines()}


@pytest.mark.parametrize("name", ["probe", "passkey"])
def test_published_results_are_complete_and_match_current_arms(name, tmp_path):
    path = Path(shutil.copy(next(path for path in PUBLISHED if path.stem.startswith(name)), tmp_path))
    before = path.read_bytes()
    run_command(name, "--out", tmp_path)
    assert path.read_bytes() == before
