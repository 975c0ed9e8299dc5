"""Stages output so that an error leaves the output directory unchanged and unrelated files are never deleted."""

import contextlib
import glob
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from filelock import FileLock, Timeout

from hf_rope_ext.conversion.remote_code import SHIM_FILE_NAME
from hf_rope_ext.conversion.source import CONFIG_NAME, Source

_CONFIG_NAMES = (CONFIG_NAME, "adapter_config.json")
_SCRATCH_SUFFIX, _LOCK_NAME, _BACKUP_NAME = ".partial", "lock", "old"


def _list_files(directory: Path, exclude: Path | None = None) -> set[Path]:
    """Return the files under `directory` as relative paths. A symlink to a directory counts as a file."""
    paths = (path for path in directory.rglob("*") if path.is_symlink() or not path.is_dir())
    return {path.relative_to(directory) for path in paths if exclude not in path.parents}


def check_output_available(
    output_directory: Path, overwrite: bool, replaced: Collection[Path] | None = None, exclude: Path | None = None
) -> None:
    """Raise FileExistsError if writing to `output_directory` is not allowed.

    `replaced` lists the files to be written, if known. `exclude` is this command's scratch directory.
    """
    if output_directory.exists() and not output_directory.is_dir():
        raise FileExistsError(f"{output_directory} is a file. OUT must be a directory.")
    if not (existing_files := _list_files(output_directory, exclude)):
        return
    if not overwrite:
        raise FileExistsError(f"{output_directory} is not empty. Use another directory or --overwrite.")
    if not (
        any(Path(name) in existing_files for name in _CONFIG_NAMES) and any(output_directory.glob("*.safetensors"))
    ):
        raise FileExistsError(f"--overwrite replaces only a saved model, and {output_directory} has none. Change OUT.")
    # Stale shards or a stale adapter would be loaded together with the new model.
    if replaced is not None and (extra_files := sorted(map(str, existing_files.difference(replaced)))):
        raise FileExistsError(
            f"--overwrite replaces only the files that it writes, but {output_directory} also contains "
            f"{', '.join(extra_files[:3])}{' and more' * (len(extra_files) > 3)}. Move them, or use another directory."
        )


def check_no_overlap(output_directory: Path, source: Source) -> None:
    output_directory = output_directory.resolve()
    # The source's files may be symlinks into `output_directory`.
    source_paths = [source.directory, *(file.resolve() for file in source.directory.iterdir())]
    if output_directory.is_relative_to(source.directory) or any(
        path.is_relative_to(output_directory) for path in source_paths
    ):
        raise ValueError(f"Writing to {output_directory} would change {source.name}. Use a separate directory.")


@contextlib.contextmanager
def create_scratch_directory(output_directory: Path) -> Iterator[Path]:
    """Yield a hidden directory on the output's file system: inside the output, a possible mount point, if it exists."""
    output_directory = output_directory.resolve()
    parent = next(directory for directory in (output_directory, *output_directory.parents) if directory.exists())
    scratch = tempfile.TemporaryDirectory(prefix=f".{output_directory.name}-", suffix=_SCRATCH_SUFFIX, dir=parent)
    # The OS releases a lock when its process exits, which distinguishes a stale directory from an active one.
    with scratch as name, FileLock(Path(name, _LOCK_NAME)):
        yield Path(name)


def remove_stale_scratch_directories(output_directory: Path) -> None:
    """Remove the scratch directories of commands that were killed while writing `output_directory`."""
    output_directory = output_directory.resolve()
    pattern = f".{glob.escape(output_directory.name)}-{'?' * 8}{_SCRATCH_SUFFIX}"
    for scratch in (
        entry for parent in (output_directory, *output_directory.parents) for entry in parent.glob(pattern)
    ):
        if _list_files(scratch / _BACKUP_NAME):
            raise FileExistsError(
                f"A command was killed while it replaced the model in {output_directory}. Some of the old files are "
                f"in {scratch / _BACKUP_NAME}. Move them back to restore the model, and delete {scratch}."
            )
        if (scratch / _LOCK_NAME).is_file():
            with contextlib.suppress(Timeout):
                with FileLock(scratch / _LOCK_NAME, timeout=0):
                    pass  # Windows cannot remove a file while it is locked
                shutil.rmtree(scratch)
        if scratch.exists() and scratch.parent == output_directory:
            raise FileExistsError(f"Another command is writing to {output_directory}. If not, delete {scratch}.")


def check_disk_space(directory: Path, sources: Collection[Source]) -> None:
    required_bytes = sum(file.stat().st_size for source in sources for file in source.files)
    if required_bytes > (free_bytes := shutil.disk_usage(directory).free):
        raise OSError(f"The copy needs {required_bytes / 2**30:,.2f} GiB, but {free_bytes / 2**30:,.2f} GiB are free.")


@contextlib.contextmanager
def stage_output(
    output_directory: Path, scratch: Path, sources: Mapping[str, Source], overwrite: bool
) -> Iterator[Path]:
    """Yield a staging directory for `sources`, keyed by subdirectory. On success, move its files to the output."""
    output_directory, staging_directory = output_directory.resolve(), scratch / "new"
    expected = {
        Path(subdirectory, name) for subdirectory in sources for name in (CONFIG_NAME, "README.md", SHIM_FILE_NAME)
    }
    expected |= {
        subdirectory / file.relative_to(entry.directory)
        for subdirectory, entry in sources.items()
        for file in entry.files
    }
    check_output_available(output_directory, overwrite, expected, scratch)
    check_disk_space(scratch, sources.values())
    staging_directory.mkdir()
    yield staging_directory
    files = _list_files(staging_directory)
    check_output_available(output_directory, overwrite, files, scratch)  # recheck: a copy can take an hour
    if not output_directory.exists():
        _move_with_rollback([(staging_directory, output_directory)])
        return
    # Remove the config first and add it last, so that a partially replaced model fails to load.
    ordered_files = sorted(files, key=lambda file: file.name in _CONFIG_NAMES)
    backup_moves = [
        (output_directory / file, scratch / _BACKUP_NAME / file)
        for file in reversed(ordered_files)
        if (output_directory / file).exists()
    ]
    _move_with_rollback(
        [*backup_moves, *((staging_directory / file, output_directory / file) for file in ordered_files)]
    )


def _move_with_rollback(moves: list[tuple[Path, Path]]) -> None:
    with contextlib.ExitStack() as rollback:
        for source, destination in moves:
            destination.parent.mkdir(parents=True, exist_ok=True)
            source.rename(destination)
            rollback.callback(destination.rename, source)
        rollback.pop_all()
