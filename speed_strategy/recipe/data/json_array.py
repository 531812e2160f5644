"""The items of a file that is one JSON array, without holding more of it than the longest item takes.

`json` parses each item. A streaming library such as ijson would refuse the NaN that Python writes for a missing value.
"""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.text import require_utf8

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
