import errno
import json
import shutil
import signal
from pathlib import Path

import pytest

from hf_rope_ext.cli import main
from hf_rope_ext.conversion import rewrite
from tests import tiny
from tests.cli.commands import read_directory, run_cli, run_cli_error

pytestmark = pytest.mark.parametrize("command", ["convert", "export"])


def test_existing_output_requires_overwrite(source, tmp_path, command):
    output_directory, notes_directory = Path(shutil.copytree(source, tmp_path / "out")), tmp_path / "notes"
    run_directory = Path(shutil.copytree(source, tmp_path / "run"))
    shutil.copytree(source, run_directory / "checkpoint-500")
    notes_directory.mkdir()
    (notes_directory / "config.json").write_text("{}")
    (tmp_path / "link").symlink_to(source)
    before = read_directory(tmp_path)
    assert "--overwrite" in run_cli_error(command, source, output_directory, "--rope", tiny.YARN)
    for target, reason in [
        (source, "would change"),
        (tmp_path / "link", "would change"),
        (source / "inside", "would change"),
        (run_directory, "also contains checkpoint-500"),
        (notes_directory, "only a saved model"),
        (notes_directory / "config.json", "is a file"),
    ]:
        assert reason in run_cli_error(command, source, target, "--rope", tiny.YARN, "--overwrite")
    assert read_directory(tmp_path) == before
    run_cli(command, source, output_directory, "--rope", tiny.YARN, "--overwrite")
    assert (
        read_directory(output_directory).keys() - {"README.md"} == read_directory(source).keys()
        and b"yarn" in read_directory(output_directory)["config.json"]
    )


@pytest.mark.parametrize("target", ["old", "new/out"])
def test_failure_leaves_files_unchanged(source, tmp_path, monkeypatch, command, target):
    def raise_disk_full(*_, **__):
        raise OSError("No space left on device")

    shutil.copytree(source, tmp_path / "old")
    before = read_directory(tmp_path)
    monkeypatch.setattr(rewrite, "write_card_section", raise_disk_full)
    assert "No space" in run_cli_error(command, source, tmp_path / target, "--rope", tiny.YARN, "--overwrite")
    assert read_directory(tmp_path) == before


@pytest.mark.parametrize("name", ["train_config.json", "tokenizer.py", "adapter/README.md", "head.safetensors"])
def test_overwrite_never_deletes_unrelated_files(source, tmp_path, command, name):
    output_directory = Path(shutil.copytree(source, tmp_path / "out"))
    (output_directory / name).parent.mkdir(exist_ok=True)
    (output_directory / name).write_text("mine")
    before = read_directory(tmp_path)
    assert f"also contains {name}" in run_cli_error(
        command, source, output_directory, "--rope", tiny.YARN, "--overwrite"
    )
    assert read_directory(tmp_path) == before


@pytest.mark.parametrize("initial_state", ["absent", "empty", "model"])
def test_file_created_during_copy_is_kept(source, tmp_path, monkeypatch, command, initial_state):
    def create_unrelated_file(*_, **__):
        output_directory.mkdir(exist_ok=True)
        (output_directory / "notes.txt").write_text("mine")

    output_directory = tmp_path / "out"
    if initial_state != "absent":
        shutil.copytree(
            source, output_directory, ignore=shutil.ignore_patterns("*") if initial_state == "empty" else None
        )
    before = read_directory(output_directory)
    monkeypatch.setattr(rewrite, "write_card_section", create_unrelated_file)
    run_cli_error(command, source, output_directory, "--rope", tiny.YARN, *["--overwrite"] * (initial_state == "model"))
    assert read_directory(output_directory) == before | {"notes.txt": b"mine"}


def test_output_can_be_mount_point(source, tmp_path, monkeypatch, command):
    def rename_on_mount_point(start, destination):
        if (output_directory in start.parents) != (output_directory in destination.parents) or output_directory in (
            start,
            destination,
        ):
            raise OSError(errno.EBUSY, "Device or resource busy")
        return rename(start, destination)

    output_directory, rename = tmp_path / "out", Path.rename
    (output_directory / "lost+found").mkdir(parents=True)
    monkeypatch.setattr(Path, "rename", rename_on_mount_point)
    run_cli(command, source, output_directory, "--rope", tiny.YARN)
    assert read_directory(output_directory).keys() - {"README.md"} == {"lost+found", *read_directory(source)}


def test_failed_final_rename_restores_old_model(source, tmp_path, monkeypatch, command):
    def fail_on_last_rename(start, destination):
        if destination == output_directory / "config.json" and start.parent.name == "new":
            raise OSError(errno.EIO, "Input/output error")
        return rename(start, destination)

    output_directory, rename = Path(shutil.copytree(tiny.checkpoint("qwen3"), tmp_path / "out")), Path.rename
    before = read_directory(tmp_path)
    monkeypatch.setattr(Path, "rename", fail_on_last_rename)
    assert "Input/output" in run_cli_error(command, source, output_directory, "--rope", tiny.YARN, "--overwrite")
    assert read_directory(tmp_path) == before


def test_sigterm_leaves_files_unchanged(source, tmp_path, monkeypatch, command):
    (output_directory := tmp_path / "out").mkdir()
    before = read_directory(tmp_path)
    monkeypatch.setattr(rewrite, "write_card_section", lambda *_, **__: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        main([command, str(source), str(output_directory), "--rope", json.dumps(tiny.YARN)])
    assert read_directory(tmp_path) == before
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_stale_scratch_directory_is_removed_and_active_one_reported(source, tmp_path, monkeypatch, command):
    def interrupt_copy(*_, **__):
        monkeypatch.undo()
        (scratch_directory,) = output_directory.iterdir()
        assert f"Another command is writing to {output_directory}. If not, delete {scratch_directory}" in run_cli_error(
            *arguments
        )
        shutil.copytree(output_directory, tmp_path / "killed")  # state after SIGKILL: files present, lock released
        raise OSError("stop")

    (output_directory := tmp_path / "out").mkdir()
    arguments = command, source, output_directory, "--rope", tiny.YARN
    monkeypatch.setattr(rewrite, "write_card_section", interrupt_copy)
    assert "stop" in run_cli_error(*arguments)
    (scratch_directory,) = (tmp_path / "killed").iterdir()
    scratch_directory = scratch_directory.rename(output_directory / scratch_directory.name)
    shutil.copytree(source, scratch_directory / "old")  # killed during the final renames
    assert str(scratch_directory / "old") in run_cli_error(*arguments)
    shutil.rmtree(scratch_directory / "old")
    run_cli(*arguments)
    assert read_directory(output_directory).keys() - {"README.md"} == read_directory(source).keys()
