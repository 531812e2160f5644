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
    FakeTensor,
    is_fwd_grad_enabled,
    top_saved_tensors_hooks,
    tree_leaves,
    tree_map_only,
)
from speed_strategy.fusion.logits.uses import USES
from speed_strategy.fusion.logits.views import Form, View
from speed_strategy.ops.core.autocast import autocast_dtype, without_autocast
from speed_strategy.ops.core.library import is_transformed
from speed_strategy.ops.core.stand_ins import METADATA, make_stand_in

_WATCHING_GRADIENTS = (Tensor.retain_grad, Tensor.register_hook)
_GRAD_FN = Tensor.grad_fn.__get__  # type: ignore[union-attr]


class Product:
    """One call of a head. `operands` are those of `F.linear`, or else the logits that it has already computed.

    `on_read` hears whether it is a softmax that was read, and the name of the function that did.
    """

    def __init__(
        self,
        operands: tuple[Tensor, ...],
        on_read: Callable[[bool, str], None] = lambda *_: None,
        defers_softmax: bool = True,
    ) -> None:
        self.operands, self.defers_softmax = operands, defers_softmax
        self.in_a_loss = self.is_watched = False
        self.version = _version(operands[0])
        self._on_read = on_read
        self._unread: list[weakref.ref[_Value]] = []

    def logits(self) -> "LazyLogits":
        rows, *head = self.operands
        classes = head[0].shape[0] if head else rows.shape[-1]
        meta = torch.empty(*rows.shape[:-1], classes, dtype=rows.dtype, device="meta")
        return self.defer(View(rows, tuple(head), meta, rows.ndim - 1), None, _logits_of)

    def defer(self, view: View, source: "_Value | None", func: Callable[[Any], Tensor]) -> "LazyLogits":
        """`func` of `source`, or of this product."""
        value = _Value(self, view, source, _Call(func, view.rows.device))
        self._unread.append(weakref.ref(value))
        return _Link.apply(value, *(self.operands if view.requires_grad else ()))

    def read(self, softmax: bool, reader: str) -> None:
        """Compute every view at once, before anything can write to one of them."""
        self._on_read(softmax, reader)
        while self._unread:
            if (value := self._unread[0]()) is not None:
                value.compute()
            del self._unread[0]


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _logits_of(product: Product) -> Tensor:
    if len(operands := product.operands) > 1:
        with without_autocast(operands[0].device):
            return F.linear(*operands)
    # The fused loss has saved them for backward, which torch's doesn't, so writing to them must do no harm.
    if product.in_a_loss:
        return operands[0].clone()
    # A hook on the operand itself would run in `_Link.backward`, and again after it.
    return operands[0].view_as(operands[0])


class _Call:
    """A call that was put off. It runs in the modes that it was made in."""

    def __init__(self, func: Callable[[Any], Tensor], device: torch.device) -> None:
        self._func, self._device = func, device
        self._modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled(), autocast_dtype(device)
        self._hooks = top_saved_tensors_hooks(False)

    def precedes_checkpoint(self) -> bool:
        """Whether a checkpoint has begun since the call. Its repeat must save the same tensors, read or not."""
        hooks = top_saved_tensors_hooks(False)
        return hooks not in (None, self._hooks) and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"

    def __call__(self, source: Any) -> Tensor:
        inference, grad_enabled, dtype = self._modes
        autocast = without_autocast(self._device) if dtype is None else torch.autocast(self._device.type, dtype)
        saving: contextlib.AbstractContextManager = contextlib.nullcontext()
        if self.precedes_checkpoint():
            saving = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
        with torch.inference_mode(inference), torch.set_grad_enabled(grad_enabled), autocast, saving:
            return self._func(source)


class _Value:
    """The result of `calls`, the first of which is given the product."""

    def __init__(self, product: Product, view: View, source: "_Value | None", call: _Call) -> None:
        self.product, self.view, self._source = product, view, source
        self.calls: tuple[_Call, ...] = (*(source.calls if source else ()), call)
        self.tensor: Tensor | None = None
        self.version = 0

    def compute(self) -> None:
        self.tensor = tensor = self.calls[-1](self._source.get() if self._source else self.product)
        self.version = _version(tensor)
        # Plain torch might have freed all these by now.
        if not self.view.requires_grad:
            self.product, self.calls = Product((tensor,)), ()
        self.view, self._source = View(tensor, (), tensor, self.view.class_dim), None

    def get(self, reader: str = "") -> Tensor:
        if self.tensor is None:
            self.product.read(self.view.form is not Form.LOGITS, reader)
        assert self.tensor is not None
        return self.tensor


