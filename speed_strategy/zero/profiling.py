"""Names the engine's phases and collectives in torch's profiler.

MERGED: Where the engine says that it is waiting for other ranks, so that a monitor can time that.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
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


Observer = Callable[[], AbstractContextManager[None]]

# For a thread that sleeps until it is asked for something. gloo takes no wait without a time-out.
FOREVER = timedelta(days=3650)

_UNOBSERVED = nullcontext()
_observers: list[Observer] = []


def waiting() -> AbstractContextManager[None]:
    """For a block in which the host, or the compute stream, can do nothing until data arrives. Blocks may nest."""
    return _observed() if _observers else _UNOBSERVED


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
