"""Makes a validated `Recipe` of a recipe's file, the files that it extends, and the command's overrides."""

import os
import re
from collections.abc import Sequence
from dataclasses import is_dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast, get_origin

from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from speed_strategy._compat import tree_map_only
from speed_strategy.recipe.config.builtin import find_recipe
from speed_strategy.recipe.config.data import FILES_KEYS, map_paths, read_sources
from speed_strategy.recipe.config.deepspeed import apply_deepspeed
from speed_strategy.recipe.config.schema import (
    KEY_TYPES,
    NAME_OR_FOLDER_KEYS,
    OBJECT_SECTIONS,
    PATH_KEYS,
    Recipe,
    is_section,
    missing_key_message,
    unknown_key_message,
    unknown_keys,
)
from speed_strategy.recipe.config.techniques import SECTIONS
from speed_strategy.recipe.config.trainer import LENGTH_KEYS
from speed_strategy.recipe.config.yaml_reader import line_of, parse_yaml, read_yaml
from speed_strategy.recipe.errors import RecipeError

_TEXT_TYPES = (str, str | None, bool | str | None)
_TYPE_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    float | None: "a number or null",
    int | None: "a whole number or null",
    int | str: "auto or a whole number",
    list[float]: "a list of numbers",
    list[Any]: "a list",
}
_MOST_FILES = 16


def load_recipe(path: Path, overrides: Sequence[str] = ()) -> Recipe:
    """Read the recipe at `path`, apply `key=value` overrides in order, and validate the result."""
    return recipe_of(read_values(path), overrides)


def recipe_of(values: dict[str, Any], overrides: Sequence[str] = ()) -> Recipe:
    for override in overrides:
        _apply_override(values, override)
    apply_deepspeed(values)
    for names in unknown_keys(values):
        raise RecipeError(unknown_key_message(names))
    _check_section(values)
    return _build(values)


def _apply_override(values: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals or not all(key.split(".")):
        raise RecipeError(f"The override {override!r} is not of the form key=value, as in trainer.max_steps=20.")
    value: Any
    if key in FILES_KEYS and text != "null":
        is_yaml = text[:1] + text[-1:] in ("[]", "{}")
        value = map_paths(parse_yaml(text, f"The override {override!r}") if is_yaml else text, os.path.expanduser)
    elif key == "speed.config" and text != "null" and not text.startswith("{"):
        value = text
    elif key == "resume" and text.lower() in ("true", "false"):
        value = text.lower() == "true"
    elif KEY_TYPES.get(key) in _TEXT_TYPES and (text != "null" or KEY_TYPES[key] is str):
        # The shell has already taken the quotes off, so YAML would cut `Note: see #1` to pieces.
        value = os.path.expanduser(text) if key in (*PATH_KEYS, *NAME_OR_FOLDER_KEYS) else text
    else:
        value = parse_yaml(text, f"The override {override!r}")
    *parents, name = key.split(".")
    for depth, parent in enumerate(parents, start=1):
        if values.get(parent) is None:
            values[parent] = {}
        values = values[parent]
        if not isinstance(values, dict):
            raise RecipeError(f"Cannot set {key}: {'.'.join(parents[:depth])} is {values!r}, which has no keys.")
    values[name] = value
    if parents == ["trainer"]:
        _replace_length(values, {name: value})


def _replace_length(trainer: dict[str, Any], changes: dict[str, Any]) -> None:
    """A length in steps takes the place of an earlier one in epochs, and the other way round."""
    if any(changes.get(key) is not None for key in LENGTH_KEYS):
        trainer.update({key: changes.get(key) for key in LENGTH_KEYS})


def _check_section(values: dict[str, Any], prefix: str = "") -> None:
    """Catch what omegaconf would accept silently, or report badly. Empty sections become `{}`."""
    for name, value in values.items():
        key = prefix + name
        expected = KEY_TYPES[key]
        if value == MISSING:
            raise RecipeError(missing_key_message(key))
        if expected in (int, int | str, int | None) or key in ("speed", "model.lora", *SECTIONS):
            value = values[name] = tree_map_only(float, _as_whole_number, value)
        if key in FILES_KEYS:
            if value is not None or key == "data.path":
                read_sources(key, value)
        elif is_section(key):
            if value is None:
                value = values[name] = {}
            if not isinstance(value, dict):
                raise RecipeError(f"{key} must be a section with keys of its own, but is {value!r}.")
            if is_dataclass(expected):
                _check_section(value, key + ".")
        elif expected in _TEXT_TYPES:
            if (value == "" and key != "sample.prompt") or (value is None and expected is str):
                raise RecipeError(f"{key} is empty. Give it a value, or leave it out.")
            if not isinstance(value, expected):
                raise RecipeError(f"{key} must be text, but is {value!r}. If that is the text, put it in quotes.")
        elif expected is bool:
            if not isinstance(value, bool):
                raise RecipeError(_wrong_type_message(key, value))
        elif value is None and expected == list[Any]:
            values[name] = []
        elif isinstance(value, bool | dict) or isinstance(value, list) != (get_origin(expected) is list):
            raise RecipeError(_wrong_type_message(key, value))


def _as_whole_number(value: float) -> float:
    """People write a size as 5e8, which YAML reads as a float."""
    return int(value) if value.is_integer() and abs(value) < 2**63 else value


def _build(values: dict[str, Any]) -> Recipe:
    config = OmegaConf.structured(Recipe)
    for key, expected in KEY_TYPES.items():
        if is_dataclass(expected):
            config[key] = OmegaConf.structured(expected)
            continue
        parent, _, name = key.rpartition(".")
        section = values.get(parent, {}) if parent else values
        if name in section:
            try:
                OmegaConf.update(config, key, tree_map_only(str, _without_interpolation, section[name]), merge=False)
                # A value with `${` in it has its type checked only when it is read.
                OmegaConf.to_container(config, resolve=True)
            except (OmegaConfBaseException, OverflowError) as error:
                raise RecipeError(_wrong_type_message(key, section[name])) from error
    if missing := OmegaConf.missing_keys(config):
        raise RecipeError(missing_key_message(min(missing)))
    return cast(Recipe, OmegaConf.to_object(config))


def _without_interpolation(text: str) -> str:
    """Escape `${`, so that text stays text and a recipe can't read the environment."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _wrong_type_message(key: str, value: object) -> str:
    return f"{key} must be {_TYPE_NAMES.get(KEY_TYPES[key], 'made of plain YAML values')}, but is {value!r}."


def read_values(path: Path, extended_by: tuple[Path, ...] = ()) -> dict[str, Any]:
    """The file's values, on top of those of the recipes that it extends."""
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
    if prefix == "trainer.":
        _replace_length(merged, changes)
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
            anchor = partial(_anchored, key, folder=folder)
            section[name] = map_paths(section[name], anchor) if key in FILES_KEYS else anchor(section[name])


def _anchored(key: str, value: Any, folder: Path) -> Any:
    if not isinstance(value, str) or value in ("", MISSING) or value.startswith("builtin:"):
        return value
    anchored = os.path.join(folder, os.path.expanduser(value))
    return anchored if key in PATH_KEYS or value.startswith(".") or os.path.isdir(anchored) else value
