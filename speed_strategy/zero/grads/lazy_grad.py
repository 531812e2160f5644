"""The state of one parameter's gradient, and the `LazyGrad` that user code finds in `.grad` while it is sharded.

A gradient is owned either by the engine or by the user. An engine-owned one is a reduced shard, a local sum that is yet
to be reduced, or both, with a `LazyGrad` in `.grad`. Once user code uses that or assigns a tensor to `.grad`, the
gradient is user-owned: an ordinary full tensor, which the engine reads and writes in place just as DDP would, until it
is set to None.
"""

import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from speed_strategy._compat import DisableTorchFunctionSubclass, use_count
from speed_strategy.ops.core.stand_ins import (
    METADATA,
    fill,
    materialize,
    materialize_all,
    storage_of,
    vacate,
)
from speed_strategy.zero.layout import ParamInfo
from speed_strategy.zero.offload.placement import Held
from speed_strategy.zero.params.split_parameter import unobserved

_NORMS = (Tensor.norm, torch.norm, torch.linalg.vector_norm)
_ON_SHARDS = {*_NORMS, Tensor.mul_}


@dataclass(frozen=True, eq=False)
class PendingScale:
    """Unscaling and clipping that are put off until the optimizer reads the gradient: a scale, then a clamp."""

    scale: Tensor | None = None
    limit: float | None = None

    def apply_(self, grad: Tensor) -> Tensor:
        if self.scale is not None:
            grad.mul_(self.scale.to(grad.device))
        if self.limit is not None:
            grad.clamp_(-self.limit, self.limit)
        return grad


NOTHING_PENDING = PendingScale()


class Gradient:
    """The state of one parameter's gradient."""

    def __init__(self, info: ParamInfo) -> None:
        self.info = info
        self.lazy: LazyGrad | None = None
        # The next `lazy`, if possible the last step's: making one takes longer than the rest of a parameter's step.
        self.spare: LazyGrad | None = None
        self.local: Tensor | None = None
        # This rank's elements in the reduced shard, where there is one.
        self.segment: Held | None = None
        self.reduced = False
        self.pending = NOTHING_PENDING
        self.user_owned = False
        # `GradientNorms` sets these two. They give None and False if the full gradient is needed.
        self.norm_from_shards: Callable[[], Tensor | None] = lambda: None
        self.scale_shards: Callable[[Tensor], bool] = lambda factor: False
        # Surrounds each use of the `LazyGrad`.
        self.reading: Callable[[], AbstractContextManager] = nullcontext
        # The version of a user-owned gradient after a backward pass that more will follow.
        self.version: int | None = None

    @property
    def was_used(self) -> bool:
        """Whether user code may have changed the gradient since the last micro-batch's backward pass."""
        if self.lazy is not None:
            return type(self.lazy) is not LazyGrad or self.lazy.scaled
        grad = self.info.param.grad
        return grad is not None and self.version is not None and grad._version != self.version

    def owned(self) -> Held:
        """This rank's elements of an engine-owned gradient, without its pending scale."""
        if self.segment is not None:
            return self.segment
        assert self.local is not None
        return self.info.flatten(self.local)

    def hand_over(self) -> None:
        """Make the gradient user-owned. It must have been settled."""
        if self.lazy is not None:
            materialize(self.lazy)
            settle([self])


