"""Changes one object, and never its class. A copy or a pickle of the object has its original methods."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any


class _Override(partial):
    """A `partial`, since Lightning looks through those to tell whether a hook is overridden."""

    original: Callable[..., Any]

    def __reduce__(self) -> Any:
        return partial, (self.original,)


def override(target: object, **attributes: Any) -> None:
    for name, value in attributes.items():
        if callable(value) and callable(original := getattr(target, name, None)):
            value = _Override(value)
            value.original = original
        vars(target)[name] = value


@contextmanager
def overriding(target: object, **attributes: Any) -> Iterator[None]:
    before = {name: value for name, value in vars(target).items() if name in attributes}
    override(target, **attributes)
    try:
        yield
    finally:
        for name in attributes:
            vars(target).pop(name, None)
        vars(target).update(before)
