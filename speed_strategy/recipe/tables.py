"""Keeps tables, and records under another name, from being trained on as running text."""

import csv
import json
import re
from contextlib import suppress
from pathlib import Path

from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.text import open_text

_SUFFIXES = (".csv", ".tsv", ".tab", ".psv", ".parquet", ".arrow", ".feather", ".orc", ".xls", ".xlsx", ".ods")
_HEADING = re.compile(r"\w[\w .-]{0,39}")
_SAMPLE = 2**16
_CONVERT = 'Save its rows as JSON lines, such as {"prompt": "...", "response": "..."} or {"text": "..."}.'


def require_no_table(path: Path, key: str, by_contents: bool) -> None:
    if path.name.lower().removesuffix(".gz").endswith(_SUFFIXES):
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
