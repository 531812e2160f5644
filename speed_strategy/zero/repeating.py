"""Lets a module's forward be repeated in backward, as the module was the first time."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import nn


class ModuleState:
    """A repeat must see what the first run saw, and must not update a statistic or a counter a second time."""

    def __init__(self, module: nn.Module) -> None:
        self._modules = list(module.modules())
        self._attributes = [_with_copied_buffers(vars(each)) for each in self._modules]
        # `functional_call` has put the module's own back by the time of the repeat.
        self._parameters = [{k: v for k, v in each._parameters.items() if v is not None} for each in self._modules]

    def restored(self) -> AbstractContextManager[None]:
        attributes = [
            _with_copied_buffers(own) | {"_parameters": own["_parameters"] | used}
            for own, used in zip(self._attributes, self._parameters, strict=True)
        ]
        return with_attributes(self._modules, attributes)


@contextmanager
def with_attributes(modules: list[nn.Module], attributes: list[dict[str, Any]]) -> Iterator[None]:
    current = [module.__dict__ for module in modules]
    try:
        for module, own in zip(modules, attributes, strict=True):
            object.__setattr__(module, "__dict__", own)
        yield
    finally:
        for module, own in zip(modules, current, strict=True):
            object.__setattr__(module, "__dict__", own)


def _with_copied_buffers(attributes: dict[str, Any]) -> dict[str, Any]:
    buffers = {name: None if value is None else value.clone() for name, value in attributes["_buffers"].items()}
    return attributes | {"_buffers": buffers}
