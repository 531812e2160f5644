"""Stand-ins for optimizer state that user code keeps and may never use, such as a checkpoint still in scope."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from speed_strategy.ops.core.stand_ins import fill, has_aliases, lose, materialize, materialize_all, vacate
from speed_strategy.zero.optim.state_layout import State


class LazyState(Tensor):
    """At first use it is an ordinary tensor again, with the values that the state has then."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        materialize_all((args, kwargs), LazyState)
        return func(*args, **kwargs or {})


class LazyEntry:
    """One parameter's entry in `optimizer.state`, whose tensors cost no memory or time until one of them is used."""

    def __init__(self, entry: State, tensors: dict[str, Tensor]) -> None:
        self.entry, self._tensors, self._items = entry, tensors, dict(entry)
        self.device = max(tensors.values(), key=Tensor.dim).device

    @classmethod
    def of(cls, entry: State, names: list[str], wake: Callable[[], None]) -> "LazyEntry | None":
        """None if these values can't be stand-ins, as when a view looks at one. `wake` must lead to `fill`."""
        tensors = {name: entry[name] for name in names}
        if not tensors or any(type(value) is not Tensor or value.requires_grad for value in tensors.values()):
            return None
        lazy = cls(entry, tensors)
        layouts = {name: (t.shape, t.stride(), {"dtype": t.dtype, "device": t.device}) for name, t in tensors.items()}
        for tensor in tensors.values():  # First, so that no other thread begins to use one after the check.
            tensor.__class__ = LazyState
        if any(tensor._use_count() > 1 or has_aliases(tensor) for tensor in tensors.values()):  # type: ignore[attr-defined]
            for tensor in tensors.values():
                tensor.__class__ = Tensor
            return None
        for name, (shape, strides, options) in layouts.items():
            vacate(tensors[name], shape, strides, partial(_woken, tensors[name], wake), **options)
        return lazy

    def is_unchanged(self, current: State | None) -> bool:
        """Whether `current` is still this entry, and user code has assigned nothing to it."""
        entry, items = self.entry, self._items
        return current is entry and entry.keys() == items.keys() and all(entry[name] is items[name] for name in items)

    def fill(self, values: State) -> None:
        for name, value in values.items():
            if (tensor := self._tensors.pop(name, None)) is not None:
                fill(tensor, value)
                tensor.__class__ = Tensor
            else:
                self.entry.setdefault(name, value)
        self.lose("The optimizer no longer has this state. Keep a clone of it.")

    def lose(self, reason: str) -> None:
        for tensor in self._tensors.values():
            lose(tensor, reason)


def _woken(tensor: Tensor, wake: Callable[[], None]) -> Tensor:
    wake()
    if type(tensor) is LazyState:
        materialize(tensor)  # It has been lost meanwhile, and raises.
    return tensor
