"""Logits that are computed only if something needs their values.

Until then `views` follows what is done to them, and `uses` gives their losses to the fused ops.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from speed_strategy._compat import (
    CompileContext,
    DisableTorchFunctionSubclass,
    is_fwd_grad_enabled,
    top_saved_tensors_hooks,
    tree_leaves,
    tree_map_only,
)
from speed_strategy.fusion.logits.uses import USES
from speed_strategy.fusion.logits.views import View
from speed_strategy.ops.core.autocast import autocast_dtype, without_autocast
from speed_strategy.ops.core.library import is_transformed
from speed_strategy.ops.core.stand_ins import METADATA, make_stand_in

_WATCHING_GRADIENTS = (Tensor.retain_grad, Tensor.register_hook)


class Product:
    """One call of a head. `operands` are those of `F.linear`, or else the logits that it has already computed."""

    def __init__(self, operands: tuple[Tensor, ...], on_read: Callable[[], None]) -> None:
        self.operands = operands
        self.in_a_loss = False
        self._on_read = on_read
        self._unread: list[weakref.ref[_Value]] = []

    def logits(self) -> "LazyLogits":
        rows, *head = self.operands
        classes = head[0].shape[0] if head else rows.shape[-1]
        meta = torch.empty(*rows.shape[:-1], classes, dtype=rows.dtype, device="meta")
        return self.defer(View(rows, tuple(head), meta, rows.ndim - 1), self._compute)

    def defer(self, view: View, compute: Callable[[], Tensor]) -> "LazyLogits":
        value = _Value(self, compute)
        self._unread.append(weakref.ref(value))
        return _Link.apply(view, value, *(self.operands if view.requires_grad else ()))

    def read(self) -> None:
        """Compute every view at once, before anything can write to one of them."""
        self._on_read()
        while self._unread:
            if (value := self._unread[0]()) is not None:
                value.compute()
            del self._unread[0]

    def _compute(self) -> Tensor:
        if len(self.operands) > 1:
            with without_autocast(self.operands[0].device):
                return F.linear(*self.operands)
        # The fused loss has saved them for backward, which torch's doesn't, so writing to them must do no harm.
        return self.operands[0].clone() if self.in_a_loss else self.operands[0]


class _Value:
    """The result of a call that was put off. It is computed in the modes that the call was made in."""

    def __init__(self, product: Product, call: Callable[[], Tensor]) -> None:
        self.product, self._call = product, call
        self.tensor: Tensor | None = None
        self.version = 0
        self._device = product.operands[0].device
        self._modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled(), autocast_dtype(self._device)
        self._hooks = top_saved_tensors_hooks(False)

    def is_checkpoint_input(self) -> bool:
        """Whether a checkpoint has begun since the call. Its repeat must save the same tensors, read or not."""
        hooks = top_saved_tensors_hooks(False)
        return hooks not in (None, self._hooks) and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"

    def compute(self) -> None:
        inference, grad_enabled, dtype = self._modes
        autocast = without_autocast(self._device) if dtype is None else torch.autocast(self._device.type, dtype)
        saving: contextlib.AbstractContextManager = contextlib.nullcontext()
        if self.is_checkpoint_input():
            saving = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
        with torch.inference_mode(inference), torch.set_grad_enabled(grad_enabled), autocast, saving:
            self.tensor = self._call()
        self.version = 0 if self.tensor.is_inference() else self.tensor._version
        # The call holds the value before this one, which plain torch might have freed by now.
        del self._call

    def get(self) -> Tensor:
        if self.tensor is None:
            self.product.read()
        assert self.tensor is not None
        return self.tensor


class _Link(torch.autograd.Function):
    """Gives lazy logits a place in the graph, for callers that bypass __torch_function__, as custom Functions do."""

    @staticmethod
    def forward(ctx: Any, view: View, value: _Value, *operands: Tensor) -> Tensor:
        ctx.value = value
        return LazyLogits(view, value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if ctx.value.get()._version != ctx.value.version:
            raise RuntimeError(
                "A fused head's logits were both changed in place and given to a custom autograd.Function or to "
                "compiled code. Change a clone of them, or pass fuse=False."
            )
        operands = ctx.value.product.operands
        wanted = [operand for operand in operands if operand.requires_grad]
        grads = iter(
            torch.autograd.grad(ctx.value.get(), wanted, grad, retain_graph=True, create_graph=torch.is_grad_enabled())
        )
        return None, None, *(next(grads) if operand.requires_grad else None for operand in operands)


class LazyLogits(Tensor):
    """A head's logits or a view of them. Any call but those of `View.after` and `USES` gets their values."""

    _view: View
    _value: _Value

    def __new__(cls, view: View, value: _Value) -> "LazyLogits":
        meta = view.meta
        options = {"dtype": meta.dtype, "device": view.rows.device}
        if value.tensor is None:
            logits = make_stand_in(cls, meta.shape, meta.stride(), value.get, **options)
        else:  # The compiler's, whose values may be fake.
            logits = Tensor._make_wrapper_subclass(cls, meta.shape, meta.stride(), **options)  # type: ignore[arg-type]
        logits._view, logits._value = view, value
        return logits

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # In torch 2.7 the first is false while the compiler inspects its inputs.
        if torch.compiler.is_compiling() or CompileContext.try_get() is not None:
            with DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if func is torch.autograd.grad or func is torch.autograd.backward:
            for leaf in tree_leaves(args[1] if func is torch.autograd.grad else kwargs.get("inputs")):
                _require_in_graph(leaf, func)
        if args and type(first := args[0]) is LazyLogits:
            if func is Tensor.register_hook and _is_fabrics(*args[1:2]):
                return None
            if func in _WATCHING_GRADIENTS:
                _require_in_graph(first, func)
            if first._value.tensor is None and func in METADATA:
                with DisableTorchFunctionSubclass():
                    return func(*args, **kwargs)
            if (result := _without_values(func, first, args[1:], kwargs)) is not None:
                return result
        return _with_values(func, args, kwargs)

    # C++ callers bypass __torch_function__.
    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _with_values(func, args, kwargs or {})

    # torch.compile takes them as an input through these three.

    @functools.cached_property
    def _computed(self) -> Tensor:
        return self._value.get().detach()

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["_computed"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: Any) -> "LazyLogits":
        tensor = inner["_computed"]
        value = _Value(Product((tensor,), lambda: None), lambda: tensor)
        value.tensor = tensor
        return LazyLogits(View(tensor, (), tensor, tensor.ndim - 1), value)


