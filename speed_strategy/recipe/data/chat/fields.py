"""Finds the fields that hold a record's parts, and keeps track of those that are left."""

import json
from collections.abc import Iterable
from typing import Any

from speed_strategy.config import unknown_name_message
from speed_strategy.recipe.config.data import DataSection
from speed_strategy.recipe.data.json_records import Line, shown

SYSTEM = ("system", "system_prompt")
SIDES = ("chosen", "rejected")
# The first name of each is the key's default, which stands for them all.
_USUAL = {
    "messages_field": ("messages", "conversations", "conversation"),
    "prompt_field": ("prompt", "question", "instruction", "input"),
    "response_field": ("response", "completion", "output", "answer"),
}
_KNOWN = {"context", "history", *SYSTEM, *SIDES}.union(*_USUAL.values())
_MEDIA = {f"{kind}{end}" for kind in ("image", "audio", "video") for end in ("", "s", "_url", "_urls", "_path")}


class Fields:
    """The fields of a line. Each can be taken once."""

    def __init__(self, line: Line, data: DataSection) -> None:
        self.data, self.used = data, set(data.ignore_fields)
        # A spreadsheet's headings often have capitals.
        fixed = {*self.used, *(getattr(data, key) for key in _USUAL)}
        free = _KNOWN - line.fields.keys()
        names = (name.lower() if name.lower() in free and name not in fixed else name for name in line.fields)
        self.line = Line(line.where, dict(zip(names, line.fields.values(), strict=True)))

    def find(self, key: str) -> str | None:
        """The field for the data section's `key`. A table's row also has the other rows' fields, but empty."""
        named, fields = getattr(self.data, key), self.line.fields
        usual = [name for name in _USUAL[key] if name not in self.data.ignore_fields]
        present = [name for name in (usual if named == _USUAL[key][0] else [named]) if name in fields]
        return min(present, key=lambda name: (is_empty(fields[name]), fields[name] is None), default=None)

    def has(self, name: str | None) -> bool:
        return name is not None and name not in self.data.ignore_fields and not is_empty(self.line.fields.get(name))

    def holds_preference(self) -> bool:
        return all(name in self.line.fields for name in SIDES) and any(map(self.has, SIDES))

    def holds_dialogue(self) -> bool:
        data, fields = self.data, self.line.fields
        if any(getattr(data, key) != names[0] for key, names in _USUAL.items()):
            return True
        if data.text_field in fields and data.format == "chat":
            messages, *pair = (self.has(self.find(key)) for key in _USUAL)
            return messages or all(pair) or self.holds_preference()
        if data.text_field in fields:
            # Alpaca's own file has, beside its fields, a text that was made of them.
            return data.text_field == DataSection.text_field and {"instruction", "output"} <= fields.keys()
        return data.format == "chat" or self.holds_preference() or any(map(self.find, _USUAL))

    def require(self, key: str) -> tuple[str, Any]:
        name = self.find(key) or getattr(self.data, key)
        self.used.add(name)
        if name not in self.line.fields and name == _USUAL["messages_field"][0]:
            raise self.line.error(
                f"{unknown_name_message(f'data.{key}', name, self.line.fields)} For prompts with answers, set "
                "data.prompt_field and data.response_field."
            )
        return name, self.line.get(name, f"data.{key}")

    def take(self, name: str) -> Any:
        value = None if name in self.used else self.line.fields.get(name)
        self.used.add(name)
        return None if is_empty(value) else value

    def text(self, name: str) -> str:
        if not isinstance(value := self.take(name), str | None):
            raise self.line.error(
                f"{name!r} must be a string, but is {shown(value)}. Correct it, or add data.ignore_fields=[{name}]."
            )
        return value or ""

    def unused(self) -> list[str]:
        return unused_fields(self.line, self.used, self.data)


def unused_fields(line: Line, used: Iterable[str], data: DataSection) -> list[str]:
    known = {*used, *data.ignore_fields}
    names = [name for name, value in line.fields.items() if name not in known and not is_empty(value)]
    for name in names:
        if name.lower() in _MEDIA or _is_stored_file(line.fields[name]):
            raise line.error(
                f"{name!r} holds media, and a recipe trains on text alone. Remove the record, or train without the "
                f"field with data.ignore_fields=[{name}]."
            )
    return names


def _is_stored_file(value: Any) -> bool:
    """As `datasets` keeps an image, a sound or a video."""
    if isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, dict) and isinstance(value.get("bytes"), bytes)


def parsed(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def is_empty(value: Any) -> bool:
    return value in (None, "", [], {})
