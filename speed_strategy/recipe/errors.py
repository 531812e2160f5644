"""The error that the `speed` command shows without a traceback, and the common checks that raise it."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib import metadata, util

from packaging.version import Version

from speed_strategy.config import unknown_name_message

# As in pyproject.toml. Exports go through their conversions of weight names, which older versions lack.
OLDEST = {"transformers": "5.10", "peft": "0.20", "bitsandbytes": "0.50"}


class RecipeError(Exception):
    """A fault in the recipe, or in something it names, that the user can correct."""


class PreferenceData(RecipeError):
    """Records with a chosen and a rejected answer were read as examples with one."""


@contextmanager
def blame(what_failed: str, remedy: str) -> Iterator[None]:
    """Report whatever a library raises on the user's input: transformers and torch use many exception types."""
    try:
        yield
    except RecipeError:
        raise
    except Exception as error:
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        if len(reason) > 400:
            reason = reason[:400] + "..."
        raise RecipeError(f"{what_failed} ({reason.rstrip('.')}). {remedy}") from error


def require_package(name: str, user: str) -> None:
    """Check for a package of the `recipes` extra without importing it, which takes seconds."""
    oldest = OLDEST[name]
    if util.find_spec(name) is None or Version(metadata.version(name)) < Version(oldest):
        raise RecipeError(f"{user} needs {name} {oldest} or later. Install it with: pip install '{name}>={oldest}'")


def require(key: str, value: object, holds: bool, expected: str) -> None:
    if not holds:
        raise RecipeError(f"{key} must be {expected}, but is {value!r}.")


def at_least(key: str, value: float, least: int) -> None:
    require(key, value, least <= value < math.inf, f"at least {least}" if value < least else "finite")


def positive(key: str, value: float) -> None:
    require(key, value, 0 < value < math.inf, "above 0" if value <= 0 else "finite")


def one_of(key: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise RecipeError(unknown_name_message(key, value, choices))
