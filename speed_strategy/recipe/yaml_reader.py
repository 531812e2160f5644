"""YAML text to plain values.

omegaconf's own reader rejects any string in which `${` doesn't open a valid interpolation, such as a shell prompt.
"""

import re
from typing import Any

import yaml  # type: ignore[import-untyped]

from speed_strategy.recipe.errors import RecipeError

_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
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
    except (yaml.YAMLError, ValueError, LookupError) as error:
        raise RecipeError(f"{source}: invalid YAML: {str(error).splitlines()[0]}.") from error
