"""Shows the options to tools that read a constructor's signature, such as LightningCLI and `help`."""

import inspect
from collections.abc import Callable
from typing import TypeVar

from speed_strategy.config import SpeedConfig

F = TypeVar("F", bound=Callable[..., None])


def listing_options(constructor: F) -> F:
    """In the signature, the fields of `SpeedConfig` take the place of `**options`."""
    signature = inspect.signature(constructor)
    own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    options = inspect.signature(SpeedConfig).parameters.values()
    constructor.__signature__ = signature.replace(parameters=[*own, *options])  # type: ignore[attr-defined]
    return constructor
