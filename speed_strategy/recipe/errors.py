"""The error that the `speed` command shows without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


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