class LazyGrad(Tensor):
    """At first use it becomes, in place, an ordinary tensor: the full gradient that DDP would have left there."""

    fetch: Callable[[], Tensor]
    gradient: Gradient
    # Whether user code has scaled it.
    scaled: bool
    _storage: torch.UntypedStorage

    def __new__(cls, item: Gradient, fetch: Callable[[], Tensor]) -> "LazyGrad":
        info = item.info
        with torch.inference_mode(False):
            grad = Tensor._make_subclass(cls, torch.empty(0, dtype=info.dtype, device=info.device))
        vacate(grad, info.shape, info.strides, partial(_resolve, grad, item), dtype=info.dtype, device=info.device)
        grad.fetch, grad.gradient, grad.scaled, grad._storage = fetch, item, False, storage_of(grad)
        return grad

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in METADATA:
            with DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if func in _ON_SHARDS and args and (item := getattr(args[0], "gradient", None)) is not None:
            with item.reading():
                if type(args[0]) is LazyGrad and (result := args[0]._from_shards(func, args[1:], kwargs)) is not None:
                    return result
        materialize_all((args, kwargs), LazyGrad)
        return func(*args, **kwargs)

    # torch doesn't route these two through __torch_function__.

    def set_(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        materialize(self)
        return self.set_(*args, **kwargs)

    def as_subclass(self, cls: Any) -> Any:
        materialize(self)
        return self.as_subclass(cls)

    def _from_shards(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """Serve the calls that `clip_grad_norm_` makes from the shards. Returns None for any other call."""
        if func in _NORMS and len(args) <= 1:
            options = {"p": args[0]} | kwargs if args else kwargs
            if all(_is_default(name, value) for name, value in options.items()):
                return self.gradient.norm_from_shards()
        elif func is Tensor.mul_ and len(args) == 1 and _is_factor(args[0]) and self.gradient.scale_shards(args[0]):
            self.scaled = True
            return self
        return None


_FIELDS = [*LazyGrad.__annotations__]


def shown_in_grad(items: Sequence[Gradient]) -> list[Tensor | None]:
    """What is in each `.grad`. Reading `_grad` avoids the Python property of a guarded parameter."""
    with DisableTorchFunctionSubclass():
        return [item.info.param._grad for item in items]


def settle(items: Sequence[Gradient]) -> None:
    """Update the gradients' state for what user code has done to `.grad`, such as using, replacing or clearing it."""
    for item, shown in zip(items, shown_in_grad(items), strict=True):
        if type(shown) is LazyGrad:
            if shown is item.lazy:
                continue
            materialize(shown)
        if item.lazy is not None:
            if _can_show_again(item):
                item.spare, item.lazy.scaled = item.lazy, False
            else:
                # Code that put the gradient aside before zero_grad may still use it, as it could under DDP.
                materialize(item.lazy)
        item.lazy, item.local, item.reduced, item.pending = None, None, False, NOTHING_PENDING


def owned_parts(items: Sequence[Gradient]) -> list[Any]:
    """`owned` of each, but in any contiguous shape, which saves making a view."""
    return [
        item.segment
        if item.segment is not None
        else item.local.contiguous()
        if item.local is not None and item.info.contiguous
        else item.owned()
        for item in items
    ]


def _can_show_again(item: Gradient) -> bool:
    """Whether nothing but `item` refers to its `LazyGrad`, and user code has left no trace on it."""
    # The references are the item's, the storage's and the argument. `_use_count` has those from C++, such as a `.grad`.
    alone = sys.getrefcount(item.lazy) == 3 and not weakref.getweakrefcount(item.lazy)
    lazy: Any = item.lazy
    if not alone or type(lazy) is not LazyGrad:
        return False
    return lazy._use_count() == 1 and use_count(lazy._storage) == 2 and len(vars(lazy)) == len(_FIELDS)  # type: ignore[attr-defined]


def _resolve(grad: Any, item: Gradient) -> Tensor:
    with item.reading():
        if type(grad) is LazyGrad:
            with torch.inference_mode(False), torch.no_grad(), unobserved():
                fill(grad, grad.fetch())
            grad.__class__ = Tensor  # type: ignore[assignment]
            for name in _FIELDS:
                delattr(grad, name)
    return grad


def _is_default(option: str, value: Any) -> bool:
    if option in ("p", "ord"):
        return isinstance(value, int | float | str) and value in (2, "fro")
    return value is None or value is False


def _is_factor(value: Any) -> bool:
    return type(value) is Tensor and value.ndim == 0 and value.is_floating_point() and not value.requires_grad


def full_grad(parameter: Tensor) -> Tensor | None:
    """The full gradient that DDP would have left in `parameter.grad`, as an ordinary tensor, or None if it has none.

    It is no collective: one rank may call it alone. Changes to it count, so make the same ones on every rank.
    """
    if not isinstance(parameter, Tensor):
        raise TypeError(f"full_grad needs a parameter, but got {type(parameter).__name__}.")
    if (grad := parameter.grad) is not None:
        materialize(grad)
    return grad
