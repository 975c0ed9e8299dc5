"""Loads the user's questions and answers from JSON Lines or CSV."""

import csv
import io
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hf_rope_ext.evaluation.files import iter_json_lines, normalize_text, read_file

_EXAMPLE = '{"question": "Who wrote it?", "answer": "Tolstoy"}'


class Question(NamedTuple):
    question: str
    answer: str


def read_questions(source: str | Path) -> list[Question]:
    """Return the questions of a JSON Lines or CSV file with the fields `question` and `answer`.

    Args:
        source: The file's path. CSV needs a header row, and may be delimited by commas, semicolons or tabs.
    """
    path = Path(source).expanduser()
    if not path.exists() or path.is_dir():
        raise FileNotFoundError(f"There is no questions file at {source}. Pass a JSON Lines or CSV file.")
    content = read_file(path)
    is_json = content.lstrip().startswith(("{", "[")) or path.suffix.lower() in (".json", ".jsonl")
    records = iter_json_lines(content, path, _EXAMPLE) if is_json else _iter_csv_rows(content, path)
    if not (questions := [parse_question(record, location) for location, record in records]):
        raise ValueError(f"{path} contains no questions. Add one per line, with the fields question and answer.")
    return questions


def parse_question(record: Mapping[str, Any], location: str) -> Question:
    fields = {key.strip().lower(): value for key, value in record.items()}
    for name in Question._fields:
        if not isinstance(value := fields.get(name), str) or not value.strip():
            problem = "is missing or empty" if value is None or isinstance(value, str) else f"is {value!r:.60}"
            raise ValueError(f"{location}: the field {name!r} {problem}. Set it to one non-empty string.")
    return Question(*(normalize_text(fields[name]).strip() for name in Question._fields))


def _iter_csv_rows(content: str, path: Path) -> Iterator[tuple[str, dict[str, str]]]:
    delimiter = match[0] if (match := re.search(r"[,;\t]", content.lstrip())) else ","
    reader = csv.reader(io.StringIO(content), delimiter=delimiter, skipinitialspace=True, strict=True)
    header: list[str] = []
    while True:
        location = f"{path}, line {reader.line_num + 1}"  # a quoted field can span lines
        try:
            row = next(reader, None)
        except csv.Error as error:
            raise ValueError(f"{location}: invalid CSV ({error}). Close each quote, and double inner quotes.") from None
        if row is None:
            return
        if not "".join(row).strip():
            continue
        if not header:
            header = [name.strip().lower() for name in row]
            if any(header.count(name) != 1 for name in Question._fields):
                raise ValueError(f"{location}: the header is {row!r:.80}. Use the header row question,answer.")
        elif "".join(row[len(header) :]).strip():
            raise ValueError(
                f"{location}: {len(row)} fields, but the header has {len(header)}. Put double quotes around a field "
                f"that contains {delimiter!r}."
            )
        else:
            yield location, dict(zip(header, row, strict=False))
