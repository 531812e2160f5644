"""The objects of a JSON-lines file, or of a JSON array, one at a time."""

import codecs
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from speed_strategy.config import unknown_name_message
from speed_strategy.recipe.data.json_array import ARRAY_LAYOUT, read_array
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.text import open_text, require_utf8

LONGEST_RECORD = 2**26
_LAYOUT = 'Each line must be one whole JSON object, such as {"text": "Some text."}, or the file one array of them.'


@dataclass(frozen=True)
class Line:
    where: str
    fields: dict[str, Any]

    def get(self, name: str, key: str) -> Any:
        """The field that the recipe names under `key`."""
        if name not in self.fields:
            raise self.error(unknown_name_message(key, name, self.fields))
        return self.fields[name]

    def names(self) -> str:
        return ", ".join(map(repr, self.fields))[:200]

    def text(self, name: str, key: str) -> str:
        text = self.get(name, key)
        if not isinstance(text, str):
            raise self.error(f"{name!r} must be a string, but is {shown(text)}.")
        return self.require_characters(text)

    def require_characters(self, text: str) -> str:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise self.error(
                f"{text[error.start]!a} is half of a surrogate pair, not a character. Remove it."
            ) from error
        return text

    def error(self, message: str) -> RecipeError:
        return RecipeError(f"{self.where}: {message}")


def shown(value: Any) -> str:
    return json.dumps(value, default=repr)[:60]


def read_lines(path: Path, key: str) -> Iterator[Line]:
    with open_text(path, key) as file:
        start = file.buffer.peek(1).removeprefix(codecs.BOM_UTF8).lstrip()  # type: ignore[attr-defined]
        yield from (_records if start.startswith(b"[") else _lines)(file, path, key)


def _records(file: IO[str], path: Path, key: str) -> Iterator[Line]:
    for where, fields in read_array(file, path, key, LONGEST_RECORD):
        if not isinstance(fields, dict) or not fields:
            raise RecipeError(f"{where}: found {json.dumps(fields)[:40]}. {ARRAY_LAYOUT}")
        yield Line(where, fields)


def _lines(file: IO[str], path: Path, key: str) -> Iterator[Line]:
    for number, text in enumerate(iter(lambda: file.readline(LONGEST_RECORD + 1), ""), start=1):
        where = f"{path}, line {number}"
        if len(text := text.removesuffix("\n")) > LONGEST_RECORD:
            raise RecipeError(f"{where} has more than {LONGEST_RECORD:,} characters. {_LAYOUT}")
        # Files that were joined with `cat` have a byte-order mark where each began.
        if (text := require_utf8(text, path, number, key).removeprefix("\ufeff")).strip():
            yield Line(where, _parse(text, where))


def _parse(text: str, where: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except json.JSONDecodeError as error:
        raise RecipeError(f"{where}, column {error.colno}: invalid JSON ({error.msg}). {_LAYOUT}") from error
    except (ValueError, RecursionError) as error:
        raise RecipeError(f"{where}: invalid JSON ({error}). {_LAYOUT}") from error
    if not isinstance(fields, dict) or not fields:
        raise RecipeError(f"{where}: found {text.strip()[:40]!r}. {_LAYOUT}")
    return fields
