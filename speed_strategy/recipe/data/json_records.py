"""The items of a file that is one JSON array, without holding more of it than the longest item takes.

MERGED: The objects of a JSON-lines file, or of a JSON array, one at a time.
"""

import codecs
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from speed_strategy.config import unknown_name_message
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.text import open_text, require_utf8

_BLOCK = 2**16
# The parser blames the start of a word or an escape that is cut short, such as -Infinity.
_LONGEST_WORD = 16
_SPACE = re.compile(r"[ \t\r\n]*")
_DECODER = json.JSONDecoder()
ARRAY_LAYOUT = 'The file must be one JSON array of objects, such as [{"text": "Some text."}].'


def read_array(file: IO[str], path: Path, key: str, longest: int) -> Iterator[tuple[str, Any]]:
    """Each item, after its place. The record's number is in that, since the whole array may be on one line."""
    cursor = _Cursor(file, path, key)
    cursor.take("[")
    if cursor.peek() != "]":
        for number in itertools.count(1):
            cursor.peek()
            where = f"{path}, line {cursor.line}, record {number}"
            yield where, cursor.value(where, longest)
            if cursor.peek() != ",":
                break
            cursor.take(",")
    cursor.take("]", "Expecting ',' or ']'")
    if cursor.peek():
        raise cursor.error("Extra data after the array")


class _Cursor:
    def __init__(self, file: IO[str], path: Path, key: str) -> None:
        self._file, self._path, self._key = file, path, key
        self._text, self._at = "", 0
        self.line = self._column = 1

    def peek(self) -> str:
        """The next character after any white space, or none at the end of the file."""
        while True:
            self._move_to(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read(_BLOCK):
                return self._text[self._at : self._at + 1]

    def take(self, char: str, otherwise: str | None = None) -> None:
        if self.peek() != char:
            raise self.error(otherwise or f"Expecting {char!r}")
        self._move_to(self._at + 1)

    def value(self, where: str, longest: int) -> Any:
        while True:
            held = len(self._text) - self._at
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos >= len(self._text) - _LONGEST_WORD
                if may_go_on and held >= longest:
                    raise RecipeError(f"{where} has more than {longest:,} characters. {ARRAY_LAYOUT}") from error
                # Doubling keeps the time linear in the item's length.
                if not (may_go_on and self._read(min(max(held, _BLOCK), longest - held))):
                    self._move_to(error.pos)
                    raise self.error(error.msg) from error
            except (ValueError, RecursionError) as error:
                raise RecipeError(f"{where}: invalid JSON ({error}). {ARRAY_LAYOUT}") from error
            else:
                self._move_to(end)
                return value

    def error(self, reason: str) -> RecipeError:
        where = f"{self._path}, line {self.line}, column {self._column}"
        return RecipeError(f"{where}: invalid JSON ({reason}). {ARRAY_LAYOUT}")

    def _read(self, size: int) -> bool:
        if block := self._file.read(size):
            self._text, self._at = self._text[self._at :] + block, 0
        return bool(block)

    def _move_to(self, end: int) -> None:
        passed = require_utf8(self._text[self._at : end], self._path, self.line, self._key)
        breaks = passed.count("\n")
        self._column = len(passed) - passed.rindex("\n") if breaks else self._column + len(passed)
        self._at, self.line = end, self.line + breaks


_LONGEST_LINE = 2**26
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

    def text(self, name: str, key: str) -> str:
        text = self.get(name, key)
        if not isinstance(text, str):
            raise self.error(f"{name!r} must be a string, but is {json.dumps(text)[:40]}.")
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


def read_lines(path: Path, key: str) -> Iterator[Line]:
    with open_text(path, key) as file:
        start = file.buffer.peek(1).removeprefix(codecs.BOM_UTF8).lstrip()  # type: ignore[attr-defined]
        yield from (_records if start.startswith(b"[") else _lines)(file, path, key)


def _records(file: IO[str], path: Path, key: str) -> Iterator[Line]:
    for where, fields in read_array(file, path, key, _LONGEST_LINE):
        if not isinstance(fields, dict) or not fields:
            raise RecipeError(f"{where}: found {json.dumps(fields)[:40]}. {ARRAY_LAYOUT}")
        yield Line(where, fields)


def _lines(file: IO[str], path: Path, key: str) -> Iterator[Line]:
    for number, text in enumerate(iter(lambda: file.readline(_LONGEST_LINE + 1), ""), start=1):
        where = f"{path}, line {number}"
        if len(text := text.removesuffix("\n")) > _LONGEST_LINE:
            raise RecipeError(f"{where} has more than {_LONGEST_LINE:,} characters. {_LAYOUT}")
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
