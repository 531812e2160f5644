"""Text on its way in from the user's files and out to the terminal."""

import gzip
import sys
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TextIO

from speed_strategy.recipe.errors import RecipeError


def read_text(path: Path, what: str) -> str:
    """Read a UTF-8 file, without its byte-order mark and with every line ending as a newline."""
    with open_text(path, what) as file:
        return require_utf8(file.read(), path, 1, what)


@contextmanager
def open_text(path: Path, what: str) -> Iterator[IO[str]]:
    """What is read must pass `require_utf8`. The decoder reads ahead, so its own error couldn't name the line."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with reading(path, what), opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
        yield file


def require_utf8(text: str, path: Path, first_line: int, what: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line = first_line + text.count("\n", 0, error.start)
        raise RecipeError(f"{path}, line {line}: {what} is not UTF-8 text. Save it as UTF-8.") from error
    return text


@contextmanager
def reading(path: Path, what: str, otherwise: str = "") -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        remedy = f"Give the path of a readable file{otherwise}."
        raise RecipeError(f"Cannot read {what} at {path}: {reason}. {remedy}") from error


def say(text: str, file: TextIO | None = None) -> None:
    file = file or sys.stdout
    print(printable(text, file.encoding), file=file, flush=True)


def printable(text: str, encoding: str | None) -> str:
    """Spell out as escapes the characters that a terminal would obey, or that `encoding` lacks."""
    shown = "".join(ascii(char)[1:-1] if _is_control(char) else char for char in text)
    encoding = encoding or "utf-8"
    return shown.encode(encoding, errors="backslashreplace").decode(encoding)


def _is_control(char: str) -> bool:
    reorders_line = "\u202a" <= char <= "\u202e" or "\u2066" <= char <= "\u2069"
    return reorders_line or (unicodedata.category(char) == "Cc" and char not in "\n\t")
