"""What user code sees of an optimizer's sharded state.

`StateView` stands in for `optimizer.state`. Tensors that user code keeps and may never use, such as those of a
checkpoint still in scope, become stand-ins.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from functools import partial
from typing import Any, Protocol

from torch import Tensor

from speed_strategy.ops.core.stand_ins import fill, has_aliases, lose, materialize, materialize_all, vacate
from speed_strategy.zero.comm.shard_server import StateLock
from speed_strategy.zero.optim.state_layout import State


class StateOwner(Protocol):
    """What a `StateView` needs of the `ShardedState` behind it."""

    lock: StateLock

    def fetch(self, view: "StateView", keys: Iterable[Any] | None) -> None: ...


class StateView(MutableMapping):
    """A parameter's state is unsharded at its first use. The next step reshards it, with any changes.

    `entries` has the unsharded state, and all that belongs to no sharded parameter. Without an `owner` it is complete.
    """

    def __init__(self, owner: StateOwner, entries: dict[Any, State]) -> None:
        self.owner: StateOwner | None = owner
        self.entries = entries

    def __getitem__(self, key: Any) -> State:
        return self._use("__getitem__", key)

    def __setitem__(self, key: Any, value: State) -> None:
        self._use("__setitem__", key, value)

    def __delitem__(self, key: Any) -> None:
        self._use("__delitem__", key)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._use("copy"))

    def __len__(self) -> int:
        return self._use("__len__")

    def __repr__(self) -> str:
        return self._use("__repr__")

    def __reduce__(self) -> Any:
        return defaultdict, (dict, dict(self._use("copy")))

    def copy(self) -> dict[Any, State]:
        return self._use("copy")

    # The inherited versions of these would make the defaultdict add the key.

    def __contains__(self, key: Any) -> bool:
        return self._use("__contains__", key)

    def get(self, key: Any, default: Any = None) -> Any:
        return self._use("get", key, default)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return self._use("setdefault", key, default)

    def pop(self, key: Any, *default: Any) -> Any:  # type: ignore[override]
        return self._use("pop", key, *default)

    def _use(self, method: str, *args: Any) -> Any:
        """The first argument is a key. A method without any needs all entries."""
        if (owner := self.owner) is None:
            return getattr(self.entries, method)(*args)
        with owner.lock:
            owner.fetch(self, args[:1] or None)
            return getattr(self.entries, method)(*args)

    def is_held(self, key: Any, names: list[str]) -> bool:
        """Whether user code refers to the mapping, to this entry, or to the memory of one of these tensors in it."""
        # Each count has the container's reference and the argument.
        if sys.getrefcount(self.entries) > 2 or (key in self.entries and sys.getrefcount(self.entries[key]) > 2):
            return True
        state = self.entries.get(key, {})
        tensors = (name for name in names if isinstance(state[name], Tensor))
        return any(
            sys.getrefcount(state[name]) > 2 or state[name]._use_count() > 1 or has_aliases(state[name])
            for name in tensors
        )


def hand_out(state: State, fresh: State) -> None:
    """Give an entry new values, in the tensors that it has."""
    for name, value in fresh.items():
        old = state.get(name)
        if not isinstance(old, Tensor) or not _fits(value, old):
            state[name] = value
        elif old.data_ptr() != value.data_ptr():
            old.copy_(value)


def _fits(value: Any, tensor: Tensor) -> bool:
    return isinstance(value, Tensor) and (value.shape, value.dtype) == (tensor.shape, tensor.dtype)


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
