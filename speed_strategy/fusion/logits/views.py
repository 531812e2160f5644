"""Follows what is done to a head's logits, without their values.

Casts, reshapes and slices are applied to their rows. A row is what one token's logits are made from: its hidden state,
or its logits as the head wrote them. A temperature, a cap and a softmax are only noted.
"""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from speed_strategy.ops.core.autocast import without_autocast
from speed_strategy.ops.loss.options import is_temperature


class Form(enum.Enum):
    LOGITS = enum.auto()
    LOG_PROBABILITIES = enum.auto()
    PROBABILITIES = enum.auto()


_CASTS = (Tensor.float, Tensor.to, Tensor.contiguous)
_RESHAPES = (Tensor.view, Tensor.reshape, Tensor.flatten, torch.reshape, torch.flatten)
_PERMUTATIONS = (Tensor.transpose, Tensor.permute, torch.transpose, torch.permute)
_DIVISIONS = (Tensor.__truediv__, Tensor.div, torch.div)
_MULTIPLICATIONS = (Tensor.__mul__, Tensor.__rmul__, Tensor.mul, torch.mul)
_TANHS = (Tensor.tanh, torch.tanh)
_SOFTMAXES: dict[Any, Form] = {
    **dict.fromkeys((Tensor.log_softmax, torch.log_softmax, F.log_softmax), Form.LOG_PROBABILITIES),
    **dict.fromkeys((Tensor.softmax, torch.softmax, F.softmax), Form.PROBABILITIES),
}


