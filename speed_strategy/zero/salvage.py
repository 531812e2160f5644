"""Leaves an ordinary model after a failure, with what is left of the weights if a rank has died with its shards."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils._pytree import tree_leaves

from speed_strategy.ops.core.stand_ins import fill, lose, materialize, vacate
from speed_strategy.zero.comm.groups import Ranks
from speed_strategy.zero.comm.shard_server import Peers
from speed_strategy.zero.failure import Failure
from speed_strategy.zero.layout import Slot
from speed_strategy.zero.offload.mmap_weights import Scratch
from speed_strategy.zero.offload.placement import HOST
from speed_strategy.zero.params.replicated import Weights
from speed_strategy.zero.params.sharded import ShardedWeights
from speed_strategy.zero.params.split_parameter import WITHOUT_VALUES
from speed_strategy.zero.partition import Partition
from speed_strategy.zero.state_dict.full import release_to_own_files


@dataclass
class Damage:
    """The lists have names of weights. The optimizers' state is gone."""

    cause: str
    rounded: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        losses = ["no optimizer state"]
        losses += [f"{len(self.rounded)} weights rounded to 16 bits"] * bool(self.rounded)
        losses += [f"{len(self.missing)} weights missing"] * bool(self.missing)
        return f"has {' and '.join(losses)}, because {self.cause}"


class LostParameter(Parameter):
    """Reading it raises. It can be loaded again."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        param = args[0] if args and type(args[0]) is LostParameter else None
        # The calls with which `Module.cpu` leaves a parameter where it is.
        if param is not None and func in (Tensor.cpu, torch._has_compatible_shallow_copy_type):
            return param if func is Tensor.cpu else True
        with torch._C.DisableTorchFunctionSubclass():
            if func in WITHOUT_VALUES:
                return func(*args, **kwargs or {})
            if param is not None and func == Tensor.data.__set__ and args[1] is param:  # type: ignore[attr-defined]
                return None
            if param is not None and func in (Tensor.copy_, Tensor.data.__set__):  # type: ignore[attr-defined]
                empty = torch.empty_strided(param.shape, param.stride(), dtype=param.dtype, device=HOST)
                fill(param, empty.copy_(args[1].detach()) if func is Tensor.copy_ else args[1])
                param.__class__ = Parameter  # type: ignore[assignment]
                return param if func is Tensor.copy_ else None
        lost = next(leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) is LostParameter)
        materialize(lost)  # It raises.


def release_alone(
    partition: Partition, peers: Peers, ranks: Ranks, failure: Failure, large: bool, scratch: Scratch | None
) -> Damage | None:
    """It needs none of the other ranks' code, and frees nothing that they may yet read."""
    if failure.is_whole:
        with suppress(RuntimeError):  # A rank may die even now.
            if large:
                partition.park()
            if scratch is not None:
                release_to_own_files(partition.sharded_weights, scratch)
            partition.release(to_host=True, wait_for_readers=None)
            return None
    return _salvage(partition, peers, ranks, failure, scratch)


def _salvage(partition: Partition, peers: Peers, ranks: Ranks, failure: Failure, scratch: Scratch | None) -> Damage:
    """Leave ordinary parameters, exact where all their owners can be read."""
    torn = failure.torn and not failure.dead
    damage = Damage("the run failed in the middle of an optimizer step" if torn else "a rank has died")
    peers.left_out = {rank for rank in ranks.others if ranks.world_rank - ranks.rank + rank in failure.dead}
    partition.reducer.close()
    partition.park()
    for bucket in (bucket for bucket in partition.all_buckets if bucket.weights.split_here):
        try:
            exact = _read(bucket.weights, failure.torn)
        except RuntimeError:  # Another has gone since.
            peers.left_out = set(ranks.others)
            exact = _read(bucket.weights, failure.torn)
        values = {slot: value for slot, value in exact.items() if peers.left_out.isdisjoint(slot.segments)}
        gone = [slot for slot in bucket.slots if slot not in values]
        if isinstance(bucket.weights, Weights):
            bucket.weights.replace_by(bucket.weights.rounded(gone) | values)
            damage.rounded += [slot.name for slot in gone]
        else:
            bucket.weights.replace_by({slot: scratch.spill(v) if scratch else v for slot, v in values.items()})
            damage.missing += [_mark_lost(slot) for slot in gone]
    return damage


def _read(weights: Weights | ShardedWeights, torn: bool) -> dict[Slot, Tensor]:
    if torn and isinstance(weights, Weights):
        weights.fetch_halves()
    return weights.read(HOST)


def _mark_lost(slot: Slot) -> str:
    reason = (
        f"{slot.name} has no values: part of it was on a rank that has died. Resume from the last checkpoint, or load "
        "weights into the model."
    )
    lose(slot.param, reason)  # For the views that user code has of it.
    vacate(slot.param, slot.shape, slot.strides, slot.on_meta, dtype=slot.dtype, device=HOST)
    lose(slot.param, reason)
    del vars(slot.param)["_split"]
    slot.param.__class__ = LostParameter
    return slot.name
