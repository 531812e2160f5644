"""Finds the files that data.path and data.validation_path stand for."""

import glob
import os
import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from speed_strategy.recipe.config.builtin import PYTHON_DOCS
from speed_strategy.recipe.config.data import HUB, Source, read_sources
from speed_strategy.recipe.data.documents import BUILT_IN
from speed_strategy.recipe.data.splits import INDEXES, folder_files, hub_files
from speed_strategy.recipe.errors import RecipeError, one_of
from speed_strategy.recipe.text import reading


@dataclass(frozen=True)
class Part:
    """Files that are read as one: a source with a weight, or else all the sources.

    Attributes:
        unread: What else their folders hold, such as other splits, each with its name in the folder.
    """

    name: str
    files: list[Path]
    unread: dict[Path, str]
    weight: float | None = None


def find_parts(value: Any, key: str, evaluates: bool = False) -> list[Part]:
    """In the order given, and within a folder or a pattern by name. `evaluates` chooses a dataset's split."""
    parts = [_expand(source, key, evaluates) for source in read_sources(key, value)]
    if any(part.weight for part in parts):
        return [replace(part, weight=part.weight or 1) for part in parts]
    files = [path for part in parts for path in part.files]
    read = set(files)
    unread = {path: name for part in parts for path, name in part.unread.items() if path not in read}
    return [Part(str(files[0]) if len(files) == 1 else key, files, unread)]


def find_files(value: Any, key: str) -> list[Path]:
    return [path for part in find_parts(value, key) for path in part.files]


def without(part: Part, held_out: list[Part]) -> Part:
    """The validation file is often in the folder of the training files."""
    real = {os.path.realpath(path) for other in held_out for path in other.files}
    kept = [path for path in part.files if os.path.realpath(path) not in real]
    unread = {path: name for path, name in part.unread.items() if os.path.realpath(path) not in real}
    if not kept:
        name = part.name if part.weight else "data.path"
        raise RecipeError(f"data.validation_path has all the files of {name}. Name others, or leave it out.")
    return replace(part, files=kept, unread=unread)


def require_no_repeats(parts: list[Part]) -> None:
    counts = Counter(os.path.realpath(path) for part in parts for path in part.files)
    for path in (path for path, count in counts.items() if count > 1):
        raise RecipeError(
            f"data.path has {path} more than once, so what is held out of it would be trained on too. To repeat it, "
            "name it once with a weight, as in {path: FILE, weight: 2}."
        )


def _expand(source: Source, key: str, evaluates: bool) -> Part:
    path, found = source.path, []
    if path.startswith(HUB):
        files = hub_files(source, key, evaluates)
    elif os.path.isdir(path):
        found = _matching(os.path.join(glob.escape(path), "**"))
        files = folder_files(source, found, key, evaluates) if found else []
    elif path.startswith("builtin:"):
        one_of(key, path, [PYTHON_DOCS])
        files = [BUILT_IN]
    elif "*" in path and not os.path.exists(path):
        files = _matching("*".join(map(glob.escape, path.split("*"))))
    else:
        may_be_name = re.search(r"[/\\][^.]*$", path) and not os.path.exists(os.path.dirname(path))
        with reading(Path(path), key, f", or {HUB}OWNER/NAME for a dataset on the Hub" if may_be_name else ""):
            os.stat(path)
        files = [Path(path)]
    if not files:
        raise RecipeError(f"There is no file for {key} at {path}. Give a file, or a folder or pattern that has some.")
    if (source.split or source.subset) and not (found or path.startswith(HUB)):
        raise RecipeError(f"{path} is no dataset's folder, so it has no splits or subsets. In {key}, leave that out.")
    name = " ".join(filter(None, (path, source.subset, source.split)))
    others = sorted(file for file in set(found) - set(files) if file.name not in INDEXES)
    return Part(name, files, {file: file.relative_to(path).as_posix() for file in others}, source.weight)


def _matching(pattern: str) -> list[Path]:
    # Like a shell, glob passes over hidden files, such as .DS_Store.
    found = [Path(name) for name in glob.glob(pattern, recursive=True) if not os.path.isdir(name)]
    # Windows compares paths without their case, which would give it another order.
    return sorted(found, key=lambda file: file.parts)
