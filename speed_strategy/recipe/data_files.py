"""The files that data.path and data.validation_path stand for."""

import glob
import os
from pathlib import Path

from speed_strategy.config import unknown_name_message
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.sections import PYTHON_DOCS
from speed_strategy.recipe.text import reading

BUILT_IN = Path(PYTHON_DOCS)
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".json")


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
