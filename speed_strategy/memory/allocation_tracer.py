"""Runs torch code to count its allocations, without making them.

Ops return placeholders: ordinary CPU tensors over pages that nothing writes to, which take no memory and read as zeros.
Meta and fake tensors won't do: the fused ops and transformers take other paths for them, and they have no `item()`.
"""

import mmap
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from speed_strategy._compat import (
    DisableTorchFunction,
    TorchDispatchMode,
    tree_flatten,
    tree_leaves,
    tree_map_only,
    tree_unflatten,
)
from speed_strategy.ops.core.pages import LARGEST_BLOCK

_META, _CPU = torch.device("meta"), torch.device("cpu")
# In elements. Results up to these sizes may be computed: code branches on positions, masks and indices.
_REAL_FLOATS, _REAL_INTEGERS = 2**16, 2**24


class _Spec(NamedTuple):
    """A tensor without its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "_Spec":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def on_meta(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=_META)

    @property
    def is_integer(self) -> bool:
        return not (self.dtype.is_floating_point or self.dtype.is_complex)

    @property
    def is_small(self) -> bool:
        return torch.Size(self.shape).numel() <= (_REAL_INTEGERS if self.is_integer else _REAL_FLOATS)


class _Argument(NamedTuple):
    """A result that is one of the op's arguments."""

    position: int


class AllocationTracer(TorchDispatchMode):
    """Makes ops return placeholders, and counts in `live` the bytes that real results would hold.

    `in_heap` counts those of them that malloc would take from its heap, and `freed` all that have gone back there.
    It writes to no tensor that was made outside it, and advances no generator that an op is given.
    `after_op` gets each op that isn't a view, with its arguments.
    """

    def __init__(self) -> None:
        super().__init__()
        self.live = self.in_heap = self.freed = 0
        self.after_op: Callable[[Any, Sequence[Any]], None] = lambda op, arguments: None
        self._pages = mmap.mmap(-1, mmap.PAGESIZE, access=mmap.ACCESS_COPY)
        self._results: dict[Any, Any] = {}

    def like(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A placeholder that isn't counted. Call this outside the mode."""
        return self._make(_Spec.of(torch.empty_like(tensor, dtype=dtype, device=_META)))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not Tensor for kind in types):
            return NotImplemented
        kwargs = kwargs or {}
        if "c10d" in func.namespace:  # Another rank's trace may have failed before it got here.
            raise RuntimeError("it communicates with other ranks")
        if torch.Tag.nondeterministic_seeded in func.tags:
            args, kwargs = tree_map_only(torch.Generator, lambda _: None, (args, kwargs))
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        leaves, structure = tree_flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if kwargs.get("device") == _META or any(tensor.is_meta for tensor in tensors):
            return func(*args, **kwargs)
        with DisableTorchFunction():
            if (key := (func, _key(args), _key(list(kwargs.items())))) not in self._results:
                self._results[key] = _on_meta(func, leaves, structure)
            predicted = self._results[key]
            if predicted is None or _is_computed(func, leaves, predicted[0]):
                result = func(*args, **kwargs)
            else:
                made = [self._result(each, leaves) for each in predicted[0]]
                result = tree_unflatten(made, predicted[1])
            self._count(result, tensors)
            self.after_op(func, leaves)
        return result

    def _result(self, predicted: Any, arguments: list[Any]) -> Any:
        if isinstance(predicted, _Argument):
            return arguments[predicted.position]
        return self._make(predicted) if isinstance(predicted, _Spec) else predicted

    def _make(self, spec: _Spec) -> Tensor:
        if 0 in spec.shape:
            return torch.empty(spec.shape, dtype=spec.dtype, device=_CPU)
        extent = 1 + sum((size - 1) * stride for size, stride in zip(spec.shape, spec.strides, strict=True))
        if (size := extent * spec.dtype.itemsize) > len(self._pages):
            self._pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        storage = torch.frombuffer(self._pages, dtype=torch.uint8, count=size).untyped_storage()
        vars(storage)["_speed_placeholder"] = True
        return torch.empty(0, dtype=spec.dtype, device=_CPU).set_(storage, 0, spec.shape, spec.strides)

    def _count(self, result: Any, arguments: Sequence[Tensor]) -> None:
        given = {id(_storage(tensor)) for tensor in arguments}
        for storage in (_storage(leaf) for leaf in tree_leaves(result) if isinstance(leaf, Tensor)):
            if id(storage) not in given and not hasattr(storage, "_speed_counted"):
                vars(storage)["_speed_counted"] = True
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes()).atexit = False

    def _add(self, size: int) -> None:
        self.live += size
        if abs(size) < LARGEST_BLOCK:
            self.in_heap += size
            self.freed += max(0, -size)


def _storage(tensor: Tensor) -> torch.UntypedStorage:
    return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def _key(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    return _Spec.of(value) if isinstance(value, Tensor) and not value.is_sparse else (type(value), value)


def _is_placeholder(value: Any) -> bool:
    return isinstance(value, Tensor) and hasattr(_storage(value), "_speed_placeholder")


def _is_computed(func: Any, arguments: Sequence[Any], results: Sequence[Any]) -> bool:
    if "batch_norm" in func._schema.name:  # It writes to its statistics without saying so.
        return False
    if func._schema.is_mutable:
        written = [arguments[result.position] for result in results if isinstance(result, _Argument)]
        return bool(written) and all(hasattr(_storage(t), "_speed_counted") and not _is_placeholder(t) for t in written)
    reads_placeholder = any(map(_is_placeholder, arguments))
    specs = [result for result in results if isinstance(result, _Spec)]
    # Indices into zeros are still valid ones, so a mixture of experts routes its tokens.
    return all(spec.is_small for spec in specs) and (not reads_placeholder or any(spec.is_integer for spec in specs))


def _on_meta(func: Any, leaves: list[Any], structure: Any) -> tuple[list[Any], Any] | None:
    """The specs of the op's results, and their structure. None if the results depend on values, or are views."""
    try:
        given = [_Spec.of(leaf).on_meta() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        args, kwargs = tree_unflatten(given, structure)
        if any(argument.name == "device" and argument.kwarg_only for argument in func._schema.arguments):
            kwargs["device"] = _META
        results, shape = tree_flatten(func(*args, **kwargs))
    except (RuntimeError, NotImplementedError):
        if func._schema.is_mutable:
            raise
        return None
    positions = {id(leaf): index for index, leaf in enumerate(given) if isinstance(leaf, Tensor)}
    storages = {leaf.untyped_storage()._cdata for leaf in given if isinstance(leaf, Tensor)}
    predicted: list[Any] = []
    for result in results:
        if not isinstance(result, Tensor):
            predicted.append(result)
        elif id(result) in positions:
            predicted.append(_Argument(positions[id(result)]))
        elif result.is_sparse or result.untyped_storage()._cdata in storages:
            return None
        else:
            predicted.append(_Spec.of(result))
    return predicted, shape
