"""What user code finds in `.grad` while the gradient is sharded."""

import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from speed_strategy.ops.core.stand_ins import (
    METADATA,
    fill,
    materialize,
    materialize_all,
    storage_of,
    use_count,
    vacate,
)
from speed_strategy.zero.params.split_parameter import unobserved

if TYPE_CHECKING:
    from speed_strategy.zero.grads.gradients import Gradient

_NORMS = (Tensor.norm, torch.norm, torch.linalg.vector_norm)
_ON_SHARDS = {*_NORMS, Tensor.mul_}


class LazyGrad(Tensor):
    """At first use it becomes, in place, an ordinary tensor: the whole gradient that DDP would have left there."""

    fetch: Callable[[], Tensor]
    gradient: "Gradient"
    # Whether user code has scaled it.
    scaled: bool
    _storage: torch.UntypedStorage

    def __new__(cls, item: "Gradient", fetch: Callable[[], Tensor]) -> "LazyGrad":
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
            with torch._C.DisableTorchFunctionSubclass():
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
        """The result of the calls that `clip_grad_norm_` makes."""
        if (norms := self.gradient.norms) is None:
            return None
        if func in _NORMS and len(args) <= 1:
            options = {"p": args[0]} | kwargs if args else kwargs
            if all(_is_default(name, value) for name, value in options.items()):
                return norms.norm(self.gradient)
        elif func is Tensor.mul_ and len(args) == 1 and _is_factor(args[0]) and norms.scale(self.gradient, args[0]):
            self.scaled = True
            return self
        return None


_FIELDS = [*LazyGrad.__annotations__]


def can_show_again(item: "Gradient") -> bool:
    """Whether nothing but `item` refers to its `LazyGrad`, and user code has left no trace on it."""
    # The references are the item's, the storage's and the argument. `_use_count` has those from C++, such as a `.grad`.
    alone = sys.getrefcount(item.lazy) == 3 and not weakref.getweakrefcount(item.lazy)
    lazy: Any = item.lazy
    if not alone or type(lazy) is not LazyGrad:
        return False
    return lazy._use_count() == 1 and use_count(lazy._storage) == 2 and len(vars(lazy)) == len(_FIELDS)  # type: ignore[attr-defined]


def _resolve(grad: Any, item: "Gradient") -> Tensor:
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
    """The whole gradient that DDP would have left in `parameter.grad`, as an ordinary tensor, or None if it has none.

    It is no collective: one rank may call it alone. Changes to it count, so make the same ones on every rank.
    """
    if not isinstance(parameter, Tensor):
        raise TypeError(f"full_grad needs a parameter, but got {type(parameter).__name__}.")
    if (grad := parameter.grad) is not None:
        materialize(grad)
    return grad
