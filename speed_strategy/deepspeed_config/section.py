"""Takes a config's keys one by one, so that each ends up used, reported as ignored, or refused."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, TypeVar

from speed_strategy.config import unknown_name_message

T = TypeVar("T")
AUTO = "auto"


@dataclass
class Source:
    """Where the keys come from, and what there is to report of them."""

    name: str = "the DeepSpeed config"
    # False if there are only keywords.
    has_config: bool = True
    # Maps each key that was given as a keyword to that keyword.
    keywords: dict[str, str] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def label(self, key: str) -> str:
        return self.keywords.get(key) or f"{key} in {self.name}"

    def conflict(self, key: str, value: Any, other: str) -> ValueError:
        return ValueError(f'{self.label(key)} is {value!r}, but {other}. Make them agree, or set the key to "auto".')


class Section:
    """A key that is absent, null or "auto" reads as None."""

    def __init__(self, values: Mapping[str, Any], source: Source, path: str = "") -> None:
        self.values, self.source, self.path = values, source, path
        self._asked: set[str] = set()
        self._children: list[Section] = []

    def key(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name

    def error(self, name: str, problem: str) -> ValueError:
        return ValueError(f"{self.source.label(self.key(name))} {problem}")

    def is_auto(self, name: str) -> bool:
        return isinstance(value := self.values.get(name), str) and value == AUTO

    def get(self, name: str) -> Any:
        self._asked.add(name)
        return None if self.is_auto(name) else self.values.get(name)

    def need(self, name: str, value: T | None) -> T:
        if value is None:
            raise self.error(name, "needs a value.")
        return value

    def wrong(self, name: str, expected: str) -> ValueError:
        return self.error(name, f"must be {expected}, but is {reprlib.repr(self.values[name])}.")

    def section(self, name: str) -> "Section":
        if not isinstance(values := self.get(name), Mapping | None):
            raise self.wrong(name, "a section with keys of its own")
        self._children.append(Section(values or {}, self.source, self.key(name)))
        return self._children[-1]

    def flag(self, name: str) -> bool | None:
        if (value := self.get(name)) is None:
            return None
        if not isinstance(value, int | str) or value not in (True, False, "true", "false"):
            raise self.wrong(name, "true or false")
        return value in (True, "true")

    def number(self, name: str) -> float | None:
        if (value := self.get(name)) is None:
            return None
        if (number := _as_number(value)) is None or number < 0:
            raise self.wrong(name, "a number from 0")
        return number

    def count(self, name: str, least: int = 1) -> int | None:
        if (value := self.get(name)) is None:
            return None
        if (number := _as_number(value)) is None or number < least or not number.is_integer():
            raise self.wrong(name, f"a whole number from {least}")
        return int(number)

    def numbers(self, name: str) -> list[float] | None:
        if (values := self.get(name)) is None:
            return None
        listed = isinstance(values, Sequence) and not isinstance(values, str)
        numbers = [_as_number(value) for value in values] if listed else [None]
        valid = [number for number in numbers if number is not None and number >= 0]
        if not valid or len(valid) < len(numbers):
            raise self.wrong(name, "a list of numbers from 0")
        return [int(number) if number.is_integer() else number for number in valid]

    def text(self, name: str, choices: Sequence[str] = ()) -> str | None:
        if (value := self.get(name)) is None:
            return None
        if not isinstance(value, str) or not value or (choices and value not in choices):
            raise self.wrong(name, f"one of {', '.join(choices)}" if choices else "text")
        return value

    def ignore(self, *names: str) -> None:
        """Accept keys that change no result, and report them as ignored."""
        self._asked.update(names)
        keys = [self.key(name) for name in names if name in self.values]
        self.source.ignored += [self.source.keywords.get(key, key) for key in keys]

    def refuse(self, name: str, remedy: str = "Remove it.", unless: Sequence[Any] = (False,)) -> None:
        """Raise for a key that would change results, unless its value is in `unless` or it is a disabled section."""
        value = self.get(name)
        if isinstance(value, Mapping) and "enabled" in value:
            value = Section(value, self.source, self.key(name)).flag("enabled")
        if value is not None and value not in unless:
            shown = reprlib.repr(self.values[name])
            raise self.error(name, f"is {shown}, which would change results and which speed lacks. {remedy}")

    def skip(self) -> None:
        """Accept all keys without a report, for a section that is turned off."""
        self._asked.update(self.values)

    def refuse_unknown_keys(self) -> None:
        for name in self.values:
            if name not in self._asked:
                where = f"{self.path} in {self.source.name}" if self.path else self.source.name
                raise ValueError(f"In {where}: {unknown_name_message('key', str(name), self._asked)}")
        for child in self._children:
            child.refuse_unknown_keys()


def _as_number(value: Any) -> float | None:
    """Text counts, since a config that has been through YAML 1.1 has 5e8 as text."""
    if isinstance(value, bool) or not isinstance(value, Real | str):
        return None
    try:
        return float(value) if math.isfinite(float(value)) else None
    except (ValueError, OverflowError):
        return None
