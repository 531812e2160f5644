"""The objects of a JSON-lines file, or of a JSON array, one at a time."""

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import ijson

from speed_strategy.config import unknown_name_message
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.text import open_text, require_utf8

_BLOCK = 2**16
_MOST_LEVELS = 512
_BEFORE_OBJECT = re.compile(r'(?=\{\s*")')
_ARRAY_LAYOUT = 'The file must be one JSON array of objects, such as [{"text": "Some text."}].'
_LONGEST_RECORD = 2**26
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
    array = _ArrayBuilder(path)
    # Not the C backend: it changes half of a surrogate pair without an error, and crashes on a very long integer.
    parser = ijson.get_backend("python").basic_parse_coro(array, use_float=True)
    try:
        # The parser searches an unfinished string again for each piece, so pieces grow with the record.
        while text := file.readline(max(_BLOCK, array.size // 4)):
            # The parser frees its buffer only when a piece ends outside a string.
            for piece in filter(None, _BEFORE_OBJECT.split(require_utf8(text, path, array.line, key))):
                parser.send(piece.encode())
                array.passed(piece)
                yield from array.finished
                array.finished.clear()
        parser.close()
    except (ijson.JSONError, ValueError) as error:
        raise RecipeError(f"{array.where}: invalid JSON ({str(error)[:80]}). {_ARRAY_LAYOUT}") from error
    finally:
        with suppress(ijson.JSONError, ValueError):  # The caller may stop before the array ends.
            parser.close()


class _ArrayBuilder:
    """Makes records of ijson's events. A place has the record's number, since the array may be on one line."""

    def __init__(self, path: Path) -> None:
        self.line, self.size = 1, 0
        self.finished: list[Line] = []
        self._path, self._number, self._level = path, 1, 0
        self._record, self._start = ijson.ObjectBuilder(), ""

    @property
    def where(self) -> str:
        return f"{self._path}, line {self.line}, record {self._number}"

    def passed(self, text: str) -> None:
        self.size += len(text)
        if self.size > _LONGEST_RECORD:
            where = self._start if self.finished or self._level > 1 else self.where
            raise RecipeError(f"{where} has more than {_LONGEST_RECORD:,} characters. {_ARRAY_LAYOUT}")
        self.line += text.endswith("\n")

    def send(self, event: tuple[str, Any]) -> None:
        before = self._level
        self._level += event[0].startswith("start_") - event[0].startswith("end_")
        if self._level > _MOST_LEVELS:
            raise ValueError(f"nested more than {_MOST_LEVELS} deep")
        if not (before and self._level):  # The array's own brackets.
            return
        if before == 1:
            self._record, self._start, self.size = ijson.ObjectBuilder(), self.where, 0
        self._record.event(*event)
        if self._level == 1:
            if not isinstance(fields := self._record.value, dict) or not fields:
                raise RecipeError(f"{self._start}: found {json.dumps(fields)[:40]}. {_ARRAY_LAYOUT}")
            self.finished.append(Line(self._start, fields))
            self._number += 1


def _lines(file: IO[str], path: Path, key: str) -> Iterator[Line]:
    for number, text in enumerate(iter(lambda: file.readline(_LONGEST_RECORD + 1), ""), start=1):
        where = f"{path}, line {number}"
        if len(text := text.removesuffix("\n")) > _LONGEST_RECORD:
            raise RecipeError(f"{where} has more than {_LONGEST_RECORD:,} characters. {_LAYOUT}")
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
