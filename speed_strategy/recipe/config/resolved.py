"""A recipe as a run has used it, in a form that means the same from any working folder."""

import os
import re
from dataclasses import MISSING, asdict, fields
from functools import partial
from typing import Any

import yaml  # type: ignore[import-untyped]

from speed_strategy.recipe.config.data import FILES_KEYS, map_paths
from speed_strategy.recipe.config.schema import KEY_TYPES, NAME_OR_FOLDER_KEYS, PATH_KEYS, Recipe, is_section

# These have no say in what is trained, or how.
_INCIDENTAL = ("resume", "output_dir", "tensorboard", "logger", "sample", "trainer.keep_best")


def resolved_values(recipe: Recipe) -> dict[str, Any]:
    values = asdict(recipe)
    for key in (*PATH_KEYS, *NAME_OR_FOLDER_KEYS):
        parent, _, name = key.rpartition(".")
        section = values[parent] if parent else values
        if name in section:
            absolute = partial(_absolute, is_path=key in PATH_KEYS)
            section[name] = map_paths(section[name], absolute) if key in FILES_KEYS else absolute(section[name])
    if recipe.resume is True:
        values["resume"] = None
    if recipe.module.class_path:
        del values["model"], values["data"]
    return values


def _absolute(value: Any, is_path: bool) -> Any:
    if isinstance(value, str) and not value.startswith("builtin:") and (is_path or os.path.isdir(value)):
        return os.path.realpath(value)
    return value


def first_difference(stored: dict[str, Any], values: dict[str, Any], prefix: str = "") -> str | None:
    """The first key that matters and differs. One that only this version has counts as stored with its default."""
    for name in {**stored, **values}:
        key, new = f"{prefix}{name}", values.get(name)
        if key in _INCIDENTAL:
            continue
        if name not in stored and key not in KEY_TYPES:
            return key
        if (old := stored[name] if name in stored else _default(key)) == new:
            continue
        if not (isinstance(old, dict) and isinstance(new, dict)):
            return key
        if found := first_difference(old, new, f"{key}."):
            return found
    return None


def _default(key: str) -> Any:
    if is_section(key):
        return {}
    parent, _, name = key.rpartition(".")
    (field,) = (field for field in fields(KEY_TYPES.get(parent, Recipe)) if field.name == name)
    return field.default if field.default_factory is MISSING else field.default_factory()


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> Any:
        # To a recipe's reader 3e-4 is a number, which PyYAML wouldn't know to put in quotes.
        plain = re.fullmatch(r"[A-Za-z_/][\w./:-]*", text)
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if plain else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def to_yaml(values: object) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)
