"""Keeps autograd from holding gathered weights between forward and backward. It saves where to find them instead."""

from bisect import bisect_right
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from speed_strategy.ops.stand_ins import laid_out, storage_of
from speed_strategy.zero.slot import Slot


@dataclass(frozen=True)
class _Contents:
    slots: Sequence[Slot]
    starts: list[int]
    dtype: torch.dtype


@dataclass(frozen=True)
class _SavedWeight:
    slot: Slot
    dtype: torch.dtype
    # Size, strides and offset within the weight.
    layout: tuple[Any, ...]
    version: int


def mark(tensor: Tensor, slots: Sequence[Slot]) -> None:
    """Note that this tensor's storage holds these weights, laid out as in their bucket, or stands in for one."""
    starts = [slot.span.start - slots[0].span.start for slot in slots]
    vars(storage_of(tensor))["_speed_contents"] = _Contents(slots, starts, tensor.dtype)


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
        layout = tensor.shape, tensor.stride(), offset - contents.starts[index]
        return _SavedWeight(slot, tensor.dtype, layout, slot.param._version)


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
    shard = getattr(param, "_split", None)
    value = param.detach().to(saved.dtype) if shard is None else shard.value(saved.dtype)
    return laid_out(saved.slot.flatten(value), saved.layout)


def _require_version(tensor: Tensor, version: int, name: str) -> None:
    """torch leaves this check to whoever takes over its saved tensors."""
    with torch._C.DisableTorchFunctionSubclass():
        if tensor._version != version:
            raise RuntimeError(
                f"One of the variables needed for gradient computation has been modified by an inplace operation: "
                f"{name} is at version {tensor._version}, but was saved at version {version}."
            )
