"""Checks on one recipe key's value."""

import math
from collections.abc import Sequence

from speed_strategy.config import unknown_name_message
from speed_strategy.recipe.errors import RecipeError


def require(key: str, value: object, holds: bool, expected: str) -> None:
    if not holds:
        raise RecipeError(f"{key} must be {expected}, but is {value!r}.")


def at_least(key: str, value: float, least: int) -> None:
    require(key, value, least <= value < math.inf, f"at least {least}" if value < least else "finite")


def positive(key: str, value: float) -> None:
    require(key, value, 0 < value < math.inf, "above 0" if value <= 0 else "finite")


def one_of(key: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise RecipeError(unknown_name_message(key, value, choices))
