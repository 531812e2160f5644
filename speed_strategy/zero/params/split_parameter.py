"""The parameter class that guards a split weight, which is held in 16 bits.

The user's `Parameter` keeps its identity, shape and fp32 dtype, but is a stand-in without memory. The ops that autocast
would cast it for get the 16-bit weight. Any other use of its values first brings the exact fp32 weight back.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Parameter

from speed_strategy._compat import (
    DisableTorchFunctionSubclass,
    are_functorch_transforms_active,
    disable_current_modes,
    dispatch_key_parse,
    dispatch_tls_local_include_set,
    get_tracing_state,
    len_torch_dispatch_stack,
    set_tracing_state,
    temporarily_clear_interpreter_stack,
    tree_leaves,
)
from speed_strategy.ops import linear_cross_entropy
from speed_strategy.ops.core.autocast import operand, operand_copy
from speed_strategy.ops.core.library import applying
from speed_strategy.ops.core.stand_ins import METADATA, fill, vacate
from speed_strategy.ops.core.tensors import KERNEL_DTYPES, PLAIN_TYPES
from speed_strategy.ops.layers.kept import Keeper, product_dtype
from speed_strategy.ops.layers.linear import kept_linear
from speed_strategy.spawning import keep_for_spawned_process

TakeGradient = Callable[[Tensor], bool]
# Each is told of a parameter whose memory has just been taken away.
guard_hooks: list[Callable[[Parameter], None]] = []

_NOTHING = nullcontext()
# The modes of torch.export are on a stack of their own, and set this key.
_PRE_DISPATCH = dispatch_key_parse("PreDispatch")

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
# Ops that only read a weight in fp32, and save nothing of it: a lookup, and peft's sums of a weight and its adapter.
WIDENED: dict[Any, int] = {F.embedding: 1, Tensor.add: 0, torch.baddbmm: 0}
WITHOUT_VALUES = METADATA | {Tensor.stride, Tensor.is_contiguous, Tensor.requires_grad_}
WITHOUT_VALUES |= {Tensor.grad.__set__, Tensor.requires_grad.__set__}  # type: ignore[attr-defined, union-attr]


@dataclass
class Split:
    """What stands behind a guarded parameter."""

    half: Tensor
    device: torch.device
    embeds: bool
    take_gradient: TakeGradient
    read: Callable[[], Tensor]
    restore: Callable[[str], None]
    # Has the current stream wait for the last update of `half`.
    await_update: Callable[[], object] = field(default=lambda: None, kw_only=True)
    # In backward: this many elements of the outgoing gradient buffer, from this weight on, or None if there is no such
    # place. Write the gradients there, and give each weight's part to its `take_gradient`, which then copies nothing.
    gradient_space: Callable[[int], Tensor | None] = field(default=lambda numel: None, kw_only=True)
    # Whether `half` has the exact values. While such a weight is frozen, a widened copy serves the ops in `WIDENED`.
    lossless: bool = field(default=False, kw_only=True)

    @functools.cached_property
    def device_type(self) -> str:
        return self.device.type

    @functools.cached_property
    def matrix_dtype(self) -> torch.dtype | None:
        return self.half.dtype if self.half.ndim == 2 and self.half.is_contiguous() and self.half.numel() else None

    @functools.cached_property
    def keeper(self) -> Keeper:
        return Keeper(self.take_gradient, self.gradient_space, functools.partial(_link, self.take_gradient))

    def matrix(self, dtype: torch.dtype) -> Tensor | None:
        """The 16-bit weight, or None unless it is a contiguous matrix of this dtype that may be read now."""
        if dtype is not self.matrix_dtype:
            return None
        self.await_update()
        return self.half


def _link(take_gradient: TakeGradient, weight: Tensor, value: Tensor) -> Tensor:
    with DisableTorchFunctionSubclass():
        return use_value(weight, value, take_gradient)


class UseValue(torch.autograd.Function):
    """Links a guarded parameter to a tensor that has its values. A 16-bit gradient goes to the engine unwidened."""

    @staticmethod
    def forward(ctx: Any, param: Tensor, value: Tensor, take_gradient: TakeGradient | None) -> Tensor:
        # A view that was kept here would keep its weight in use.
        ctx.param, ctx.dtype, ctx.take_gradient = param if take_gradient else None, param.dtype, take_gradient
        # A compiled graph gives None for a weight that it has only read. A zero would have the optimizer decay it.
        ctx.set_materialize_grads(False)
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:  # type: ignore[override]
        if grad is None:
            return None, None, None
        # Hooks on the parameter, and autograd.grad with respect to it, remove the guard: they need a real gradient.
        narrow = grad.itemsize < ctx.dtype.itemsize and isinstance(ctx.param, SplitParameter)
        if narrow and not torch.is_grad_enabled() and ctx.take_gradient(grad):
            return None, None, None
        return grad.to(ctx.dtype), None, None


# Its callers have ruled out torch.func's transforms, with `is_transformed`.
use_value: Callable[[Tensor, Tensor, TakeGradient | None], Tensor] = applying(UseValue)


class SplitParameter(Parameter):
    _split: Split

    # zero_grad uses this for every weight in every step, and the way through __torch_function__ is slow.

    @property
    def grad(self) -> Tensor | None:
        with DisableTorchFunctionSubclass():
            return self._grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        with DisableTorchFunctionSubclass():
            self._grad = value

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is F.linear and not kwargs and (output := linear(*args)) is not None:
            return output
        kwargs = kwargs or {}
        position = WEIGHT_POSITION.get(func, len(args))
        if position < len(args) and type(args[position]) is SplitParameter:
            # Another thread may have just removed the guard.
            split = getattr(args[position], "_split", None)
            if split is not None and _would_cast(func, split, kwargs):
                split.await_update()
                half = _link(split.take_gradient, args[position], split.half)
                return func(*args[:position], half, *args[position + 1 :], **kwargs)
        if func in WIDENED and (output := _on_widened(func, args, kwargs)) is not None:
            return output
        if func is torch.empty_like and args and str(kwargs.get("device")) == "meta":
            return torch.empty_strided(
                args[0].shape, args[0].stride(), dtype=kwargs.get("dtype") or args[0].dtype, device="meta"
            )
        if func in WITHOUT_VALUES:
            with DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        for leaf in tree_leaves((args, kwargs)):
            restore(leaf, name_of(func))
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Parameter:
        split = getattr(self, "_split", None)
        return Parameter(self.data.clone() if split is None else split.read(), self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        copy = self.__deepcopy__({})
        vars(copy).update({name: value for name, value in vars(self).items() if name != "_split"})
        keep_for_spawned_process(copy)
        return copy.__reduce_ex__(protocol)

    def detach(self) -> Tensor:
        detached, caller = Tensor.detach(self), sys._getframe(1)
        # For a subclass, `Parameter(weight)` asks this method for another tensor of the weight's type.
        asked = caller.f_code is Parameter.__new__.__code__ and caller.f_locals["cls"] is Parameter
        return Parameter(self) if asked else detached

    # torch doesn't route these two through __torch_function__.

    def set_(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        # Adding or removing a parametrization, as peft does in each forward pass, sets a weight to itself.
        if len(args) == 1 and args[0] is self and not self.requires_grad:
            return self
        restore(self, "set_")
        return self.set_(*args, **kwargs)

    def as_subclass(self, cls: Any) -> Any:
        restore(self, "as_subclass")
        return self.as_subclass(cls)


def linear(input: Any, weight: Any, bias: Any = None) -> Tensor | None:
    """`F.linear` as one autograd node, with autocast's results. None unless the weight alone is guarded, and suits."""
    split = weight.__dict__.get("_split") if isinstance(weight, SplitParameter) else None
    if split is None or (dtype := product_dtype(input)) is None:
        return None
    if bias is not None and (type(bias) not in PLAIN_TYPES or bias.ndim != 1 or bias.dtype not in KERNEL_DTYPES):
        return None
    # For a strided batch, torch rounds the product before it adds the bias.
    if not input.is_contiguous() or (value := split.matrix(dtype)) is None:
        return None
    return kept_linear(input.to(dtype), weight, None if bias is None else bias.to(dtype), value, split.keeper, False)


