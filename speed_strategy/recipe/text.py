"""Text on its way in from the user's files and out to the terminal."""

import unicodedata
from pathlib import Path

from speed_strategy.recipe.errors import RecipeError


def read_text(path: Path, what: str) -> str:
    """Read a UTF-8 file, without its byte-order mark and with every line ending as a newline."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise RecipeError(f"{path}, line {line}: {what} is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise RecipeError(f"Cannot read {what} at {path}: {reason}. Give the path of a readable file.") from error


def printable(text: str, encoding: str | None) -> str:
    """Spell out as escapes the characters that a terminal would obey, or that `encoding` lacks."""
    shown = "".join(ascii(char)[1:-1] if _is_control(char) else char for char in text)
    encoding = encoding or "utf-8"
    return shown.encode(encoding, errors="backslashreplace").decode(encoding)


def _is_control(char: str) -> bool:
    reorders_line = "\u202a" <= char <= "\u202e" or "\u2066" <= char <= "\u2069"
    return reorders_line or (unicodedata.category(char) == "Cc" and char not in "\n\t")
