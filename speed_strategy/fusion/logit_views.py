"""The calls that code makes on logits on their way to a loss, and what each means for the rows behind them.

A row is what one token's logits are made from: its hidden state, or its logits as the head wrote them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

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
