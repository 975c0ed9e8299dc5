"""Loads text from a file, a directory or a Hub dataset."""

import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from hf_rope_ext.evaluation.directories import list_text_files
from hf_rope_ext.evaluation.files import NotTextError, iter_json_lines, normalize_text, read_file

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_JSON_RECORD_PATTERN = re.compile(r'\s*\{\s*"(?:[^\n]*")?(?:text|messages)"\s*:')
_JSON_EXAMPLE = '{"text": "..."} or {"messages": [{"role": "user", "content": "..."}]}'
_DATASET_PATTERN = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(:(?P<subset>[\w.-]*)(:(?P<split>\w+))?)?")
_FILE_SUFFIXES = (".txt", ".text", ".md", ".rst", ".raw", ".csv", ".json", ".jsonl")
_MAX_DATASET_CHARACTERS = 40_000_000  # about ten million tokens; some datasets are terabytes


def read_text(source: str | Path, exclude: Iterable[str | Path] = ()) -> str:
    """Return the normalized text of a file or a directory, or of the `text` column of a Hub dataset.

    Byte-order marks, line endings, Unicode composition and leading or trailing whitespace do not affect the result.

    JSON Lines gives each record's `text`, or the contents of its `messages`. A directory gives the files of
    `list_text_files`, each after a line with its relative path.

    Args:
        source: A path, or a dataset as `owner/name[:subset[:split]]`. A dataset is streamed, from its `train`
            split by default, and only its first 40 million characters are read.
        exclude: Files to leave out of a directory.
    """
    path = Path(source).expanduser()
    if path.is_dir():
        text = "\n\n".join(_iter_directory_texts(path, {Path(file).expanduser().resolve() for file in exclude}))
    elif path.exists():
        text = _read_document(path)
    elif isinstance(source, str) and (match := _DATASET_PATTERN.fullmatch(source)) and not _is_file_path(path):
        text = _read_dataset(match["name"], match["subset"] or None, match["split"] or "train")
    else:
        raise FileNotFoundError(f"There is no text file at {source}.")
    text = normalize_text(text).strip()
    if not text:
        raise ValueError(
            f"{source} contains no text. Pass a text file, or a directory with one that is not hidden or ignored."
        )
    return text


def _is_file_path(path: Path) -> bool:
    return path.suffix.lower() in _FILE_SUFFIXES or path.parent.is_dir()


def _iter_directory_texts(directory: Path, exclude: set[Path]) -> Iterator[str]:
    undecodable_names = []
    for path in list_text_files(directory):
        try:
            text = "" if path.resolve() in exclude else _read_document(path).strip()
        except NotTextError:
            undecodable_names.append(path.relative_to(directory).as_posix())
            continue
        except ValueError as error:  # a source tree contains JSON that is not a dataset
            logging.getLogger(__name__).warning(f"Skipped {error}")
            continue
        if text:
            yield f"File: {path.relative_to(directory).as_posix()}\n{text}"
    if undecodable_names:
        logging.getLogger(__name__).warning(
            f"Skipped files in {directory} that cannot be decoded: {', '.join(undecodable_names)}. Save them as UTF-8."
        )


def _read_document(path: Path) -> str:
    content = read_file(path)
    if path.suffix.lower() not in _JSON_SUFFIXES and not _JSON_RECORD_PATTERN.match(content):
        return content
    records = iter_json_lines(content, path, _JSON_EXAMPLE)
    texts = (text.strip() for location, record in records for text in _get_record_texts(record, location))
    return "\n\n".join(filter(None, texts))


def _get_record_texts(record: dict[str, Any], location: str) -> list[str]:
    match record:
        case {"text": str(text)}:
            return [text]
        case {"messages": list(messages)}:
            return [text for message in messages for text in _get_message_texts(message, location)]
    raise ValueError(
        f'{location}: no "text" string or "messages" list among the fields {list(record)!r:.80}. Use {_JSON_EXAMPLE}.'
    )


def _get_message_texts(message: Any, location: str) -> list[str]:
    match message:
        case {"content": str(text)}:
            return [text]
        case {"content": list(parts)} if all(isinstance(part, dict) for part in parts):
            return [part["text"] for part in parts if isinstance(part.get("text"), str)]
        case {"content": None} | {"tool_calls": _}:
            return []
    raise ValueError(f'{location}: a message has no "content" string. Use {_JSON_EXAMPLE}.')


def _read_dataset(name: str, subset: str | None, split: str) -> str:
    try:
        import datasets
    except ImportError:
        raise ValueError(f"There is no file at {name}. To read a Hub dataset, run: pip install datasets") from None
    try:
        rows = datasets.load_dataset(name, subset, split=split, streaming=True)
    except OSError as error:
        raise FileNotFoundError(f"{name} is neither a file nor an accessible Hub dataset: {error}") from error
    texts, character_count = [], 0
    for row in rows:
        if "text" not in row:
            raise ValueError(f"The dataset {name} has no 'text' column, only {', '.join(row)}.")
        if text := row["text"]:
            texts.append(text if text.endswith("\n") else text + "\n")
            if (character_count := character_count + len(text)) >= _MAX_DATASET_CHARACTERS:
                break
    return "".join(texts)