class _Link(torch.autograd.Function):
    """Gives lazy logits a place in the graph, for callers that bypass __torch_function__, as custom Functions do."""

    @staticmethod
    def forward(ctx: Any, value: _Value, *operands: Tensor) -> Tensor:
        ctx.value = value
        return LazyLogits(value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        value = ctx.value
        if (_version(value.get()), _version(value.product.operands[0])) != (value.version, value.product.version):
            raise RuntimeError(
                "A fused head's logits were both changed in place and given to a custom autograd.Function or to "
                "compiled code. Change a clone of them, or pass fuse=False."
            )
        # Other uses of the values may have freed their graph by now, so the calls make another, unless it has hooks.
        if value.product.is_watched:
            result = value.get()
        else:
            result = functools.reduce(lambda source, call: call(source), value.calls, value.product)
        wanted = [operand for operand in value.product.operands if operand.requires_grad]
        grads = iter(torch.autograd.grad(result, wanted, grad, retain_graph=True, create_graph=torch.is_grad_enabled()))
        return None, *(next(grads) if operand.requires_grad else None for operand in value.product.operands)


class LazyLogits(Tensor):
    """A head's logits or a view of them. Any call but those of `View.after` and `USES` gets their values."""

    _value: _Value

    def __new__(cls, value: _Value) -> "LazyLogits":
        meta = value.view.meta
        options = {"dtype": meta.dtype, "device": value.view.rows.device}
        if value.tensor is None:
            logits = make_stand_in(cls, meta.shape, meta.stride(), value.get, **options)
        else:  # The compiler's, whose values may be fake.
            logits = Tensor._make_wrapper_subclass(cls, meta.shape, meta.stride(), **options)  # type: ignore[arg-type]
        logits._value = value
        return logits

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # In torch 2.7 the first is false while the compiler inspects its inputs.
        if torch.compiler.is_compiling() or CompileContext.try_get() is not None:
            with DisableTorchFunctionSubclass():
                # The compiler logs its inputs, and its fakes have no values to print.
                return cls.__name__ if func is Tensor.__repr__ else func(*args, **kwargs)
        if func is torch.autograd.grad or func is torch.autograd.backward:
            for leaf in tree_leaves(args[1] if func is torch.autograd.grad else kwargs.get("inputs")):
                _require_in_graph(leaf, func)
        if args and type(first := args[0]) is LazyLogits:
            if func is Tensor.register_hook and _is_fabrics(*args[1:2]):
                return None
            if func in _WATCHING_GRADIENTS:
                _require_in_graph(first, func)
                first._value.product.is_watched = True
            # A hook on the node of a softmax must get the gradient, which a fused loss would take past it.
            if first._value.tensor is None and func in METADATA and (func != _GRAD_FN or first._value.view.is_plain):
                with DisableTorchFunctionSubclass():
                    return func(*args, **kwargs)
            if func == _GRAD_FN:
                first._value.product.is_watched = True
            if (result := _without_values(func, first, args[1:], kwargs)) is not None:
                return result
        return _with_values(func, args, kwargs)

    # C++ callers bypass __torch_function__.
    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        result = _with_values(func, args, kwargs or {})
        # The compiler detaches its fake of an input. Were that plain, a kernel would read the memory that these lack.
        is_fake_copy = func is torch.ops.aten.detach.default and type(result) is FakeTensor
        return cls.__tensor_unflatten__({"_computed": result}) if is_fake_copy else result

    # torch.compile takes them as an input through these three.

    @functools.cached_property
    def _computed(self) -> Tensor:
        return self._value.get().detach()

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["_computed"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: Any) -> "LazyLogits":
        tensor = inner["_computed"]
        view = View(tensor, (), tensor, tensor.ndim - 1)
        value = _Value(Product((tensor,)), view, None, _Call(_logits_of, tensor.device))
        value.tensor = tensor
        logits = LazyLogits(value)
        logits._computed = tensor
        return logits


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
    reader = getattr(func, "__name__", "")
    values, kwargs = tree_map_only(LazyLogits, lambda logits: logits._value.get(reader), (args, kwargs))
    result = func(*values, **kwargs)
    # If a custom Function returned the values themselves, autograd would make them its own output.
    is_same = values and result is values[0] and type(args[0]) is LazyLogits
    return result.detach() if is_same and in_function_forward() and not torch.is_grad_enabled() else result


def _without_values(func: Any, logits: LazyLogits, args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
    value = logits._value
    others = [leaf._value for leaf in tree_leaves((args, kwargs)) if type(leaf) is LazyLogits]
    if any(each.tensor is not None or each.calls[-1].precedes_checkpoint() for each in (value, *others)):
        return None
    # torch's cross_entropy reports itself by its global name, under which `Packing` may have put a wrapper.
    func = getattr(func, "stands_for", func)
    if func in USES:
        if others:
            args, kwargs = tree_map_only(LazyLogits, lambda other: other._value.view, (args, kwargs))
        result = USES[func](func, value.view, args, kwargs)
        if result is not None and result.requires_grad:
            for each in (value, *others):
                each.product.in_a_loss = True
        return result
    if others or in_function_forward() or is_transformed():
        return None
    view = value.view.after(func, args, kwargs)
    if view is None or not (view.form is Form.LOGITS or value.product.defers_softmax):
        return None
    if view is value.view:
        return logits
    if not view.is_plain and _changes_values(value.view, view) and (apart := _apart(value)) is not None:
        return func(apart, *args, **kwargs)
    args = _snapshot(args)
    view = view.detached() if view.requires_grad and not torch.is_grad_enabled() else view
    return value.product.defer(view, value, lambda source: func(source, *args, **kwargs))


def _changes_values(old: View, new: View) -> bool:
    return (old.form, len(old.steps)) != (new.form, len(new.steps))


def _apart(value: _Value) -> Tensor | None:
    """Lazy logits of just these tokens, if that holds less. Evaluation may keep a softmax of a few from every batch."""
    view, held = value.view, value.product.operands[1:] or value.product.operands
    if view.requires_grad or view.form is not Form.LOGITS or view.class_dim != view.meta.ndim - 1:
        return None
    if view.meta.numel() >= held[0].numel():
        return None
    return view.finished(Product((view.logits() if view.head else view.rows.clone(),)).logits()).to(view.meta.dtype)


def _snapshot(argument: Any) -> Any:
    """A mask or a slice's bound may be changed in place before the logits are read."""
    if type(argument) is slice:
        return slice(*_snapshot((argument.start, argument.stop, argument.step)))
    if type(argument) in (tuple, list):
        return type(argument)(map(_snapshot, argument))
    return argument.clone() if isinstance(argument, Tensor) else argument
