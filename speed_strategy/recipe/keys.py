"""Every key of a recipe, by its dotted name, with its type."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

from speed_strategy.recipe.schema import OBJECT_SECTIONS, Recipe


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
