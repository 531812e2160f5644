"""Keeps autograd from holding gathered weights between forward and backward. It saves where to find them instead."""

from bisect import bisect_right
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from speed_strategy.zero.slot import Slot
from speed_strategy.zero.split_parameter import SplitParameter


@dataclass(frozen=True)
class _Contents:
    slots: Sequence[Slot]
    starts: list[int]
    dtype: torch.dtype
    stands_in: bool


@dataclass(frozen=True)
class _SavedWeight:
    slot: Slot
    dtype: torch.dtype
    # Size, strides and offset within the weight. None for all of it.
    view: tuple[Any, ...] | None
    version: int


def mark(tensor: Tensor, slots: Sequence[Slot], stands_in: bool = False) -> None:
    """Note that this tensor's storage holds these weights, laid out as in their bucket, or stands in for one."""
    starts = [slot.span.start - slots[0].span.start for slot in slots]
    vars(tensor.untyped_storage())["_speed_contents"] = _Contents(slots, starts, tensor.dtype, stands_in)


def saving_references() -> AbstractContextManager:
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


@torch.compiler.disable
def _pack(tensor: Tensor) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        contents = None
        if tensor.layout == torch.strided and not tensor.is_nested and torch._C._has_storage(tensor):
            contents = _contents_of(tensor)
        if contents is None or contents.dtype != tensor.dtype:
            # With its grad_fn, an output would be in a reference cycle with the node that saves it. And a lent
            # parameter keeps its values only while something refers to their storage.
            keeps = tensor.is_leaf and type(tensor) is not nn.Parameter
            return tensor if keeps else tensor.detach(), tensor._version
        offset = int(tensor.storage_offset())
        index = bisect_right(contents.starts, offset) - 1
        slot = contents.slots[index]
        view = None if contents.stands_in else (tensor.shape, tensor.stride(), offset - contents.starts[index])
        return _SavedWeight(slot, tensor.dtype, view, slot.param._version)


def _contents_of(tensor: Tensor) -> _Contents | None:
    return getattr(tensor.untyped_storage(), "_speed_contents", None)


@torch.compiler.disable
def _unpack(saved: Any) -> Tensor:
    if not isinstance(saved, _SavedWeight):
        tensor, version = saved
        _require_version(tensor, version, f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)}")
        return tensor
    param: Any = saved.slot.param
    _require_version(param, saved.version, saved.slot.name)
    value = param._split.value(saved.dtype) if isinstance(param, SplitParameter) else param.detach().to(saved.dtype)  # type: ignore[attr-defined]
    if saved.view is None:
        return value
    size, strides, offset = saved.view
    flat = saved.slot.flatten(value)
    return flat.as_strided(size, strides, flat.storage_offset() + offset)


def _require_version(tensor: Tensor, version: int, name: str) -> None:
    """torch leaves this check to whoever takes over its saved tensors."""
    with torch._C.DisableTorchFunctionSubclass():
        if tensor._version != version:
            raise RuntimeError(
                f"One of the variables needed for gradient computation has been modified by an inplace operation: "
                f"{name} is at version {tensor._version}, but was saved at version {version}."
            )
