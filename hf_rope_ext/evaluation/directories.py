"""Lists the text files of a directory tree."""

import codecs
from collections.abc import Iterator
from pathlib import Path

from hf_rope_ext.evaluation.files import read_file
from hf_rope_ext.utils.extras import require_extra

with require_extra("eval"):
    from pathspec import GitIgnoreSpec

_IgnoreRules = list[tuple[Path, GitIgnoreSpec]]

_HEADER_BYTES = 8000  # as in Git's test for binary files
_WIDE_BOMS = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE
# With these suffixes, a NUL byte indicates an unsupported encoding, which the caller reports.
_TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst", ".csv", ".json", ".jsonl")


def list_text_files(directory: Path) -> list[Path]:
    """Return the files under `directory` in sorted order, except hidden, binary and Git-ignored ones.

    The .gitignore files of an enclosing repository apply too, unless they ignore `directory` itself. Symbolic links
    to directories are not followed.
    """
    root = directory.resolve()
    ancestors = [root, *root.parents]
    repository_index = next((index for index, path in enumerate(ancestors) if (path / ".git").exists()), 0)
    rules = [rule for parent in reversed(ancestors[1 : repository_index + 1]) for rule in _read_rules(parent)]
    return [directory / path.relative_to(root) for path in _iter_files(root, [] if _is_ignored(root, rules) else rules)]


def _iter_files(directory: Path, rules: _IgnoreRules) -> Iterator[Path]:
    rules = rules + _read_rules(directory)
    for path in sorted(directory.iterdir()):
        if path.name.startswith(".") or _is_ignored(path, rules):
            continue
        if path.is_dir() and not path.is_symlink():
            yield from _iter_files(path, rules)
        elif path.is_file() and not _is_binary(path):
            yield path


def _read_rules(directory: Path) -> _IgnoreRules:
    if not (path := directory / ".gitignore").is_file():
        return []
    spec = GitIgnoreSpec([])
    for line_number, line in enumerate(read_file(path).split("\n"), 1):
        try:
            spec += GitIgnoreSpec.from_lines([line])
        except ValueError:
            raise ValueError(f"{path}, line {line_number}: invalid pattern {line!r}. Correct or remove it.") from None
    return [(directory, spec)]


def _is_ignored(path: Path, rules: _IgnoreRules) -> bool:
    for directory, spec in reversed(rules):  # the innermost .gitignore with a matching pattern decides
        if (
            is_match := spec.check_file(path.relative_to(directory).as_posix() + "/" * path.is_dir()).include
        ) is not None:
            return is_match
    return False


def _is_binary(path: Path) -> bool:
    with path.open("rb") as file:
        header = file.read(_HEADER_BYTES)
    allows_nul = header.startswith(_WIDE_BOMS) or path.suffix.lower() in _TEXT_SUFFIXES
    return header.startswith(b"%PDF-") or (b"\0" in header and not allows_nul)
