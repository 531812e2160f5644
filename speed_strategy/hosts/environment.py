"""Sets the environment variables that other libraries read, and puts them back afterwards."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_run = ExitStack()


@contextmanager
def setting(**variables: str) -> Iterator[None]:
    """Set the variables for a block. One that other code changes meanwhile keeps its new value."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if os.environ.get(name) != variables[name]:
                continue
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def set_for_run(**variables: str) -> None:
    """Set the variables until `restore`, for a run whose start and end are separate events of a trainer."""
    _run.enter_context(setting(**variables))


def restore() -> None:
    _run.close()
