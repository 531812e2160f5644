"""The mapping that stands in for `optimizer.state` while the state is sharded."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any, Protocol

from torch import Tensor

from speed_strategy.ops.core.stand_ins import has_aliases
from speed_strategy.zero.optim.state_layout import State
from speed_strategy.zero.state_lock import StateLock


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
