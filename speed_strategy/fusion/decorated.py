"""Copies of a forward that has decorators around it."""

from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any

from speed_strategy.fusion.probe import NotFusable, cell_contents


def copy_of(function: FunctionType, code: CodeType, namespace: dict[str, Any], closure: Any) -> FunctionType:
    twin = FunctionType(code, namespace, function.__name__, function.__defaults__, closure)
    twin.__kwdefaults__, twin.__qualname__ = function.__kwdefaults__, function.__qualname__
    return twin


def with_innermost(function: Any, innermost: Callable[..., Any]) -> Callable[..., Any]:
    """Copies of the decorators around a function, around another one."""
    if (wrapped := getattr(function, "__wrapped__", None)) is None:
        return innermost
    closure = (function.__closure__ or ()) if isinstance(function, FunctionType) else ()
    holds = [cell_contents(cell) is wrapped for cell in closure]
    if not any(holds):
        raise NotFusable("its forward has a decorator that isn't a plain function")
    replacement = CellType(with_innermost(wrapped, innermost))
    cells = tuple(replacement if held else cell for cell, held in zip(closure, holds, strict=True))
    return copy_of(function, function.__code__, function.__globals__, cells)
