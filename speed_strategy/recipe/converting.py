"""What the commands that convert checkpoints share."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from speed_strategy.checkpoint.errors import CheckpointError
from speed_strategy.checkpoint.location import Location
from speed_strategy.recipe.errors import RecipeError, blame
from speed_strategy.recipe.text import printable


@contextmanager
def reporting() -> Iterator[None]:
    try:
        yield
    except (CheckpointError, OSError) as error:
        raise RecipeError(str(error)) from error


def locate(url: str) -> Location:
    with blame(f"Cannot open {url}", "Give a path, or a URL that fsspec knows."):
        return Location.of(url)


def new_output(url: str, may_be_empty_folder: bool = False) -> Location:
    out = locate(url)
    if out.exists() and not (may_be_empty_folder and out.is_folder() and not out.sizes()):
        raise RecipeError(f"{out} exists already. Remove it, or choose another name.")
    return out


def tell(message: str) -> None:
    print(printable(message, sys.stdout.encoding))