def _on_widened(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    position = WIDENED[func]
    split = getattr(args[position], "_split", None) if position < len(args) else None
    if split is None or not split.lossless or args[position].requires_grad or is_transformed() or "out" in kwargs:
        return None
    if func is not F.embedding:
        return func(split.half.float(), *args[1:], **kwargs)
    return F.embedding(args[0], split.half, **kwargs).float() if kwargs.get("max_norm") is None else None


def guard(
    splits: Mapping[Parameter, Split],
    cls: type[SplitParameter] = SplitParameter,
    allowed: Callable[[], bool] = lambda: True,
) -> bool:
    """Take the parameters' memory away, if that is still `allowed` once no other thread can begin to use it."""
    for param, split in splits.items():
        vars(param)["_split"] = split
        param.__class__ = cls
    goes_ahead = False
    try:
        with DisableTorchFunctionSubclass():
            goes_ahead = allowed()
    finally:
        for param, split in splits.items():
            if goes_ahead:
                fetch = functools.partial(_values_of, param)
                vacate(param, split.half.shape, split.half.stride(), fetch, dtype=param.dtype, device=split.device)
                for hook in guard_hooks:
                    hook(param)
            else:
                _make_ordinary(param)
    return goes_ahead


def unguard(param: Parameter, value: Tensor) -> None:
    fill(param, value)
    _make_ordinary(param)


def restore(value: Any, use: str) -> None:
    """Give a guarded parameter its memory back."""
    if isinstance(value, SplitParameter) and (split := getattr(value, "_split", None)) is not None:
        with unobserved():
            split.restore(use)


def name_of(func: Any) -> str:
    # A property arrives as its getter or setter, bound to the descriptor.
    return getattr(getattr(func, "__self__", func), "__name__", None) or str(func)


def _make_ordinary(param: Parameter) -> None:
    param.__class__ = Parameter
    del vars(param)["_split"]


def _values_of(param: Parameter) -> Tensor:
    restore(param, "TorchScript or native code")
    with DisableTorchFunctionSubclass():
        return param.data


def is_transformed() -> bool:
    """Whether a tracer or torch.func is looking on. They need the real weight."""
    return torch.jit.is_tracing() or are_functorch_transforms_active() or forward_ad._current_level >= 0


def unobserved() -> AbstractContextManager[None]:
    """Hide the block from tracers, torch.func and dispatch modes. Fetching a weight is no part of what they record."""
    watched = len_torch_dispatch_stack() or get_tracing_state() or are_functorch_transforms_active()
    return _hidden() if watched or dispatch_tls_local_include_set().has(_PRE_DISPATCH) else _NOTHING


@contextmanager
def _hidden() -> Iterator[None]:
    state = get_tracing_state()
    set_tracing_state(None)
    try:
        with temporarily_clear_interpreter_stack(), disable_current_modes():
            yield
    finally:
        set_tracing_state(state)


def _would_cast(func: Any, split: Split, kwargs: dict[str, Any]) -> bool:
    device = split.device_type
    if is_transformed():
        return False
    if not torch.is_autocast_enabled(device) or torch.get_autocast_dtype(device) != split.half.dtype:
        return False
    if func is F.embedding:
        return split.embeds and kwargs.get("max_norm") is None and not kwargs.get("sparse")
    return "out" not in kwargs
