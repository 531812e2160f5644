"""Runs whichever function transformers has chosen for attention, on all the tokens of this rank's heads."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from speed_strategy.ops.core.autocast import autocast_dtype
from speed_strategy.sequence_parallel.split import KEYWORD, Split, Unsplittable

_runs = 0
_stock: Any = None


@contextmanager
def exchanging_heads() -> Iterator[None]:
    """A name of our own in a model's configuration would also change its masks. Calls without a `Split` are as ever."""
    from transformers import AttentionInterface

    global _runs, _stock
    if not _runs:
        _stock, AttentionInterface.get_interface = AttentionInterface.get_interface, _get_interface  # type: ignore[method-assign]
    _runs += 1
    try:
        yield
    finally:
        _runs -= 1
        if not _runs:
            AttentionInterface.get_interface = _stock  # type: ignore[method-assign]


def _get_interface(self: Any, *args: Any, **kwargs: Any) -> Callable[..., Any]:
    return partial(_attend, _stock(self, *args, **kwargs))


def _attend(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (split := kwargs.pop(KEYWORD, None)) is None:
        return function(*args, **kwargs)
    return _attend_split(split, function, *args, **kwargs)


@torch.compiler.disable
def _attend_split(
    split: Split,
    function: Any,
    module: nn.Module,
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    heads, ranks = query.shape[1], split.group.size
    if heads % ranks:
        raise Unsplittable(f"its attention has {heads} heads, which {ranks} ranks can't share equally")
    if any(tensor.shape[2] != split.own for tensor in (query, key, value)):
        raise Unsplittable("its attention has other keys or queries than one for each token")
    # Rotation leaves queries and keys in fp32, and attention would cast them after they have travelled.
    if (dtype := autocast_dtype(query.device)) is not None:
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    # Ranks whose queries share a key-value head each get a copy of it.
    if (copies := ranks // math.gcd(key.shape[1], ranks)) > 1:
        key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
    own = _OwnHeads(module, heads, key.shape[1], split)
    args = tuple(map(own.part_of, args))
    kwargs = {name: own.part_of(split.uncut.get(name, each)) for name, each in kwargs.items()}
    return split.attend(lambda *tensors: function(own, *tensors, *args, **kwargs)[0], query, key, value), None


class _OwnHeads:
    """Stands for an attention module that has only this rank's heads."""

    def __init__(self, module: nn.Module, heads: int, key_value_heads: int, split: Split) -> None:
        self._module, self._heads, self._split = module, heads, split
        self.num_key_value_groups = heads // key_value_heads

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        return self.part_of(value) if isinstance(value, Tensor) and value.ndim == 1 else value

    def part_of(self, value: Any) -> Any:
        """Sinks have a number for each head, and a bias or a mask may have a matrix for each."""
        if not isinstance(value, Tensor):
            return value
        if value.ndim == 4 and value.shape[3] < self._split.length:
            raise Unsplittable("its attention has a mask or a bias that the block makes from its own tokens")
        axis = 1 if value.ndim == 4 else 0 if value.ndim == 1 and value.is_floating_point() else None
        if axis is None or value.shape[axis] != self._heads:
            return value
        count = self._heads // self._split.group.size
        return value.narrow(axis, self._split.group.rank * count, count)
