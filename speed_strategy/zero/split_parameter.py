"""The guard on a weight that is held in 16 bits.

The user's `Parameter` keeps its identity, shape and fp32 dtype, but has no storage. The ops that autocast
would cast it for get the 16-bit weight. Any other use of its values first brings the exact fp32 weight back.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter
from torch.utils._pytree import tree_leaves

from speed_strategy.ops import linear_cross_entropy
from speed_strategy.ops.casts import operand_copy
from speed_strategy.ops.metadata import METADATA

# Where each op takes its weight.
_WEIGHT_POSITION: dict[Any, int] = {
    F.linear: 1,
    F.conv1d: 1,
    F.conv2d: 1,
    F.conv3d: 1,
    F.conv_transpose1d: 1,
    F.conv_transpose2d: 1,
    F.conv_transpose3d: 1,
    F.embedding: 1,
    torch.addmm: 2,
    operand_copy: 0,
    linear_cross_entropy: 1,
}
_WITHOUT_VALUES = METADATA | {Tensor.grad.__set__, Tensor.requires_grad.__set__, Tensor.requires_grad_}  # type: ignore[attr-defined, union-attr]
_FROM_HALF = {Tensor.stride, Tensor.is_contiguous}


@dataclass
class Split:
    """What stands behind a guarded parameter."""

    half: Tensor
    embeds: bool
    take_gradient: Callable[[Tensor], bool]
    read: Callable[[], Tensor]
    restore: Callable[[str], None]


class _UseHalf(torch.autograd.Function):
    """Stands in for autocast's cast, and hands the 16-bit gradient to the engine without widening it."""

    @staticmethod
    def forward(ctx: Any, param: Tensor, split: Split) -> Tensor:
        ctx.param, ctx.take_gradient = param, split.take_gradient
        return split.half.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:  # type: ignore[override]
        # Hooks on the parameter, and autograd.grad with respect to it, remove the guard: they need a real gradient.
        if type(ctx.param) is SplitParameter and not torch.is_grad_enabled() and ctx.take_gradient(grad):
            return None, None
        return grad.float(), None


class SplitParameter(Parameter):
    _split: Split

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        position = _WEIGHT_POSITION.get(func, len(args))
        if position < len(args) and type(args[position]) is SplitParameter:
            split = args[position]._split
            if _would_cast(func, split, kwargs):
                with torch._C.DisableTorchFunctionSubclass():
                    half = _UseHalf.apply(args[position], split)
                return func(*args[:position], half, *args[position + 1 :], **kwargs)
        if func in _WITHOUT_VALUES:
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


def _would_cast(func: Any, split: Split, kwargs: dict[str, Any]) -> bool:
    device = split.half.device.type
    if not torch.is_autocast_enabled(device) or torch.get_autocast_dtype(device) != split.half.dtype:
        return False
    if func is F.embedding:
        return split.embeds and kwargs.get("max_norm") is None and not kwargs.get("sparse")
    return "out" not in kwargs


def _restore_all(func: Any, arguments: Any) -> None:
    # A property arrives as its getter or setter, bound to the descriptor.
    use = getattr(getattr(func, "__self__", func), "__name__", None) or str(func)
    for leaf in tree_leaves(arguments):
        if type(leaf) is SplitParameter:
            leaf._split.restore(use)
