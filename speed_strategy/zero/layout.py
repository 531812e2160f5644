"""Says which rank owns which elements of each parameter in a bucket. Nothing here communicates."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import Parameter

from speed_strategy.ops.core.stand_ins import has_aliases

# In elements. Parameters and shards start on this boundary, so that kernels can use their widest loads and no block of
# 8-bit moments spans two ranks.
ALIGNMENT = 64


@dataclass(frozen=True)
class Segment:
    """The consecutive elements of one parameter that one rank owns."""

    in_parameter: slice
    in_shard: slice
    in_buffer: slice


class Layout:
    """Parameters placed end to end in one flat buffer, which is divided into equal shards, one for each rank."""

    def __init__(self, sizes: Sequence[int], world_size: int) -> None:
        self.spans: list[slice] = []
        end = 0
        for size in sizes:
            self.spans.append(slice(end, end + size))
            end = _round_up(end + size, ALIGNMENT)
        self.shard_numel = _round_up(max(end, 1), ALIGNMENT * world_size) // world_size
        self.size = self.shard_numel * world_size
        self._world_size = world_size

    def shard(self, rank: int) -> slice:
        return slice(rank * self.shard_numel, (rank + 1) * self.shard_numel)

    def owners(self, index: int) -> range:
        """The ranks that own part of a parameter. An empty one has an owner too, to keep its step count."""
        span = self.spans[index]
        first = min(span.start // self.shard_numel, self._world_size - 1)
        return range(first, max(first, (span.stop - 1) // self.shard_numel) + 1)

    def segment(self, index: int, rank: int) -> Segment | None:
        if rank not in self.owners(index):
            return None
        span, shard = self.spans[index], self.shard(rank)
        start, stop = max(span.start, shard.start), min(span.stop, shard.stop)
        return Segment(
            in_parameter=slice(start - span.start, stop - span.start),
            in_shard=slice(start - shard.start, stop - shard.start),
            in_buffer=slice(start, stop),
        )

    def segments_in(self, buffer: Tensor) -> list[list[Tensor]]:
        """For each rank, views of its segments in a full buffer. One split makes them faster than slicing would."""
        sizes, positions = self._cuts
        views = buffer.split_with_sizes(sizes)
        return [[views[position] for position in own] for own in positions]

    @functools.cached_property
    def _cuts(self) -> tuple[list[int], list[list[int]]]:
        """The lengths of the segments and of the gaps between them, and where each rank's segments are among those."""
        sizes: list[int] = []
        positions: list[list[int]] = [[] for _ in range(self._world_size)]
        end = 0
        for index in range(len(self.spans)):
            for rank in self.owners(index):
                span = self.segment(index, rank).in_buffer  # type: ignore[union-attr]
                sizes += [span.start - end] * (span.start > end)
                positions[rank].append(len(sizes))
                sizes.append(span.stop - span.start)
                end = span.stop
        return [*sizes, self.size - end], positions


def choose_keepers(held: Sequence[Mapping[int, int]], world_size: int) -> list[int]:
    """One rank for each parameter, given how many of its elements each rank owns.

    The ranks get about the same number of elements in all. Within that, a parameter goes where most of it is already.
    """
    sizes = [sum(owners.values()) for owners in held]
    keepers, loads, fair = [0] * len(held), [0] * world_size, sum(sizes) / world_size
    for index in sorted(range(len(held)), key=lambda index: -sizes[index]):
        limit = max(fair - sizes[index], min(loads))
        with_room = [rank for rank, load in enumerate(loads) if load <= limit]
        keepers[index] = max(with_room, key=lambda rank: (held[index].get(rank, 0), -loads[rank]))
        loads[keepers[index]] += sizes[index]
    return keepers


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def can_leave_its_storage(param: Parameter) -> bool:
    return type(param) is Parameter and not _is_watched(param)


def _is_watched(param: Parameter) -> bool:
    """Whether anything else looks at the parameter's memory, or at its gradient while autograd computes it."""
    return bool(param._backward_hooks or param._post_accumulate_grad_hooks) or has_aliases(param)


class ParamInfo:
    """A parameter's shape and dtype, and its place in its bucket.

    Elements are numbered in the parameter's memory order, so that a `channels_last` weight flattens to a view.
    """

    def __init__(self, name: str, param: Parameter, layout: Layout, index: int, rank: int, device: torch.device):
        self.name = name
        self.param = param
        self.shape, self.numel = param.shape, param.numel()
        self.dtype = param.dtype
        self.device = device
        self.span = layout.spans[index]
        self.segments = {owner: segment for owner in layout.owners(index) if (segment := layout.segment(index, owner))}
        self.segment = self.segments.get(rank)
        dense = torch.empty_like(param, device="meta")
        self.strides = dense.stride()
        self.contiguous = dense.is_contiguous()
        self._references = 0

    def count_references(self) -> None:
        """Record the parameter's C++ reference count while only the engine uses it."""
        self._references = self.param._use_count()  # type: ignore[attr-defined]

    def is_in_use(self) -> bool:
        """Whether other code holds the parameter. Autograd, TorchScript and running ops raise its reference count."""
        return _is_watched(self.param) or self.param._use_count() > self._references  # type: ignore[attr-defined]

    def require_unchanged(self) -> None:
        param = self.param
        if (param.shape, param.dtype, param.device) != (self.shape, self.dtype, self.device):
            raise RuntimeError(
                f"{self.name} changed from {tuple(self.shape)} {self.dtype} on {self.device} to "
                f"{tuple(param.shape)} {param.dtype} on {param.device} during training, and its optimizer "
                "state no longer fits. Make such changes before fit(), or between two fits."
            )

    def on_meta(self, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=dtype or self.dtype, device="meta")

    def flatten(self, tensor: Tensor) -> Tensor:
        """A view if `tensor` is laid out as the parameter was, else a copy."""
        if self.contiguous:
            return tensor.contiguous().view(-1)
        if tensor.stride() != self.strides:
            tensor = tensor.new_empty_strided(self.shape, self.strides).copy_(tensor)
        return tensor.as_strided((tensor.numel(),), (1,))

    def unflatten(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.strides)

    def view_in(self, buffer: Tensor) -> Tensor:
        return buffer.as_strided(self.shape, self.strides, buffer.storage_offset() + self.span.start)

    def owned(self, tensor: Tensor) -> Tensor:
        """This rank's elements of a tensor that is shaped like the parameter."""
        assert self.segment is not None
        return self.flatten(tensor)[self.segment.in_parameter]
