"""The handle of a sharded parameter, and the marks that tell which handles a tensor's storage belongs to."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from speed_strategy.ops.core.stand_ins import storage_of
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
        """The weight in this dtype, without a graph. Autograd won't keep it: see `saved_weights`."""
        if dtype == self.half.dtype:
            return self.info.view_in(self.gatherer.buffer(self.owner))
        value = (self.read() if self.is_split else self.value(self.half.dtype)).to(dtype)
        mark(value, [self])
        return value

    @property
    def is_split(self) -> bool:
        return self.half.dtype != self.info.dtype


@dataclass(frozen=True)
class Contents:
    """The weights in one storage, and the offset at which each starts."""

    handles: Sequence[ShardHandle]
    starts: list[int]
    dtype: torch.dtype


def mark(tensor: Tensor, handles: Sequence[ShardHandle]) -> None:
    """Note that this tensor's storage holds these weights, laid out as in their bucket, or stands in for one."""
    starts = [handle.info.span.start - handles[0].info.span.start for handle in handles]
    vars(storage_of(tensor))["_speed_contents"] = Contents(handles, starts, tensor.dtype)


def contents_of(tensor: Tensor) -> Contents | None:
    return getattr(tensor.untyped_storage(), "_speed_contents", None)
