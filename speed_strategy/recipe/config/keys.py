"""Every key of a recipe, by its dotted name, with its type."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

from speed_strategy.config import unknown_name_message
from speed_strategy.recipe.config.schema import OBJECT_SECTIONS, Recipe


def _walk_schema(section: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for field in fields(section):
        yield prefix + field.name, field.type
        if is_dataclass(field.type):
            yield from _walk_schema(field.type, f"{prefix}{field.name}.")


KEY_TYPES = dict(_walk_schema(Recipe))
# Each holds a path or a list of them.
FILES_KEYS = ("data.path", "data.validation_path")
PATH_KEYS: tuple[str, ...] = (
    *FILES_KEYS,
    "data.chat_template",
    "data.cache_dir",
    "output_dir",
    "resume",
    "speed.config",
)
PATH_KEYS += tuple(f"{key}.folder" for key in OBJECT_SECTIONS)
NAME_OR_FOLDER_KEYS = ("model.pretrained", "data.tokenizer")


def is_section(key: str) -> bool:
    return is_dataclass(KEY_TYPES.get(key)) or KEY_TYPES.get(key) == dict[str, Any]


def unknown_keys(values: dict[str, Any], parents: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """Each as the names that lead to it."""
    for name, value in values.items():
        key = ".".join(names := (*parents, name))
        if key not in KEY_TYPES or "." in name:
            yield names
        elif is_dataclass(KEY_TYPES[key]) and isinstance(value, dict):
            yield from unknown_keys(value, names)


def unknown_key_message(names: tuple[str, ...]) -> str:
    key, name = ".".join(names), names[-1]
    prefix = key.removesuffix(name)
    if key == "extends":
        return "extends belongs in a recipe's file, not in an override."
    if key in KEY_TYPES:
        section, _, leaf = key.partition(".")
        return f"Unknown key {key!r}. In a file, write `{leaf}:` indented under `{section}:`."
    for known in KEY_TYPES:
        if known.rpartition(".")[2] == name:
            return f"Unknown key {key!r}. Did you mean {known!r}?"
    siblings = [known for known in KEY_TYPES if known.startswith(prefix) and "." not in known[len(prefix) :]]
    return unknown_name_message("key", key, siblings if prefix else [*siblings, "extends"])
