"""What several commands do with their arguments and errors."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from speed_strategy.checkpoint.errors import CheckpointError
from speed_strategy.checkpoint.location import Location
from speed_strategy.recipe.errors import RecipeError, blame

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@contextmanager
def reporting(*kinds: type[Exception]) -> Iterator[None]:
    """Show a `CheckpointError`, or an error of these kinds, without a traceback."""
    shown: tuple[type[Exception], ...] = (CheckpointError, *kinds)
    try:
        yield
    except shown as error:
        raise RecipeError(str(error)) from error


def locate(url: str) -> Location:
    with blame(f"Cannot open {url}", "Give a path, or a URL that fsspec knows."):
        return Location.of(url)


def new_output(url: str, may_be_empty_folder: bool = False) -> Location:
    out = locate(url)
    if out.exists() and not (may_be_empty_folder and out.is_folder() and not out.sizes()):
        raise RecipeError(f"{out} exists already. Remove it, or choose another name.")
    return out
