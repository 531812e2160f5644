"""Reads a file by its kind, a record or a document at a time."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from speed_strategy.recipe.config.builtin import PYTHON_DOCS
from speed_strategy.recipe.data.json_records import Line, read_lines
from speed_strategy.recipe.data.tables import read_arrow, read_csv, read_parquet
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.text import open_text, require_utf8

BUILT_IN = Path(PYTHON_DOCS)
_READERS: dict[str, Callable[[Path, str], Iterator[Line]]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), read_lines),
    **dict.fromkeys((".csv", ".tsv", ".tab", ".psv"), read_csv),
    **dict.fromkeys((".parquet", ".pq"), read_parquet),
    **dict.fromkeys((".arrow", ".feather"), read_arrow),
}
_OTHER_TABLES = (".orc", ".xls", ".xlsx", ".ods")
_HEADING = re.compile(r"\w[\w .-]{0,39}")
_SAMPLE = 2**16
# A document's text in parts, since a file may be one document and larger than memory. It has none if it is blank.
Document = Iterable[str]
_BLOCK = 2**16


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def holds_records(path: Path) -> bool:
    return suffix_of(path) in _READERS


def read_records(path: Path, key: str) -> Iterator[Line]:
    return _READERS[suffix_of(path)](path, key)


def require_no_table(path: Path, key: str, by_contents: bool) -> None:
    """Keep records that no reader would get from being trained on as running text."""
    if suffix_of(path) in _OTHER_TABLES:
        raise RecipeError(f"{key} has {path}, which is a table that a recipe can't read. Save it as CSV or Parquet.")
    if not by_contents:
        return
    with open_text(path, key) as file:
        sample = file.read(_SAMPLE)
    remedy = "If it is to be learnt as it stands, add data.format=text."
    with suppress(ValueError, RecursionError):
        if isinstance(json.loads(sample.lstrip().partition("\n")[0]), dict):
            raise RecipeError(f"{key} has {path}, which holds JSON lines. End its name with .jsonl. {remedy}")
    if any(_is_table(sample, delimiter) for delimiter in "\t,;"):
        raise RecipeError(f"{key} has {path}, which looks like a table. End its name with .csv or .tsv. {remedy}")


def _is_table(sample: str, delimiter: str) -> bool:
    """A row of headings, and at least two more of as many cells."""
    with suppress(csv.Error):
        rows = [row for row in csv.reader(sample.splitlines(keepends=True), delimiter=delimiter) if row]
        rows = rows[: -1 if len(sample) == _SAMPLE else None]
        if len(rows) > 2 and all(len(row) == len(rows[0]) > 1 for row in rows):
            return all(map(_HEADING.fullmatch, rows[0]))
    return False


def read_documents(
    files: Sequence[Path], text_field: str, key: str, check: Callable[[Line], None] = lambda line: None
) -> Iterator[Document]:
    """Each record is a document, and so is a file that has none."""
    for path in files:
        if path == BUILT_IN:
            yield from ([text] for text in _python_docs())
        elif holds_records(path):
            for line in read_records(path, key):
                check(line)
                if (text := line.text(text_field, "data.text_field")).strip():
                    yield [text]
        else:
            yield _stripped(_blocks(path, key))


def _blocks(path: Path, key: str) -> Iterator[str]:
    line = 1
    with open_text(path, key) as file:
        while block := file.read(_BLOCK):
            yield require_utf8(block, path, line, key)
            line += block.count("\n")


def _stripped(blocks: Iterable[str]) -> Iterator[str]:
    """Without the white space at the start of the first and the end of the last."""
    held: list[str] = []
    for block in blocks:
        block = block if held else block.lstrip()
        if body := block.rstrip():
            yield from held
            yield body
            held = [block[len(body) :]]
        elif held:
            held.append(block)


def _python_docs() -> list[str]:
    """The topics of Python's `help()`. They overlap, so repeats are dropped: none may leak into validation."""
    from pydoc_data.topics import topics

    seen: set[str] = set()
    documents = []
    for _, topic in sorted(topics.items()):
        paragraphs = []
        for paragraph in topic.strip().split("\n\n"):
            if paragraph not in seen:
                seen.add(paragraph)
                paragraphs.append(paragraph)
        if paragraphs:
            documents.append("\n\n".join(paragraphs))
    return documents
