"""State dicts that gather nothing, and the part of each tensor in them that this rank holds."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from speed_strategy.ops.optim.master_weights import join_master
from speed_strategy.zero.bucket import Bucket
from speed_strategy.zero.comm.groups import Ranks
from speed_strategy.zero.layout import Slot
from speed_strategy.zero.offload.placement import HOST, Held, load
from speed_strategy.zero.optim.state import ShardedState
from speed_strategy.zero.optim.state_layout import State, is_segment, moved, unboxed
from speed_strategy.zero.params.sharded import ShardedWeights
from speed_strategy.zero.params.substitution import substituted
from speed_strategy.zero.partition import Partition
from speed_strategy.zero.state_dict.lazy_tensor import Deferred, fetching

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
# Elements summed at a time: on a CPU, few enough to stay in its cache.
_RUN = {True: 2**16, False: 2**24}


@dataclass
class Piece:
    """A run of a tensor's elements in memory order, from `start`. `parts` is the values, or the halves of a master."""

    start: int
    parts: list[Held]

    def __len__(self) -> int:
        return self.parts[0].numel()

    def read(self, start: int, stop: int) -> Tensor:
        """On the host. Positions count from the beginning of the tensor."""
        parts = [load(part[start - self.start : stop - self.start], HOST) for part in self.parts]
        return join_master(*parts) if len(parts) > 1 else parts[0]


def is_replicated(bucket: Bucket) -> bool:
    """The same on all ranks, whatever one of them has been lent."""
    return bucket.weights.half_dtype is None and not isinstance(bucket.weights, ShardedWeights)


def weight_piece(bucket: Bucket, slot: Slot, as_shared: bool = False) -> Piece | None:
    """`as_shared` gives what other ranks would be handed, and not what user code has been lent here."""
    if slot.segment is None:
        return None
    shared = bucket.weights.split_here or (as_shared and isinstance(bucket.weights, ShardedWeights))
    parts = bucket.weights.owned(slot) if shared else (slot.owned(slot.param.data),)
    return Piece(slot.segment.in_parameter.start, [part for part in parts if part is not None])


def weight_fetcher() -> Callable[[Bucket, Slot], Tensor]:
    """Gives a weight's exact values. It keeps the bucket that it read last, so it serves one state dict."""
    read_bucket = lru_cache(maxsize=1)(lambda bucket: bucket.weights.read(HOST))
    return lambda bucket, slot: read_bucket(bucket)[slot] if bucket.weights.split_here else slot.param.data


def holds_first_replica(ranks: Ranks) -> bool:
    return ranks.world_rank < ranks.size


def checksum(parts: Iterable[Tensor]) -> int:
    """The sum of the bits of flat tensors, which doesn't depend on how they are cut up."""
    words = (part.view(_INTEGERS[min(part.itemsize, 4)]) for part in parts)
    # torch widens all that it is given before it sums.
    return int(sum(run.sum(dtype=torch.int64) for part in words for run in part.split(_RUN[part.is_cpu]))) % 2**62


def memory_of(tensor: Tensor) -> Hashable:
    """The same for tied weights."""
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


class Shares:
    """Serves one save. A tensor has the same label on all ranks. Where ranks differ, the first one's values count."""

    def __init__(self) -> None:
        self.pieces: dict[str, Piece] = {}
        self._stand_ins: dict[int, tuple[str, Deferred]] = {}
        self._replicated: list[Slot] = []
        self._agreed: dict[Hashable, str] = {}

    def label_of(self, tensor: Tensor) -> str | None:
        """None unless the ranks' pieces make up this tensor. They may not, once user code has had its values."""
        if type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.requires_grad:
            return self._agreed.get(memory_of(tensor))
        label, deferred = self._stand_ins.get(id(tensor), (None, None))
        return label if deferred is not None and deferred.fetched is None else None

    def compare_replicas(self, rank: int, gather: Callable[[Any], list[Any]]) -> None:
        """User code may have changed a weight on the first rank alone. All ranks call this together."""

        def sums(slot: Slot) -> dict[int, int]:
            values = slot.flatten(slot.param.data)
            spans = {
                owner: each.in_parameter for owner, each in slot.segments.items() if owner > 0 and rank in (0, owner)
            }
            return {owner: checksum([values[span]]) for owner, span in spans.items()}

        everyone = gather({slot.name: sums(slot) for slot in self._replicated})
        for slot in self._replicated if rank == 0 else ():
            if all(everyone[owner].get(slot.name) == {owner: bits} for owner, bits in everyone[0][slot.name].items()):
                self._agreed[memory_of(slot.param.data)] = slot.name

    def model_state_dict(self, model: nn.Module, partition: Partition, ranks: Ranks) -> dict[str, Any]:
        fetch = weight_fetcher()
        stand_ins: dict[Any, Any] = {}
        for bucket, slot in ((each, slot) for each in partition.all_buckets for slot in each.slots):
            weights = bucket.weights
            if weights.split_here:
                tensor = self._stand_in(slot.name, slot.on_meta(), partial(fetch, bucket, slot))
                stand_ins[slot.param] = tensor.as_parameter(slot.param.requires_grad)
            elif is_replicated(bucket) and type(slot.param) is nn.Parameter and _is_dense(slot):
                self._replicated.append(slot)
            elif is_replicated(bucket):
                continue
            if holds_first_replica(ranks) and (piece := weight_piece(bucket, slot, as_shared=True)) is not None:
                self.pieces[slot.name] = piece
        with substituted(model, stand_ins):
            return model.state_dict()

    def optimizer_state_dict(self, state: ShardedState, gather: Callable[[Any], list[Any]]) -> dict[str, Any]:
        """All ranks call this together. `gather` gives every rank's argument."""
        outline: dict[str, State] = {}
        for slot, shard in state.current_shards().items():
            outline[slot.name] = {name: _outline(value) for name, value in shard.items()}
            for name in (name for name in shard if is_segment(shard[name]) and holds_first_replica(state.ranks)):
                self.pieces[f"{slot.name} {name}"] = Piece(state.layout.span(slot, name).start, [shard[name]])
        outlines = {name: theirs[name] for theirs in reversed(gather(outline)) for name in theirs}
        whole = {
            slot.param: {
                name: self._stand_in(
                    f"{slot.name} {name}",
                    state.layout.on_meta(slot, name, value.dtype),
                    partial(state.read_whole, slot, name),
                )
                if isinstance(value, _Elements)
                else value
                for name, value in outlines[slot.name].items()
            }
            for slot in state.slots
            if slot.name in outlines
        }
        return state.state_dict_with(whole)

    def _stand_in(self, label: str, like: Tensor, fetch: Callable[[], Tensor]) -> Deferred:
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


def _is_dense(slot: Slot) -> bool:
    return slot.param.shape == slot.shape and slot.param.stride() == slot.strides
