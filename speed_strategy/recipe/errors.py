"""The error that the `speed` command shows without a traceback, and two common ways to raise it."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata, util

from packaging.version import Version

# As in pyproject.toml. Exports go through their conversions of weight names, which older versions lack.
OLDEST = {"transformers": "5.10", "peft": "0.20"}


class RecipeError(Exception):
    """A fault in the recipe, or in something it names, that the user can correct."""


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
