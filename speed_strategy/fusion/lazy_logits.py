"""Logits that are computed only if something other than a cross-entropy uses them.

Until then, casts, reshapes and slices are applied to their rows. A row is what one token's logits are made from: its
hidden state, or its logits as the head wrote them.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from speed_strategy import ops
from speed_strategy._compat import CompileContext, DisableTorchFunctionSubclass, tree_leaves, tree_map_only
from speed_strategy.ops.core.autocast import autocast_dtype, without_autocast
from speed_strategy.ops.core.stand_ins import METADATA, make_stand_in

_LOSS_SIGNATURE = inspect.signature(F.cross_entropy)
_WATCHING_GRADIENTS = (Tensor.retain_grad, Tensor.register_hook)
_CASTS = (Tensor.float, Tensor.to, Tensor.contiguous)
_RESHAPES = (Tensor.view, Tensor.reshape, Tensor.flatten, torch.reshape, torch.flatten)
_PERMUTATIONS = (Tensor.transpose, Tensor.permute, torch.transpose, torch.permute)


@dataclass(frozen=True)
class View:
    """`rows` is shaped like the logits, but for its width at `class_dim`. `meta` has their shape, strides and dtype."""

    rows: Tensor
    meta: Tensor
    class_dim: int

    def after(self, func: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> "View | None":
        """The view that the call gives, or None if it needs values."""
        classes_last = self.class_dim == self.meta.ndim - 1
        if func in _CASTS:
            return self._cast(func, args, kwargs)
        if func in _RESHAPES and classes_last:
            meta = func(self.meta, *args, **kwargs)
            if meta.shape[-1:] == self.meta.shape[-1:] and meta.dtype == self.meta.dtype:
                return View(self.rows.reshape(*meta.shape[:-1], self.rows.shape[-1]), meta, meta.ndim - 1)
        if func in _PERMUTATIONS:
            marks = [2 if dim == self.class_dim else 1 for dim in range(self.meta.ndim)]
            class_dim = func(self.meta.new_empty(marks), *args, **kwargs).shape.index(2)
            return View(func(self.rows, *args, **kwargs), func(self.meta, *args, **kwargs), class_dim)
        if func is Tensor.__getitem__ and classes_last:
            return self._index(args[0])
        return None

    def _cast(self, func: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> "View | None":
        if func is Tensor.to:
            if "copy" in kwargs or len(args) > 1 or any(isinstance(arg, Tensor) for arg in args):
                return None
            target = torch.empty(0, dtype=self.meta.dtype, device=self.rows.device).to(*args, **kwargs)
            if target.device != self.rows.device or target.dtype not in (self.meta.dtype, torch.float32):
                return None
            meta = self.meta.to(target.dtype)
        else:
            meta = func(self.meta, *args, **kwargs)
        return self if meta is self.meta else replace(self, meta=meta)

    def _index(self, index: Any) -> "View | None":
        if type(index) is Tensor and index.dtype == torch.bool and 0 < index.ndim < self.meta.ndim:
            rows = self.rows[index]
            return View(rows, self.meta.new_empty(*rows.shape[:-1], self.meta.shape[-1]), rows.ndim - 1)
        parts = index if type(index) is tuple else (index,)
        if not parts or not all(part is ... or type(part) in (int, slice) for part in parts):
            return None
        reaches_classes = ... in parts or len(parts) >= self.meta.ndim
        if reaches_classes and parts[-1] != slice(None) and (parts[-1] is not ... or len(parts) > self.meta.ndim):
            return None
        meta = self.meta[index]
        return View(self.rows[index], meta, meta.ndim - 1)


class Product:
    """One call of a head. `operands` are those of `F.linear`, or else the logits that it has already computed."""

    def __init__(self, operands: tuple[Tensor, ...], on_read: Callable[[], None]) -> None:
        self.operands = operands
        self.in_a_loss = False
        self.modes = _modes()
        self._on_read = on_read
        self._unread: list[weakref.ref[_Value]] = []

    def logits(self) -> "LazyLogits":
        rows, *head = self.operands
        classes = head[0].shape[0] if head else rows.shape[-1]
        meta = torch.empty(*rows.shape[:-1], classes, dtype=rows.dtype, device="meta")
        return self.defer(View(rows, meta, rows.ndim - 1), self._compute)

    def defer(self, view: View, compute: Callable[[], Tensor]) -> "LazyLogits":
        value = _Value(self, compute)
        self._unread.append(weakref.ref(value))
        return _Link.apply(view, value, *self.operands)

    def read(self) -> None:
        """Compute every view at once, before anything can write to one of them."""
        self._on_read()
        grad_enabled, inference = self.modes
        with (
            torch.inference_mode(inference),
            torch.set_grad_enabled(grad_enabled),
            without_autocast(self.operands[0].device),
        ):
            while self._unread:
                if (value := self._unread[0]()) is not None:
                    value.tensor = value.compute()
                    value.version = 0 if inference else value.tensor._version
                del self._unread[0]

    def _compute(self) -> Tensor:
        if len(self.operands) > 1:
            return F.linear(*self.operands)
        # The fused loss has saved them for backward, which torch's doesn't, so writing to them must do no harm.
        return self.operands[0].clone() if self.in_a_loss else self.operands[0]


class _Value:
    def __init__(self, product: Product, compute: Callable[[], Tensor]) -> None:
        self.product, self.compute = product, compute
        self.tensor: Tensor | None = None
        self.version = 0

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
    """Follows casts, reshapes and slices without values, and sends `F.cross_entropy` to the fused ops."""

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
            if first._value.tensor is None and (result := _without_values(func, first, args[1:], kwargs)) is not None:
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
        return LazyLogits(View(tensor, tensor, tensor.ndim - 1), value)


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


def _modes() -> tuple[bool, bool]:
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled()


def _with_values(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(LazyLogits, lambda logits: logits._value.get(), (args, kwargs))
    return func(*args, **kwargs)


def _without_values(func: Any, logits: LazyLogits, args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
    value = logits._value
    if any(type(leaf) is LazyLogits for leaf in tree_leaves((args, kwargs))):
        return None
    if func is F.cross_entropy:
        return _loss(logits._view, value.product, args, kwargs)
    view = logits._view.after(func, args, kwargs) if _modes() == value.product.modes else None
    if view is None:
        return None
    if view is logits._view:
        return logits
    args = tree_map_only(Tensor, Tensor.clone, args)  # A mask may be reused before the logits are read.
    return value.product.defer(view, lambda: func(value.get(), *args, **kwargs))


def _loss(view: View, product: Product, args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
    call = _LOSS_SIGNATURE.bind(None, *args, **kwargs)
    call.apply_defaults()
    given, target = call.arguments, call.arguments["target"]
    if view.class_dim != 1 or any(given[name] is not None for name in ("weight", "size_average", "reduce")):
        return None
    rows, head = view.rows.movedim(1, -1), product.operands[1:]
    if type(target) is not Tensor or (target.dtype, target.shape) != (torch.int64, rows.shape[:-1]):
        return None
    options = {name: given[name] for name in ("ignore_index", "reduction", "label_smoothing")}
    dtype = view.meta.dtype if autocast_dtype(rows.device) is None else torch.float32
    with without_autocast(rows.device):
        if head:
            loss = ops.linear_cross_entropy(rows, head[0], target, *head[1:], **options)
        else:
            loss = ops.cross_entropy(rows, target, **options)
    product.in_a_loss = product.in_a_loss or loss.requires_grad
    return loss.to(dtype)
