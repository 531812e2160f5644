"""A recipe file's values, on top of those of the recipes that it extends."""

import os
from pathlib import Path
from typing import Any

from omegaconf import MISSING

from speed_strategy.recipe.config.builtin import find_recipe
from speed_strategy.recipe.config.keys import (
    FILES_KEYS,
    NAME_OR_FOLDER_KEYS,
    PATH_KEYS,
    is_section,
    unknown_key_message,
    unknown_keys,
)
from speed_strategy.recipe.config.schema import OBJECT_SECTIONS
from speed_strategy.recipe.config.yaml_reader import line_of, read_yaml
from speed_strategy.recipe.errors import RecipeError

_MOST_FILES = 16


def read_values(path: Path, extended_by: tuple[Path, ...] = ()) -> dict[str, Any]:
    chain = (*extended_by, path)
    if any(path.samefile(other) for other in extended_by):
        raise RecipeError(f"A recipe extends itself: {' extends '.join(map(str, chain))}. Remove one `extends`.")
    if len(chain) > _MOST_FILES:
        raise RecipeError(f"{chain[0]} starts a chain of more than {_MOST_FILES} recipes that extend one another.")
    values = _unshared(read_yaml(path))
    if not isinstance(values, dict):
        raise RecipeError(f"{path} holds no recipe. It needs the sections model, data and trainer, as YAML keys.")
    _anchor_paths(values, path.parent)
    name = values.pop("extends", None)
    for names in unknown_keys(values):
        raise RecipeError(f"{path}, line {line_of(path, names)}: {unknown_key_message(names)}")
    if name is None:
        return values
    if not isinstance(name, str):
        raise RecipeError(f"In {path}, extends must be one recipe's name or path, but is {name!r}.")
    try:
        base = find_recipe(name, path.parent)
    except RecipeError as error:
        raise RecipeError(f"{path} extends {name}. {error}") from error
    return _merged(read_values(base, chain), values)


def _unshared(value: Any) -> Any:
    """An alias is the very object that it names, so a change to one would change both."""
    return {key: _unshared(item) for key, item in value.items()} if isinstance(value, dict) else value


def _merged(base: dict[str, Any], changes: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Only sections merge. Half of one schedule and half of another would be neither."""
    merged = dict(base)
    for name, value in changes.items():
        merges = is_section(prefix + name) and isinstance(value, dict) and isinstance(base.get(name), dict)
        merges = merges and "class_path" not in value  # Another class takes other arguments.
        merged[name] = _merged(base[name], value, f"{prefix}{name}.") if merges else value
    return merged


def _anchor_paths(values: dict[str, Any], folder: Path) -> None:
    """Make the file's paths relative to the file, so that it works from any working folder."""
    for key in OBJECT_SECTIONS:
        if isinstance(section := values.get(key), dict) and "class_path" in section:
            values[key] = {"folder": "."} | section
    for key in (*PATH_KEYS, *NAME_OR_FOLDER_KEYS):
        parent, _, name = key.rpartition(".")
        section = values.get(parent) if parent else values
        if isinstance(section, dict) and name in section:
            value = section[name]
            several = key in FILES_KEYS and isinstance(value, list)
            section[name] = [_anchored(key, v, folder) for v in value] if several else _anchored(key, value, folder)


def _anchored(key: str, value: Any, folder: Path) -> Any:
    if not isinstance(value, str) or value in ("", MISSING) or value.startswith("builtin:"):
        return value
    anchored = os.path.join(folder, os.path.expanduser(value))
    return anchored if key in PATH_KEYS or value.startswith(".") or os.path.isdir(anchored) else value
