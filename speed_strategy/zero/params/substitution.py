"""Temporarily replaces a model's parameters, so that its own methods see others."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def substituted(model: nn.Module, substitutes: Mapping[Any, nn.Parameter | None]) -> Iterator[None]:
    """Replace each parameter under all its names, without running registration hooks. None hides a parameter."""
    places = [(m._parameters, k, p) for m in model.modules() for k, p in m._parameters.items() if p in substitutes]
    try:
        for parameters, name, param in places:
            parameters[name] = substitutes[param]
        yield
    finally:
        for parameters, name, param in places:
            parameters[name] = param
