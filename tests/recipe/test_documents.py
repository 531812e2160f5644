import gzip
import json
import re
import tracemalloc

import pytest

from speed_strategy.recipe.config.builtin import PYTHON_DOCS
from speed_strategy.recipe.data import json_array
from speed_strategy.recipe.data.documents import read_documents
from speed_strategy.recipe.data.json_records import read_lines
from speed_strategy.recipe.data.sources import find_files
from speed_strategy.recipe.errors import RecipeError

SAVED_AS = {
    "clean": lambda text: text.encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "no final newline": lambda text: text.rstrip("\n").encode(),
    "blank lines": lambda text: f"\n \n{text}\n\n".encode(),
}


def read(*paths):
    files = find_files([str(path) for path in paths], "data.path")
    return ["".join(document) for document in read_documents(files, "text", "data.path")]


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
@pytest.mark.parametrize(
    ("name", "text", "documents"),
    [
        ("a.txt", "Grüße\n\n世界\n", ["Grüße\n\n世界"]),
        ("a.JSONL", '{"text": "a\u2028b\x85c", "id": 1}\n\n{"text": ""}\n{"text": "d\\n"}\n', ["a\u2028b\x85c", "d\n"]),
        ("a.json", '[\n  {\n    "text": "世界"\n  },\n  {"text": ""}, {"text": "]"}\n]\n', ["世界", "]"]),
        ("a.json", '{"text": "a"}\n{"text": "b"}\n', ["a", "b"]),
        ("a.json", "[ ]\n", []),
    ],
)
def test_file_reads_the_same_however_it_was_saved(tmp_path, save, name, text, documents):
    (tmp_path / name).write_bytes(save(text))
    assert read(tmp_path / name) == documents


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "open', "line 3, column 10: invalid JSON"),
        (b'["text"]', "line 3: found"),
        (b'{"txt": "a", "id": 1}', "line 3: Unknown data.text_field 'text'. Did you mean 'txt'?"),
        (b'{"text": null}', "line 3: 'text' must be a string, but is null"),
        (b'{"text": "\\ud83d"}', "line 3: '\\ud83d' is half of a surrogate pair"),
        (b'{"text": "caf\xe9"}', "line 3: data.path is not UTF-8"),
    ],
)
def test_bad_json_line_is_named_with_its_file(tmp_path, line, message):
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "fine"}\n\n' + line)
    with pytest.raises(RecipeError, match=re.escape(f"a.jsonl, {message}")):
        read(tmp_path / "a.jsonl")


def test_long_text_file_is_one_stripped_document_and_names_its_bad_line(tmp_path):
    gap, path = " \n" * 70_000, tmp_path / "a.txt"
    path.write_bytes(f"{gap}é{gap}世{gap}".replace("\n", "\r\n").encode())
    assert read(path) == [f"é{gap}世"]
    path.write_bytes(gap.encode() + b"caf\xe9")
    with pytest.raises(RecipeError, match=r"line 70001: data\.path is not UTF-8"):
        read(path)


def test_gzip_is_read_and_refused_if_cut_short(tmp_path):
    content, path = gzip.compress(b'{"text": "a"}\n' * 2), tmp_path / "a.jsonl.gz"
    path.write_bytes(content)
    assert read(path) == ["a", "a"]
    path.write_bytes(content[:-9])
    with pytest.raises(RecipeError, match="Cannot read"):
        read(path)


@pytest.mark.parametrize(("start", "place"), [("", "line 1"), ("[\n", "line 2, record 1")])
def test_record_past_the_limit_is_refused(tmp_path, start, place):
    (tmp_path / "a.json").write_text(start + '{"text": "' + " " * 2**26 + '"}')
    with pytest.raises(RecipeError, match=f"{place} has more than 67,108,864 characters"):
        read(tmp_path / "a.json")


@pytest.mark.parametrize("options", [{}, {"indent": 2, "ensure_ascii": False}])
def test_array_gives_its_records_wherever_a_block_ends(tmp_path, monkeypatch, options):
    record = {"text": 'a"],\\\n\U0001f600é' * 3, "more": [-float("inf"), -1.5e-30, None, False, {"a": []}]}
    records, path = [record, {"id": 1}, record], tmp_path / "a.json.gz"
    path.write_bytes(gzip.compress((text := json.dumps(records, **options)).encode("utf-8-sig")))
    for size in range(1, len(text) + 2):
        monkeypatch.setattr(json_array, "_BLOCK", size)
        assert [line.fields for line in read_lines(path, "data.path")] == records


@pytest.mark.parametrize("block", [3, 2**16])
@pytest.mark.parametrize(
    ("rest", "message"),
    [
        (b',\n {"id": 1,\n  "text": oops}, {"text": "and some more"}]', "line 4, column 11: invalid JSON"),
        (b', {"text": "cut sho', "line 2, column 29: invalid JSON (Unterminated string"),
        (b"\n", "line 3, column 1: invalid JSON (Expecting ',' or ']')"),
        (b'\n {"text": "a"}]', "line 3, column 2: invalid JSON (Expecting ',' or ']')"),
        (b",\n]", "line 3, column 1: invalid JSON (Expecting value)"),
        (b']\n[{"text": "a"}]', "line 3, column 1: invalid JSON (Extra data after the array)"),
        (b',\n"text"]', 'line 3, record 2: found "text"'),
        (b', {"txt": "a"}]', "line 2, record 2: Unknown data.text_field 'text'"),
        (b', {\n"text": "caf\xe9"}]', "line 3: data.path is not UTF-8"),
        pytest.param(b", " + b"[" * 200_000, "line 2, record 2: invalid JSON", id="nested"),
    ],
)
def test_fault_in_an_array_is_named_with_its_place(tmp_path, monkeypatch, block, rest, message):
    monkeypatch.setattr(json_array, "_BLOCK", block)
    (tmp_path / "a.json").write_bytes(b'[\r\n {"text": "fine"}' + rest)
    with pytest.raises(RecipeError, match=re.escape(f"a.json, {message}")):
        read(tmp_path / "a.json")


def test_array_on_one_line_is_not_held_in_memory(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"text": "a" * 4000}] * 4000))
    tracemalloc.start()
    try:
        count, peak = sum(1 for _ in read_lines(tmp_path / "a.json", "data.path")), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 4000
    assert peak < 2**21


def test_folders_and_patterns_are_read_in_order_without_hidden_files(tmp_path):
    folder = tmp_path / "my [data]"
    for name in ("b.txt", "a/z.md", "C.txt", ".DS_Store", ".git/HEAD"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    assert read(folder) == ["C.txt", "a/z.md", "b.txt"]
    assert read(folder / "a" / "z.md", folder / "*.txt") == ["a/z.md", "C.txt", "b.txt"]
    with pytest.raises(RecipeError, match="There is no file"):
        read(folder / "*.jsonl")


def test_python_docs_repeat_no_paragraph():
    paragraphs = "\n\n".join(read(PYTHON_DOCS)).split("\n\n")
    assert len(set(paragraphs)) == len(paragraphs) > 1000
