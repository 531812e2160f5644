"""The guard on a weight that is held in 16 bits.

The user's `Parameter` keeps its identity, shape and fp32 dtype, but has no storage. The ops that autocast
would cast it for get the 16-bit weight. Any other use of its values first brings the exact fp32 weight back.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad
from torch.nn import Parameter
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from speed_strategy.ops import linear_cross_entropy
from speed_strategy.ops.casts import operand, operand_copy
from speed_strategy.ops.metadata import METADATA
from speed_strategy.spawning import keep_for_spawned_process

# Where each op takes its weight.
WEIGHT_POSITION: dict[Any, int] = {
    F.linear: 1,
    F.conv1d: 1,
    F.conv2d: 1,
    F.conv3d: 1,
    F.conv_transpose1d: 1,
    F.conv_transpose2d: 1,
    F.conv_transpose3d: 1,
    F.embedding: 1,
    torch.addmm: 2,
    operand: 0,
    operand_copy: 0,
    linear_cross_entropy: 1,
}
WITHOUT_VALUES = METADATA | {Tensor.grad.__set__, Tensor.requires_grad.__set__, Tensor.requires_grad_}  # type: ignore[attr-defined, union-attr]
_FROM_HALF = {Tensor.stride, Tensor.is_contiguous}


@dataclass
class Split:
    """What stands behind a guarded parameter."""

    half: Tensor
    embeds: bool
    take_gradient: Callable[[Tensor], bool]
    read: Callable[[], Tensor]
    restore: Callable[[str], None]
    # Has the current stream wait for the last update of `half`.
    await_update: Callable[[], object] = field(default=lambda: None, kw_only=True)

    @cached_property
    def device_type(self) -> str:
        return self.half.device.type


class UseValue(torch.autograd.Function):
    """Links a guarded parameter to a tensor that has its values. A 16-bit gradient goes to the engine unwidened."""

    @staticmethod
    def forward(ctx: Any, param: Tensor, value: Tensor, take_gradient: Callable[[Tensor], bool]) -> Tensor:
        ctx.param, ctx.dtype, ctx.take_gradient = param, param.dtype, take_gradient
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:  # type: ignore[override]
        # Hooks on the parameter, and autograd.grad with respect to it, remove the guard: they need a real gradient.
        narrow = grad.itemsize < ctx.dtype.itemsize and isinstance(ctx.param, SplitParameter)
        if narrow and not torch.is_grad_enabled() and ctx.take_gradient(grad):
            return None, None, None
        return grad.to(ctx.dtype), None, None


# `Function.apply` takes as long again to look for torch.func's transforms, which `is_transformed` has ruled out.
use_value: Callable[[Tensor, Tensor, Callable[[Tensor], bool]], Tensor] = super(torch.autograd.Function, UseValue).apply  # type: ignore[misc]


class SplitParameter(Parameter):
    _split: Split

    # zero_grad uses this for every weight in every step, and the way through __torch_function__ is slow.

    @property
    def grad(self) -> Tensor | None:
        with torch._C.DisableTorchFunctionSubclass():
            return self._grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        with torch._C.DisableTorchFunctionSubclass():
            self._grad = value

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        position = WEIGHT_POSITION.get(func, len(args))
        if position < len(args) and type(args[position]) is SplitParameter:
            split = args[position]._split
            if _would_cast(func, split, kwargs):
                split.await_update()
                with torch._C.DisableTorchFunctionSubclass():
                    half = use_value(args[position], split.half, split.take_gradient)
                return func(*args[:position], half, *args[position + 1 :], **kwargs)
        if func in WITHOUT_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if func in _FROM_HALF:
            return func(args[0]._split.half, *args[1:], **kwargs)
        _restore_all(func, (args, kwargs))
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Parameter:
        return Parameter(self._split.read(), self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        copy = self.__deepcopy__({})
        vars(copy).update({name: value for name, value in vars(self).items() if name != "_split"})
        keep_for_spawned_process(copy)
        return copy.__reduce_ex__(protocol)

    # torch doesn't route these two through __torch_function__.

    def set_(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        self._split.restore("set_")
        return self.set_(*args, **kwargs)

    def as_subclass(self, cls: Any) -> Any:
        self._split.restore("as_subclass")
        return self.as_subclass(cls)


def guard(name: str, param: Parameter, split: Split) -> None:
    # A few callers pass by __torch_function__, such as torch.tensor() and C++ extensions. They must not get plausible
    # values: they get an error where torch has a way to raise one, which is in its CUDA builds, and NaN elsewhere.
    param.data = param.new_full((), torch.nan).expand(param.shape)
    if hasattr(torch._C, "_set_storage_access_error_msg"):
        torch._C._set_storage_access_error_msg(
            param,
            f"{name} is held in 16 bits, and this call reads its fp32 memory directly. Give it the weight's .clone() "
            'or .detach(), or pass param_dtype="fp32" to keep all weights in fp32.',
        )
    vars(param)["_split"] = split
    param.__class__ = SplitParameter


def unguard(param: Parameter, value: Tensor) -> None:
    param.__class__ = Parameter
    del vars(param)["_split"]
    param.data = value


def is_transformed() -> bool:
    """Whether a tracer or torch.func is looking on. They need the real weight."""
    return torch.jit.is_tracing() or torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


@contextmanager
def unobserved() -> Iterator[None]:
    """Fetching a weight is no part of the computation that the user's code is tracing or transforming."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        with temporarily_clear_interpreter_stack(), _disable_current_modes():
            yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def _would_cast(func: Any, split: Split, kwargs: dict[str, Any]) -> bool:
    device = split.device_type
    if is_transformed():
        return False
    if not torch.is_autocast_enabled(device) or torch.get_autocast_dtype(device) != split.half.dtype:
        return False
    if func is F.embedding:
        return split.embeds and kwargs.get("max_norm") is None and not kwargs.get("sparse")
    return "out" not in kwargs


def _restore_all(func: Any, arguments: Any) -> None:
    # A property arrives as its getter or setter, bound to the descriptor.
    use = getattr(getattr(func, "__self__", func), "__name__", None) or str(func)
    for leaf in tree_leaves(arguments):
        if isinstance(leaf, SplitParameter):
            with unobserved():
                leaf._split.restore(use)
