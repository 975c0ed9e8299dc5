import unicodedata

import datasets
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from hf_rope_ext.evaluation.text import read_text

TEXT = "“Eh bien, mon prince,” said Anna Pávlovna.\n\nThe café was closed — it’s €5 for a crème brûlée.\nThe end."


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_text_is_independent_of_encoding_and_newlines(tmp_path, encoding, newline):
    (tmp_path / "book").write_bytes((TEXT + "\n").replace("\n", newline).encode(encoding))
    assert read_text(tmp_path / "book") == TEXT


@pytest.mark.parametrize("text", [TEXT, "战争与和平。", "Война и мир", "ÃÂ§¤ ¬¬¬ ±±± \x1b[0m ~~~ é"])
def test_utf8_is_not_misdetected(tmp_path, text):
    (tmp_path / "book").write_text(unicodedata.normalize("NFD", text), encoding="utf-8")
    assert read_text(str(tmp_path / "book")) == text


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "no text"), (b"\xef\xbb\xbf \r\n", "no text"), (b"\x89PNG\r\n" + bytes(range(256)), "not text")],
)
def test_files_without_text_are_rejected(tmp_path, content, message):
    (tmp_path / "book").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_text(tmp_path / "book")


@pytest.mark.parametrize("name", ["book", "data/book", "other/book.txt", "./other/book"])
def test_missing_path_does_not_query_hub(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: pytest.fail("queried the Hub"))
    with pytest.raises(FileNotFoundError, match="no text file"):
        read_text(name)


def test_dataset_is_streamed_by_name(monkeypatch):
    columns_by_dataset = {
        ("owner/books", "raw", "test"): {"text": [" Title \n", "", "One.", "Two.\r\n"]},
        ("owner/books", None, "train"): {"body": ["One."]},
    }

    def load_dataset(name, subset, split, streaming):
        assert streaming
        return datasets.Dataset.from_dict(columns_by_dataset[name, subset, split]).to_iterable_dataset()

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert read_text("owner/books:raw:test") == "Title \nOne.\nTwo."
    with pytest.raises(ValueError, match="no 'text' column, only body"):
        read_text("owner/books")


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\ufeff")))
@example("Erdős")
@example("<?xml encoding='latin-1'?> ā +AGE- ~{ \x1b$B")
def test_any_valid_utf8_is_decoded_as_utf8(tmp_path_factory, text):
    file = tmp_path_factory.getbasetemp() / "any.txt"
    file.write_bytes(f"a{text}|".encode())
    assert read_text(file) == unicodedata.normalize("NFC", f"a{text}|")


def test_windows_1252_fallback_logs_warning(tmp_path, caplog):
    (tmp_path / "mixed.txt").write_bytes("Don’t go. ".encode() + b"caf\xe9 again")
    read_text(tmp_path / "mixed.txt")
    assert "not valid UTF-8, and is read as Windows-1252" in caplog.text


@pytest.mark.parametrize("name", ["long.jsonl", "long.txt"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_lines_yields_text_and_message_contents(tmp_path, name, encoding):
    messages = '[{"role": "user", "content": "Two"}, {"content": null}, {"content": [{"text": "Three"}, {"image": 1}]}]'
    content = f'\r\n{{"id": 1, "text": "Caf\\u00e9\u2028one\\r\\n"}}\r\n\r\n{{"messages": {messages}}}\r\n'
    (tmp_path / name).write_bytes(content.encode(encoding))
    assert read_text(tmp_path / name) == "Café\u2028one\n\nTwo\n\nThree"


def test_directory_yields_sorted_text_files_that_are_not_ignored(tmp_path, caplog):
    files = {
        ".git/HEAD": b"hidden",
        ".gitignore": b"\xef\xbb\xbf*.log\r\nbuild/\r\n",
        "src/z.txt": "last".encode("utf-16"),
        "src/a/.gitignore": b"!keep.log\n/secret.txt",
        "src/a/keep.log": b"first\r\n",
        "src/a/secret.txt": b"ignored",
        "src/b.jsonl": b'{"text": "second"}',
        "src/package.json": b'{"name": "skipped"}',
        "src/build/out.txt": b"built",
        "src/run.log": b"ignored",
        "src/.env": b"hidden",
        "src/image.png": b"\x89PNG\0\0",
        "src/empty.txt": b"",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "src/loop").symlink_to(tmp_path / "src")
    assert read_text(tmp_path / "src") == "File: a/keep.log\nfirst\n\nFile: b.jsonl\nsecond\n\nFile: z.txt\nlast"
    assert "package.json, line 1" in caplog.text
    assert read_text(tmp_path / "src/build") == "File: out.txt\nbuilt"


def test_directory_names_undecodable_files_in_one_warning(tmp_path, caplog):
    files = {"a.txt": b"note", "b.txt": "“a” é".encode()[:-1], "c.txt": "wide".encode("utf-16-le"), "d.png": b"\0"}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    assert read_text(tmp_path) == "File: a.txt\nnote"
    (message,) = (record.message for record in caplog.records if record.name.startswith("hf_rope_ext"))
    assert "cannot be decoded: b.txt, c.txt." in message
