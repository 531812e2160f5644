"""What user code finds in `.grad` while the gradient is sharded."""

import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from speed_strategy.ops.metadata import METADATA

if TYPE_CHECKING:
    from speed_strategy.zero.gradients import Gradient

_NORMS = (Tensor.norm, torch.norm, torch.linalg.vector_norm)


class LazyGrad(Tensor):
    """A tensor without storage that, at first use, becomes the whole gradient that DDP would have left there."""

    value: Tensor | None
    fetch: Callable[[], Tensor] | None
    gradient: "Gradient"
    # Whether user code may have changed it.
    touched: bool

    def __new__(cls, item: "Gradient", fetch: Callable[[], Tensor]) -> "LazyGrad":
        slot = item.slot
        grad = Tensor._make_wrapper_subclass(cls, slot.shape, slot.strides, dtype=slot.dtype, device=slot.device)
        grad.value, grad.fetch, grad.gradient, grad.touched = None, fetch, item, False
        return grad

    def resolve(self) -> Tensor:
        if self.value is None:
            assert self.fetch is not None
            with torch.inference_mode(False), torch.no_grad():
                self.value = self.fetch()
            self.fetch, self.touched = None, True
        return self.value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in METADATA and args and args[0].value is None:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        unread = args and isinstance(args[0], LazyGrad) and args[0].value is None
        if unread and (result := args[0]._from_shares(func, args[1:], kwargs or {})) is not None:
            return result
        return _call_resolved(func, args, kwargs)

    def _from_shares(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """The result of the calls that `clip_grad_norm_` makes."""
        if (norms := self.gradient.norms) is None:
            return None
        if func in _NORMS and len(args) <= 1:
            options = {"p": args[0]} | kwargs if args else kwargs
            if all(_is_default(name, value) for name, value in options.items()):
                return norms.norm(self.gradient)
        elif func is Tensor.mul_ and len(args) == 1 and _is_factor(args[0]) and norms.scale(self.gradient, args[0]):
            self.touched = True
            return self
        return None

    # C++ callers, autograd's accumulation among them, pass by __torch_function__.
    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _call_resolved(func, args, kwargs)


_FIELDS = len(LazyGrad.__annotations__)


def can_show_again(item: "Gradient") -> bool:
    """Whether nothing but `item` refers to its `LazyGrad`, and user code has left no trace on it."""
    # One reference is the item's, and one is the argument. `_use_count` has those from C++, such as a `.grad`.
    alone = sys.getrefcount(item.lazy) == 2 and not weakref.getweakrefcount(item.lazy)
    lazy: Any = item.lazy
    return alone and lazy.value is None and lazy._use_count() == 1 and len(vars(lazy)) == _FIELDS


def _call_resolved(func: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(LazyGrad, LazyGrad.resolve, (args, kwargs or {}))
    return func(*args, **kwargs)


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
    grad = parameter.grad
    return grad.resolve() if isinstance(grad, LazyGrad) else grad
