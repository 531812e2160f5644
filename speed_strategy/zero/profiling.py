"""Labels the engine's phases for torch's profiler, and tells monitors when it waits for other ranks."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import wraps
from typing import ParamSpec, TypeVar

from torch.autograd import profiler

P = ParamSpec("P")
T = TypeVar("T")
Observer = Callable[[], AbstractContextManager[None]]

_NOTHING = nullcontext()
_observers: list[Observer] = []


def label(name: str) -> AbstractContextManager:
    """A profiler range. It is skipped when no profiler runs, since `record_function` takes microseconds even then."""
    return profiler.record_function(f"speed::{name}") if profiler._is_profiler_enabled else _NOTHING


def labelled(name: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            if not profiler._is_profiler_enabled:
                return function(*args, **kwargs)
            with label(name):
                return function(*args, **kwargs)

        return call

    return decorate


def waiting() -> AbstractContextManager[None]:
    """Mark a block in which the host or the compute stream can only wait for data. Blocks may nest."""
    return _observed() if _observers else _NOTHING


@contextmanager
def _observed() -> Iterator[None]:
    with ExitStack() as stack:
        for observer in _observers:
            stack.enter_context(observer())
        yield


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)
