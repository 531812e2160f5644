"""The handle of a sharded parameter, which autograd saves in place of the gathered weight.

A mark on a storage says which weights it holds. When autograd saves a tensor with such a storage, it gets the handle
and the tensor's layout instead, so no gathered weight is held between forward and backward.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from speed_strategy._compat import DisableTorchFunctionSubclass, has_storage, is_fwd_grad_enabled
from speed_strategy.ops.core.stand_ins import laid_out, storage_of
from speed_strategy.zero.comm.schedule import in_backward
from speed_strategy.zero.layout import ParamInfo
from speed_strategy.zero.params.prefetch import Gatherer, ShardedBucket
from speed_strategy.zero.params.split_parameter import Split


@dataclass
class ShardHandle(Split):
    """What stands behind a sharded parameter. Its `half` has only the strides and dtype of the gathered weight."""

    info: ParamInfo
    owner: ShardedBucket
    gatherer: Gatherer

    def value(self, dtype: torch.dtype) -> Tensor:
        """The weight in this dtype, without a graph. Autograd won't keep it: see `saving_references`."""
        if dtype == self.half.dtype:
            return self.info.view_in(self.gatherer.buffer(self.owner))
        value = (self.read() if self.is_split else self.value(self.half.dtype)).to(dtype)
        mark(value, [self])
        return value

    def matrix(self, dtype: torch.dtype) -> Tensor | None:
        if dtype is not self.matrix_dtype or dtype is self.info.dtype or self.owner.unsharded:
            return None
        return self.info.view_in(self.gatherer.buffer(self.owner)) if self.can_be_gathered() else None

    def can_be_gathered(self) -> bool:
        # Not in a custom Function that checkpointing is running again, which would save the stand-in behind its weight.
        return self.gatherer.serves_here and (is_fwd_grad_enabled() or not in_backward())

    @property
    def is_split(self) -> bool:
        return self.half.dtype != self.info.dtype


@dataclass(frozen=True)
class _Contents:
    """The weights in one storage, and the offset at which each starts."""

    handles: Sequence[ShardHandle]
    starts: list[int]
    dtype: torch.dtype


def mark(tensor: Tensor, handles: Sequence[ShardHandle]) -> None:
    """Note that this tensor's storage holds these weights, laid out as in their bucket, or stands in for one."""
    starts = [handle.info.span.start - handles[0].info.span.start for handle in handles]
    vars(storage_of(tensor))["_speed_contents"] = _Contents(handles, starts, tensor.dtype)


class _SavedWeight(NamedTuple):
    handle: ShardHandle
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    # Within the weight.
    offset: int
    version: int


def saving_references() -> torch.autograd.graph.saved_tensors_hooks:
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


def _pack(tensor: Tensor) -> Any:
    with DisableTorchFunctionSubclass():
        contents: _Contents | None = None
        if tensor.layout is torch.strided and not tensor.is_nested and has_storage(tensor):
            contents = getattr(tensor.untyped_storage(), "_speed_contents", None)
        if contents is None or contents.dtype is not tensor.dtype:
            # With its grad_fn, an output would be in a reference cycle with the node that saves it. And an unsharded
            # parameter keeps its values only while something refers to their storage.
            keeps = tensor.is_leaf and type(tensor) is not nn.Parameter
            return tensor if keeps else tensor.detach(), tensor._version
        offset = int(tensor.storage_offset())
        index = bisect_right(contents.starts, offset) - 1
        handle, offset = contents.handles[index], offset - contents.starts[index]
        return _SavedWeight(handle, contents.dtype, tensor.shape, tensor.stride(), offset, handle.info.param._version)


def _unpack(saved: Any) -> Tensor:
    """torch leaves it to whoever takes over its saved tensors to check their versions."""
    if type(saved) is not _SavedWeight:
        tensor, version = saved
        with DisableTorchFunctionSubclass():
            if tensor._version != version:
                raise _modified(f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)}", tensor._version, version)
        return tensor
    handle, dtype, shape, strides, offset, version = saved
    info = handle.info
    with DisableTorchFunctionSubclass():
        if info.param._version != version:
            raise _modified(info.name, info.param._version, version)
    # Autocast would have saved a copy, which a later write through `.data` doesn't reach. Nor does it reach the shards.
    as_it_was = dtype is not info.dtype and handle.owner.has_shard
    source: ShardHandle | None = handle if as_it_was else getattr(info.param, "_split", None)
    if source is not None and dtype is source.half.dtype:
        buffer = source.gatherer.buffer(source.owner)
        return buffer.as_strided(shape, strides, buffer.storage_offset() + source.info.span.start + offset)
    value = info.param.detach().to(dtype) if source is None else source.value(dtype)
    return laid_out(info.flatten(value), (shape, strides, offset))


def _modified(name: str, version: int, saved_at: int) -> RuntimeError:
    return RuntimeError(
        f"One of the variables needed for gradient computation has been modified by an inplace operation: "
        f"{name} is at version {version}, but was saved at version {saved_at}."
    )
