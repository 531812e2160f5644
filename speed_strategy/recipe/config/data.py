"""A recipe's `data` section."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

from speed_strategy.recipe.config.builtin import CHATML, NO_TEMPLATE
from speed_strategy.recipe.errors import RecipeError, at_least, one_of, require

# Each holds a source or a list of them.
FILES_KEYS = ("data.path", "data.validation_path")
HUB = "hub:"
_HUB_NAME = re.compile(rf"({HUB}\w[\w.-]*/\w[\w.-]*)(?::(.+))?")


@dataclass(frozen=True)
class Source:
    """In a recipe it is a mapping with these keys, or the path alone."""

    path: str
    split: str | None = None
    subset: str | None = None
    weight: float | None = None


@dataclass(kw_only=True)
class DataSection:
    # Each is a source or a list of them, for which omegaconf has no type.
    path: Any = None
    validation_path: Any = None
    format: str = "auto"
    text_field: str = "text"
    messages_field: str = "messages"
    prompt_field: str = "prompt"
    response_field: str = "response"
    ignore_fields: list[str] = field(default_factory=list)
    chat_template: str | None = None
    cache_dir: str | None = None
    tokenizer: str | None = None
    sequence_length: int = 512
    packing: bool = True
    separate_documents: bool = False
    padding_free: bool = False
    batch_size: int = 8
    validation_fraction: float = 0.05

    def __post_init__(self) -> None:
        one_of("data.format", self.format, ("auto", "text", "chat"))
        if self.chat_template is not None and self.chat_template.startswith("builtin:"):
            one_of("data.chat_template", self.chat_template, (CHATML, NO_TEMPLATE))
        if self.padding_free and self.packing:
            raise RecipeError("data.padding_free is for examples that aren't packed. Add data.packing=false.")
        at_least("data.sequence_length", self.sequence_length, 2)
        at_least("data.batch_size", self.batch_size, 1)
        fraction = self.validation_fraction
        require("data.validation_fraction", fraction, 0 < fraction < 1, "above 0 and below 1")


def read_sources(key: str, value: Any) -> list[Source]:
    entries = value if isinstance(value, list) and value else [value]
    return [_source(key, entry if isinstance(entry, dict) else {"path": entry}) for entry in entries]


def _source(key: str, entry: dict[str, Any]) -> Source:
    for name in entry:
        one_of(f"{key} key", str(name), [each.name for each in fields(Source)])
    path, split, subset, weight = (entry.get(each.name) for each in fields(Source))
    if path in (None, "", []):
        raise RecipeError(
            f"{key} is empty. Give it a {'path' if entry.keys() - {'path'} else 'value, or leave it out'}."
        )
    if not isinstance(path, str):
        raise RecipeError(f"{key} must be a path or a list of them, but is {path!r}. If that is one, put it in quotes.")
    for name in ("split", "subset"):
        require(f"A {name} in {key}", entry.get(name), isinstance(entry.get(name), str | None), "text, in quotes")
    if weight is not None:
        if key != "data.path":
            raise RecipeError(f"{key} takes no weight, since each of its examples counts once. Remove that.")
        require(f"The weight of {path}", weight, type(weight) in (int, float) and 0 < weight < math.inf, "above 0")
    if path.startswith(HUB):
        if not (named := _HUB_NAME.fullmatch(path)) or (named[2] and split):
            raise RecipeError(f"{key} has {path}. Write {HUB}OWNER/NAME, with at most one split, as in {HUB}a/b:test.")
        path, split = named[1], named[2] or split
    return Source(path, split, subset, weight)


def map_paths(value: Any, change: Callable[[Any], Any]) -> Any:
    """The value of one of FILES_KEYS, with each path on a disk changed."""
    if isinstance(value, list):
        return [map_paths(entry, change) for entry in value]
    if isinstance(value, dict):
        return {name: map_paths(item, change) if name == "path" else item for name, item in value.items()}
    return change(value) if isinstance(value, str) and not value.startswith(HUB) else value
