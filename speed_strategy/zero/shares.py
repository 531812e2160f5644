"""State dicts that gather nothing, and the part of each tensor in them that this rank holds."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from speed_strategy.ops.master import join_master
from speed_strategy.zero.bucket import Bucket
from speed_strategy.zero.collectives import Ranks
from speed_strategy.zero.deferred import Deferred
from speed_strategy.zero.optimizer_state import ShardedState, State, is_segment
from speed_strategy.zero.partition import Partition
from speed_strategy.zero.placement import HOST, Held, load
from speed_strategy.zero.slot import Slot
from speed_strategy.zero.substitution import substituted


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


def weight_piece(bucket: Bucket, slot: Slot) -> Piece | None:
    if slot.segment is None:
        return None
    parts = bucket.weights.owned(slot) if bucket.weights.split_here else (slot.owned(slot.param.data),)
    return Piece(slot.segment.in_parameter.start, [part for part in parts if part is not None])


def holds_first_replica(ranks: Ranks) -> bool:
    return ranks.world_rank < ranks.size


class Shares:
    """Serves one save. A tensor has the same label on all ranks."""

    def __init__(self) -> None:
        self.pieces: dict[str, Piece] = {}
        self._labels: dict[int, tuple[str, Deferred]] = {}

    def label_of(self, tensor: Tensor) -> str | None:
        """None unless the ranks' pieces make up this tensor. They may not, once user code has had its values."""
        label, deferred = self._labels.get(id(tensor), (None, None))
        return label if deferred is not None and deferred.fetched is None else None

    def model_state_dict(self, model: nn.Module, partition: Partition, ranks: Ranks) -> dict[str, Any]:
        read_bucket = lru_cache(maxsize=1)(lambda bucket: bucket.weights.read(HOST))

        def fetch(bucket: Bucket, slot: Slot) -> Tensor:
            return read_bucket(bucket)[slot] if bucket.weights.split_here else slot.param.data

        stand_ins: dict[Any, Any] = {}
        for bucket in partition.all_buckets:
            # Subclasses of Parameter may save themselves in their own way.
            for slot in (
                slot for slot in bucket.slots if bucket.weights.split_here or type(slot.param) is nn.Parameter
            ):
                stand_ins[slot.param] = self._stand_in(slot.name, slot, slot.dtype, partial(fetch, bucket, slot))
                if holds_first_replica(ranks) and (piece := weight_piece(bucket, slot)) is not None:
                    self.pieces[slot.name] = piece
        with substituted(model, stand_ins):
            return model.state_dict()

    def optimizer_state_dict(self, state: ShardedState, gather: Callable[[Any], list[Any]]) -> dict[str, Any]:
        """All ranks call this together. `gather` gives every rank's argument."""
        outline: dict[str, State] = {}
        for slot, shard in state.current_shards().items():
            assert slot.segment is not None
            outline[slot.name] = {name: _outline(value) for name, value in shard.items()}
            for name in (name for name in shard if is_segment(shard[name]) and holds_first_replica(state.ranks)):
                self.pieces[f"{slot.name} {name}"] = Piece(slot.segment.in_parameter.start, [shard[name]])
        outlines = {name: theirs[name] for theirs in reversed(gather(outline)) for name in theirs}
        whole = {
            slot.param: {
                name: self._stand_in(f"{slot.name} {name}", slot, value.dtype, partial(state.read_whole, slot, name))
                if isinstance(value, _Elements)
                else value
                for name, value in outlines[slot.name].items()
            }
            for slot in state.slots
            if slot.name in outlines
        }
        return state.state_dict_with(whole)

    def _stand_in(self, label: str, slot: Slot, dtype: torch.dtype, fetch: Callable[[], Tensor]) -> Deferred:
        tensor = Deferred(slot.on_meta(dtype), lambda a, b: slot.flatten(fetch())[a:b].to(HOST, copy=True))
        self._labels[id(tensor)] = label, tensor
        return tensor


@dataclass
class _Elements:
    dtype: torch.dtype


def _outline(value: Any) -> Any:
    if is_segment(value):
        return _Elements(value.dtype)
    return value.to(HOST) if isinstance(value, Tensor) else value
