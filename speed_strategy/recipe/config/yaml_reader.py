"""YAML text to plain values.

omegaconf's own reader rejects any string in which `${` doesn't open a valid interpolation, such as a shell prompt.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped]

from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.text import read_text, reading

_TAG = "tag:yaml.org,2002:"
_MOST_BYTES = 2**18
_MOST_VALUES = 10_000
_MOST_LEVELS = 32


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._values = self._level = self._deepest = 0
        # Of each finished node, how many values it stands for and how many levels they take, aliases written out.
        self._sizes: dict[yaml.Node, tuple[int, int]] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        event: Any = self.peek_event()
        mark: Any = event.start_mark
        if isinstance(event, yaml.AliasEvent):
            node: Any = super().compose_node(parent, index)
            if node not in self._sizes:
                raise yaml.MarkedYAMLError(problem="an alias refers to itself", problem_mark=mark)
            self._count(*self._sizes[node], mark)
            return node
        values, deepest, self._deepest = self._values, self._deepest, 0
        self._count(1, 1, mark)
        self._level += 1
        node = super().compose_node(parent, index)
        self._level -= 1
        self._sizes[node] = self._values - values, self._deepest - self._level
        self._deepest = max(self._deepest, deepest)
        return node

    def _count(self, values: int, levels: int, mark: Any) -> None:
        self._values += values
        self._deepest = max(self._deepest, self._level + levels)
        if self._values > _MOST_VALUES:
            problem = f"it has more than {_MOST_VALUES:,} keys and values, counting each use of an alias"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)
        if self._deepest > _MOST_LEVELS:
            raise yaml.MarkedYAMLError(problem=f"it is nested more than {_MOST_LEVELS} deep", problem_mark=mark)

    def compose_mapping_node(self, anchor: Any) -> Any:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue  # The constructor refuses these.
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} appears twice", problem_mark=key.start_mark)
            seen.add(key.value)
            if key.tag != _TAG + "merge":
                key.tag = _TAG + "str"  # YAML would read the keys `on` and `1` as a boolean and a number.
        return node


# YAML 1.1 reads 3e-4 as text, and a folder called 2024-01-01 as a date.
_Loader.add_implicit_resolver(_TAG + "float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789")
_Loader.add_constructor(_TAG + "timestamp", lambda loader, node: node.value)


def read_yaml(path: Path) -> Any:
    with reading(path, "the recipe"):
        size = os.path.getsize(path)
    if size > _MOST_BYTES:
        raise RecipeError(f"{path} has {size:,} bytes, and a recipe may have {_MOST_BYTES:,}. Is it the right file?")
    return parse_yaml(read_text(path, "the recipe"), str(path))


def line_of(path: Path, names: Sequence[str]) -> int:
    """The line of the key that `names` lead to, or of the last of them that isn't merged in from elsewhere."""
    node: Any = yaml.compose(read_text(path, "the recipe"), Loader=_Loader)
    line = 1
    for name in names:
        if (entry := next((entry for entry in node.value if entry[0].value == name), None)) is None:
            break
        node, line = entry[1], entry[0].start_mark.line + 1
    return line


def parse_yaml(text: str, source: str) -> Any:
    """Parse one YAML document. `source` says in errors where the text came from."""
    try:
        return yaml.load(text, Loader=_Loader)
    except yaml.MarkedYAMLError as error:
        problem = error.problem
        if error.context and error.context_mark:
            problem = f"{error.context} from line {error.context_mark.line + 1}, {problem}"
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise RecipeError(f"{source}{line}: invalid YAML: {problem}.") from error
    except yaml.reader.ReaderError as error:
        number = text.count("\n", 0, error.position) + 1
        raise RecipeError(f"{source}, line {number}: invalid YAML: remove character {error.character:#x}.") from error
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError) as error:
        raise RecipeError(f"{source}: invalid YAML: {str(error).splitlines()[0]}.") from error