def source_of(tensor: Tensor) -> Tensor:
    """A tensor that the gradient of this one passes through, and that can be hooked without computing any logits."""
    return tensor._value.product.operands[0] if type(tensor) is LazyLogits else tensor


def _is_fabrics(hook: Any = None) -> bool:
    """Lightning Fabric hooks all that a model returns, only to check who has called backward."""
    return getattr(getattr(hook, "func", None), "__module__", "").endswith("fabric.wrappers")


def _require_in_graph(logits: Any, func: Any) -> None:
    if type(logits) is LazyLogits and logits._value.product.in_a_loss:
        raise RuntimeError(
            f"{func.__name__} was called for logits whose loss has already been computed by a fused op, so its "
            "gradient won't pass through them. Read them before the loss, or pass fuse=False."
        )


def in_function_forward() -> bool:
    """In a custom Function's forward, reentrant checkpointing's for one, the output gets its graph afterwards."""
    return not is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def _with_values(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(LazyLogits, lambda logits: logits._value.get(), (args, kwargs))
    return func(*args, **kwargs)


def _without_values(func: Any, logits: LazyLogits, args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
    value = logits._value
    others = [leaf._value for leaf in tree_leaves((args, kwargs)) if type(leaf) is LazyLogits]
    if any(each.tensor is not None or each.is_checkpoint_input() for each in (value, *others)):
        return None
    if func in USES:
        if others:
            args, kwargs = tree_map_only(LazyLogits, lambda other: other._view, (args, kwargs))
        result = USES[func](func, logits._view, args, kwargs)
        if result is not None and result.requires_grad:
            for each in (value, *others):
                each.product.in_a_loss = True
        return result
    if others or in_function_forward() or is_transformed():
        return None
    view = logits._view.after(func, args, kwargs)
    if view is None:
        return None
    if view is logits._view:
        return logits
    args = tree_map_only(Tensor, Tensor.clone, args)  # A mask may be reused before the logits are read.
    view = view.detached() if view.requires_grad and not torch.is_grad_enabled() else view
    return value.product.defer(view, lambda: func(value.get(), *args, **kwargs))
