"""The files that data.path and data.validation_path stand for, and the kinds of file that are refused."""

import csv
import glob
import json
import os
import re
from contextlib import suppress
from pathlib import Path

from speed_strategy.config import unknown_name_message
from speed_strategy.recipe.config.builtin import PYTHON_DOCS
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.text import open_text, reading

BUILT_IN = Path(PYTHON_DOCS)
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".psv", ".parquet", ".arrow", ".feather", ".orc", ".xls", ".xlsx", ".ods")
_HEADING = re.compile(r"\w[\w .-]{0,39}")
_SAMPLE = 2**16
_CONVERT = 'Save its rows as JSON lines, such as {"prompt": "...", "response": "..."} or {"text": "..."}.'


def find_files(paths: str | list[str], key: str) -> list[Path]:
    """In the order given, and within a folder or a pattern by name."""
    return [file for path in ([paths] if isinstance(paths, str) else paths) for file in _expand(path, key)]


def is_json_lines(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(_JSON_LINES_SUFFIXES)


def _expand(path: str, key: str) -> list[Path]:
    if path.startswith("builtin:"):
        if path != PYTHON_DOCS:
            raise RecipeError(unknown_name_message(key, path, [PYTHON_DOCS]))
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
