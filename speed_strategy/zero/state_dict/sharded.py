"""Builds state dicts without gathering, and records which part of each tensor in them this rank holds."""

from collections.abc import Callable, Container, Hashable, Iterable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from speed_strategy.zero.bucket import Bucket
from speed_strategy.zero.comm.groups import ProcessGroups
from speed_strategy.zero.layout import ParamInfo
from speed_strategy.zero.offload.placement import HOST, Held, load_master
from speed_strategy.zero.optim.state import ShardedState
from speed_strategy.zero.optim.state_layout import State, is_segment, moved, unboxed
from speed_strategy.zero.params.sharded import ShardedWeights
from speed_strategy.zero.params.substitution import substituted
from speed_strategy.zero.partition import Partition
from speed_strategy.zero.state_dict.lazy_tensor import LazyTensor, fetching

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
# Elements summed at a time, by `is_cpu`. On a CPU they are few enough to stay in its cache.
_RUN = {True: 2**16, False: 2**24}


@dataclass
class Piece:
    """Consecutive elements of a tensor from `start`. `parts` has the values, or a 16-bit half and its remainder."""

    start: int
    parts: list[Held]

    def __len__(self) -> int:
        return self.parts[0].numel()

    def read(self, start: int, stop: int) -> Tensor:
        """On the host. Positions count from the beginning of the tensor."""
        return load_master(HOST, *(part[start - self.start : stop - self.start] for part in self.parts))


def is_replicated(bucket: Bucket) -> bool:
    """Whether the weights are neither split nor sharded. All ranks say the same, even if one has unsharded them."""
    return bucket.weights.half_dtype is None and not isinstance(bucket.weights, ShardedWeights)


def weight_piece(bucket: Bucket, info: ParamInfo, from_shard: bool = False) -> Piece | None:
    """This rank's piece of a weight. With `from_shard`, it ignores a copy that user code has unsharded here."""
    if info.segment is None:
        return None
    in_shard = bucket.weights.split_here or (from_shard and isinstance(bucket.weights, ShardedWeights))
    parts = bucket.weights.owned(info) if in_shard else (info.owned(info.param.data),)
    return Piece(info.segment.in_parameter.start, [part for part in parts if part is not None])


def weight_fetcher() -> Callable[[Bucket, ParamInfo], Tensor]:
    """Gives a weight's exact values. It keeps the bucket that it read last, so it serves one state dict."""
    read_bucket = lru_cache(maxsize=1)(lambda bucket: bucket.weights.read(HOST))
    return lambda bucket, info: read_bucket(bucket)[info] if bucket.weights.split_here else info.param.data


def exact_frozen(partition: Partition, present: Container[Tensor], reads: bool) -> dict[Any, Any]:
    """What a state dict shows for the frozen weights that are split: copies on the host if it `reads`, else lazily."""
    exact = {}
    for weight in (weight for weight in partition.frozen.split_now() if weight.info.param in present):
        param, read = weight.info.param, partial(weight.read, HOST)
        lazy = fetching(weight.info.on_meta(), read)
        exact[param] = nn.Parameter(read(), param.requires_grad) if reads else lazy.as_parameter(param.requires_grad)
    return exact


def holds_first_replica(ranks: ProcessGroups) -> bool:
    return ranks.world_rank < ranks.size


def checksum(parts: Iterable[Tensor]) -> int:
    """The sum of the bits of flat tensors, which doesn't depend on how they are sharded."""
    words = (part.view(_INTEGERS[min(part.itemsize, 4)]) for part in parts)
    # torch widens all that it is given before it sums.
    return int(sum(run.sum(dtype=torch.int64) for part in words for run in part.split(_RUN[part.is_cpu]))) % 2**62


def memory_of(tensor: Tensor) -> Hashable:
    """A key that is the same for tied weights."""
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


