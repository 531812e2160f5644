"""Finds the files that data.path and data.validation_path stand for, and reads their text a document at a time."""

import csv
import glob
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from speed_strategy.recipe.config.builtin import PYTHON_DOCS
from speed_strategy.recipe.data.json_records import Line, read_lines
from speed_strategy.recipe.errors import RecipeError, one_of
from speed_strategy.recipe.text import open_text, reading, require_utf8

BUILT_IN = Path(PYTHON_DOCS)
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".psv", ".parquet", ".arrow", ".feather", ".orc", ".xls", ".xlsx", ".ods")
_HEADING = re.compile(r"\w[\w .-]{0,39}")
_SAMPLE = 2**16
_CONVERT = 'Save its rows as JSON lines, such as {"prompt": "...", "response": "..."} or {"text": "..."}.'
# A document's text in parts, since a file may be one document and larger than memory. It has none if it is blank.
Document = Iterable[str]
_BLOCK = 2**16


def find_files(paths: str | list[str], key: str) -> list[Path]:
    """In the order given, and within a folder or a pattern by name."""
    return [file for path in ([paths] if isinstance(paths, str) else paths) for file in _expand(path, key)]


def is_json_lines(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(_JSON_LINES_SUFFIXES)


def _expand(path: str, key: str) -> list[Path]:
    if path.startswith("builtin:"):
        one_of(key, path, [PYTHON_DOCS])
        return [BUILT_IN]
    if os.path.isdir(path):
        pattern = os.path.join(glob.escape(path), "**")
    elif "*" in path and not os.path.exists(path):
        pattern = "*".join(map(glob.escape, path.split("*")))
    else:
        with reading(Path(path), key):
            os.stat(path)
        return [Path(path)]
    # Like a shell, glob passes over hidden files, such as .DS_Store.
    found = [Path(name) for name in glob.glob(pattern, recursive=True) if not os.path.isdir(name)]
    if not found:
        raise RecipeError(f"There is no file for {key} at {path}. Give a file, or a folder or pattern that has some.")
    # Windows compares paths without their case, which would give it another order.
    return sorted(found, key=lambda file: file.parts)


def require_no_table(path: Path, key: str, by_contents: bool) -> None:
    """Keep tables, and JSON lines under another name, from being trained on as running text."""
    if path.name.lower().removesuffix(".gz").endswith(_TABLE_SUFFIXES):
        raise RecipeError(f"{key} has {path}, which is a table, and a recipe reads none. {_CONVERT}")
    if not by_contents:
        return
    with open_text(path, key) as file:
        sample = file.read(_SAMPLE)
    remedy = "If it is to be learnt as it stands, add data.format=text."
    with suppress(ValueError, RecursionError):
        if isinstance(json.loads(sample.lstrip().partition("\n")[0]), dict):
            raise RecipeError(f"{key} has {path}, which holds JSON lines. End its name with .jsonl. {remedy}")
    if any(_is_table(sample, delimiter) for delimiter in "\t,;"):
        raise RecipeError(f"{key} has {path}, which looks like a table. {_CONVERT} {remedy}")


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
    """Each line of a JSON-lines file is a document; any other file is one document."""
    for path in files:
        if path == BUILT_IN:
            yield from ([text] for text in _python_docs())
        elif is_json_lines(path):
            for line in read_lines(path, key):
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