def by_name(names: Sequence[str], args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments after the first. It is empty if any of them is not among `names`."""
    given = dict(zip(names, args, strict=False)) | kwargs
    return given if len(given) == len(args) + len(kwargs) and given.keys() <= set(names) else {}


@dataclass(frozen=True)
class View:
    """A tensor that has `form` of the logits, or of `cap * tanh(logits / cap)`, over `temperature`.

    Attributes:
        rows: Shaped like the tensor, but for its width at `class_dim`.
        head: The weight and any bias that make logits of the rows. It is empty if they are logits already.
        meta: It has the tensor's shape, strides and dtype.
        steps: The calls that made the cap and the temperature, each with the dtype that it was made in.
    """

    rows: Tensor
    head: tuple[Tensor, ...]
    meta: Tensor
    class_dim: int
    temperature: float = 1.0
    form: Form = Form.LOGITS
    cap: float | None = None
    steps: tuple[tuple[torch.dtype, Callable[[Tensor], Tensor]], ...] = ()

    @property
    def requires_grad(self) -> bool:
        return any(tensor.requires_grad for tensor in (self.rows, *self.head))

    @property
    def is_plain(self) -> bool:
        return not self.steps and self.form is Form.LOGITS

    def logits(self) -> Tensor:
        """Those of its own tokens, from its head, with the classes last."""
        with without_autocast(self.rows.device):
            return F.linear(self.rows.movedim(self.class_dim, -1), *self.head)

    def finished(self, logits: Tensor) -> Tensor:
        """What its steps make of any of the head's logits, rounded as torch would."""
        for dtype, step in self.steps:
            logits = step(logits.to(dtype))
        return logits

    def detached(self) -> "View":
        return replace(self, rows=self.rows.detach(), head=tuple(tensor.detach() for tensor in self.head))

    def operands(self) -> tuple[Tensor, Any, Any]:
        """The input, weight and bias of an op, which takes the classes last."""
        # Each of many short slices would hold a gradient of the weight's size until backward.
        if self.head and self.meta.numel() < self.head[0].numel() and self.requires_grad and torch.is_grad_enabled():
            return self.logits(), None, None
        weight, bias = (*self.head, None, None)[:2]
        return self.rows.movedim(self.class_dim, -1), weight, bias

    def is_class_dim(self, dim: Any) -> bool:
        return type(dim) is int and dim in (self.class_dim, self.class_dim - self.meta.ndim)

    def after(self, func: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> "View | None":
        """The view that the call gives, or None if it needs values."""
        classes_last = self.class_dim == self.meta.ndim - 1
        if func in _CASTS:
            return self._cast(func, args, kwargs)
        if func in _RESHAPES and classes_last:
            meta = func(self.meta, *args, **kwargs)
            if meta.shape[-1:] == self.meta.shape[-1:] and meta.dtype == self.meta.dtype:
                return self._with_rows(self.rows.reshape(*meta.shape[:-1], self.rows.shape[-1]), meta)
        if func in _PERMUTATIONS:
            marks = [2 if dim == self.class_dim else 1 for dim in range(self.meta.ndim)]
            class_dim = func(self.meta.new_empty(marks), *args, **kwargs).shape.index(2)
            rows, meta = func(self.rows, *args, **kwargs), func(self.meta, *args, **kwargs)
            return replace(self, rows=rows, meta=meta, class_dim=class_dim)
        if func is Tensor.__getitem__ and classes_last:
            return self._index(args[0])
        if self.form is not Form.LOGITS:
            return None
        if func in _DIVISIONS or func in _MULTIPLICATIONS:
            return self._scale(func, by_name(("other",), args, kwargs).get("other"))
        if func in _TANHS and self.cap is None and not args and not kwargs:
            # tanh(x / t) is x with a cap of t, over t.
            return self._with_step(func, cap=self.temperature)
        return self._softmax(func, args, kwargs) if func in _SOFTMAXES else None

    def _with_rows(self, rows: Tensor, meta: Tensor) -> "View":
        return replace(self, rows=rows, meta=meta, class_dim=meta.ndim - 1)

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
            return self._with_rows(rows, self.meta.new_empty(*rows.shape[:-1], self.meta.shape[-1]))
        parts = index if type(index) is tuple else (index,)
        if not parts or not all(part is ... or type(part) in (int, slice) for part in parts):
            return None
        reaches_classes = ... in parts or len(parts) >= self.meta.ndim
        if reaches_classes and parts[-1] != slice(None) and (parts[-1] is not ... or len(parts) > self.meta.ndim):
            return self._some_classes(parts)
        return self._with_rows(self.rows[index], self.meta[index])

    def _some_classes(self, parts: tuple) -> "View | None":
        """As when a model cuts off the padding of its vocabulary."""
        meta, classes = self.meta[parts], parts[-1]
        if type(classes) is not slice or classes.step is not None or self.form is not Form.LOGITS or not meta.shape[-1]:
            return None
        rows = self.rows[(*parts[:-1], slice(None)) if self.head else parts]
        return replace(self._with_rows(rows, meta), head=tuple(tensor[classes] for tensor in self.head))

    def _scale(self, func: Callable[..., Any], number: Any) -> "View | None":
        if not isinstance(number, int | float) or not is_temperature(number):
            return None
        if number == 1:
            return replace(self, meta=torch.empty_like(self.meta))
        temperature = self.temperature * number if func in _DIVISIONS else self.temperature / number
        return (
            self._with_step(lambda x: func(x, number), temperature=temperature) if is_temperature(temperature) else None
        )

    def _with_step(self, step: Callable[[Tensor], Tensor], **changes: Any) -> "View":
        return replace(self, meta=torch.empty_like(self.meta), steps=(*self.steps, (self.meta.dtype, step)), **changes)

    def _softmax(self, func: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> "View | None":
        if not self.is_class_dim(by_name(("dim", "dtype", "_stacklevel"), args, kwargs).get("dim")):
            return None
        # Whether autocast widens a softmax depends on the device.
        dtype = func(self.rows.new_empty([0] * self.meta.ndim, dtype=self.meta.dtype), *args, **kwargs).dtype
        if dtype not in (self.meta.dtype, torch.float32):
            return None
        return replace(self, meta=self.meta.new_empty(self.meta.shape, dtype=dtype), form=_SOFTMAXES[func])
