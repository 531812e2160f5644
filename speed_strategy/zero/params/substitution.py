"""Shows a model's own methods other parameters than those it has."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def substituted(model: nn.Module, substitutes: Mapping[Any, nn.Parameter | None]) -> Iterator[None]:
    """Under every name that a parameter has, and without running registration hooks. None hides it."""
    places = [(m._parameters, k, p) for m in model.modules() for k, p in m._parameters.items() if p in substitutes]
    try:
        for parameters, name, param in places:
            parameters[name] = substitutes[param]
        yield
    finally:
        for parameters, name, param in places:
            parameters[name] = param
