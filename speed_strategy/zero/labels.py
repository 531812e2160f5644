"""Names the engine's phases and collectives in torch's profiler."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import ParamSpec, TypeVar

from torch.autograd import profiler

P = ParamSpec("P")
T = TypeVar("T")

_UNLABELLED = nullcontext()


def label(name: str) -> AbstractContextManager:
    """`record_function` takes microseconds even when no profiler is running."""
    return profiler.record_function(f"speed::{name}") if profiler._is_profiler_enabled else _UNLABELLED


def labelled(name: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            with label(name):
                return function(*args, **kwargs)

        return call

    return decorate
