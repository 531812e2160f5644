import re

import pytest

from speed_strategy.recipe.documents import read_documents
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.sections import PYTHON_DOCS, DataSection

SAVED_AS = {
    "clean": lambda text: text.encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "no final newline": lambda text: text.rstrip("\n").encode(),
    "blank lines": lambda text: f"\n \n{text}\n\n".encode(),
}


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
@pytest.mark.parametrize(
    ("name", "text", "documents"),
    [
        ("a.txt", "Grüße\n\n世界\n", ["Grüße\n\n世界"]),
        ("a.JSONL", '{"text": "a\u2028b\x85c", "id": 1}\n\n{"text": ""}\n{"text": "d\\n"}\n', ["a\u2028b\x85c", "d\n"]),
    ],
)
def test_file_reads_the_same_however_it_was_saved(tmp_path, save, name, text, documents):
    (tmp_path / name).write_bytes(save(text))
    assert read_documents(DataSection(path=str(tmp_path / name))) == documents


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
        read_documents(DataSection(path=str(tmp_path / "a.jsonl")))


@pytest.mark.parametrize(
    ("name", "message"), [("blank", "holds no text"), ("absent", "Cannot read"), ("", "Cannot read")]
)
def test_file_without_text_is_refused(tmp_path, name, message):
    (tmp_path / "blank").write_text(" \n")
    with pytest.raises(RecipeError, match=message):
        read_documents(DataSection(path=str(tmp_path / name)))


def test_python_docs_repeat_no_paragraph():
    paragraphs = "\n\n".join(read_documents(DataSection(path=PYTHON_DOCS))).split("\n\n")
    assert len(set(paragraphs)) == len(paragraphs) > 1000