class ShardedStateDict:
    """Serves one save. A tensor has the same label on all ranks. Where ranks differ, the first one's values count."""

    def __init__(self) -> None:
        self.pieces: dict[str, Piece] = {}
        self._stand_ins: dict[int, tuple[str, LazyTensor]] = {}
        self._replicated: list[ParamInfo] = []
        self._agreed: dict[Hashable, str] = {}

    def label_of(self, tensor: Tensor) -> str | None:
        """None unless the ranks' pieces make up this tensor. They may not, once user code has had its values."""
        if type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.requires_grad:
            return self._agreed.get(memory_of(tensor))
        label, lazy = self._stand_ins.get(id(tensor), (None, None))
        return label if lazy is not None and lazy.fetched is None else None

    def compare_replicas(self, rank: int, gather: Callable[[Any], list[Any]]) -> None:
        """Find the replicated weights that are equal on all ranks, which call this together.

        Only those can be saved in pieces, since user code may have changed a weight on the first rank alone.
        """

        def sums(info: ParamInfo) -> dict[int, int]:
            values = info.flatten(info.param.data)
            spans = {
                owner: each.in_parameter for owner, each in info.segments.items() if owner > 0 and rank in (0, owner)
            }
            return {owner: checksum([values[span]]) for owner, span in spans.items()}

        everyone = gather({info.name: sums(info) for info in self._replicated})
        for info in self._replicated if rank == 0 else ():
            if all(everyone[owner].get(info.name) == {owner: bits} for owner, bits in everyone[0][info.name].items()):
                self._agreed[memory_of(info.param.data)] = info.name

    def model_state_dict(self, model: nn.Module, partition: Partition, ranks: ProcessGroups) -> dict[str, Any]:
        fetch = weight_fetcher()
        stand_ins: dict[Any, Any] = {}
        for bucket, info in ((each, info) for each in partition.all_buckets for info in each.infos):
            weights = bucket.weights
            if weights.split_here:
                tensor = self.stand_in(info.name, info.on_meta(), partial(fetch, bucket, info))
                stand_ins[info.param] = tensor.as_parameter(info.param.requires_grad)
            elif is_replicated(bucket) and type(info.param) is nn.Parameter and _is_dense(info):
                self._replicated.append(info)
            elif is_replicated(bucket):
                continue
            if holds_first_replica(ranks) and (piece := weight_piece(bucket, info, from_shard=True)) is not None:
                self.pieces[info.name] = piece
        frozen = exact_frozen(partition, set(model.parameters()), reads=False)
        with substituted(model, stand_ins | frozen):
            return model.state_dict()

    def optimizer_state_dict(self, state: ShardedState, gather: Callable[[Any], list[Any]]) -> dict[str, Any]:
        """All ranks call this together. `gather` gives every rank's argument."""
        outline: dict[str, State] = {}
        for info, local in state.current_shards().items():
            outline[info.name] = {name: _outline(value) for name, value in local.items()}
            for name in (name for name in local if is_segment(local[name]) and holds_first_replica(state.ranks)):
                self.pieces[f"{info.name} {name}"] = Piece(state.layout.span(info, name).start, [local[name]])
        outlines = {name: theirs[name] for theirs in reversed(gather(outline)) for name in theirs}
        full = {
            info.param: {
                name: self.stand_in(
                    f"{info.name} {name}",
                    state.layout.on_meta(info, name, value.dtype),
                    partial(state.read_full, info, name),
                )
                if isinstance(value, _Elements)
                else value
                for name, value in outlines[info.name].items()
            }
            for info in state.infos
            if info.name in outlines
        }
        return state.state_dict_with(full)

    def stand_in(self, label: str, like: Tensor, fetch: Callable[[], Tensor]) -> LazyTensor:
        """A lazy tensor that the ranks' pieces with this label make up."""
        tensor = fetching(like, fetch)
        self._stand_ins[id(tensor)] = label, tensor
        return tensor


@dataclass
class _Elements:
    dtype: torch.dtype


def _outline(value: Any) -> Any:
    if is_segment(value):
        return _Elements(value.dtype)
    return moved(unboxed(value), HOST)


def _is_dense(info: ParamInfo) -> bool:
    return info.param.shape == info.shape and info.param.stride() == info.strides
