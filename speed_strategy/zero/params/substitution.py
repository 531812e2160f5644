"""Temporarily replaces a model's parameters or buffers, so that its own methods see others."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


@contextmanager
def substituted(model: nn.Module, substitutes: Mapping[Any, Tensor | None]) -> Iterator[None]:
    """Replace each tensor under all its names, without running registration hooks. None hides a tensor."""
    tables: list[Any] = [table for module in model.modules() for table in (module._parameters, module._buffers)]
    places = [(table, name, tensor) for table in tables for name, tensor in table.items() if tensor in substitutes]
    try:
        for table, name, tensor in places:
            table[name] = substitutes[tensor]
        yield
    finally:
        for table, name, tensor in places:
            table[name] = tensor
