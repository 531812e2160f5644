"""Turns the model back into an ordinary one after a failure, with whatever weights the live ranks still have."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from speed_strategy._compat import DisableTorchFunctionSubclass, has_compatible_shallow_copy_type, tree_leaves
from speed_strategy.ops.core.stand_ins import fill, lose, materialize, vacate
from speed_strategy.zero.comm.groups import ProcessGroups
from speed_strategy.zero.comm.shard_server import ShardServer
from speed_strategy.zero.failure import Failure
from speed_strategy.zero.layout import ParamInfo
from speed_strategy.zero.offload.mmap_weights import MmapWeights
from speed_strategy.zero.offload.placement import HOST
from speed_strategy.zero.params.replicated import Weights
from speed_strategy.zero.params.sharded import ShardedWeights
from speed_strategy.zero.params.split_parameter import WITHOUT_VALUES
from speed_strategy.zero.partition import Partition
from speed_strategy.zero.state_dict.full import release_to_own_files


@dataclass
class Damage:
    """What a model has lost in a failure: its optimizers' state, and the exact values of the weights named here."""

    cause: str
    rounded: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        losses = ["no optimizer state"]
        losses += [f"{len(self.rounded)} weights rounded to 16 bits"] * bool(self.rounded)
        losses += [f"{len(self.missing)} weights missing"] * bool(self.missing)
        return f"has {' and '.join(losses)}, because {self.cause}"


class LostParameter(Parameter):
    """A parameter whose values were on a dead rank. Reading it raises, and loading values into it repairs it."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        param = args[0] if args and type(args[0]) is LostParameter else None
        # The calls with which `Module.cpu` leaves a parameter where it is.
        if param is not None and func in (Tensor.cpu, has_compatible_shallow_copy_type):
            return param if func is Tensor.cpu else True
        with DisableTorchFunctionSubclass():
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
    partition: Partition,
    shard_server: ShardServer,
    ranks: ProcessGroups,
    failure: Failure,
    large: bool,
    mmap_weights: MmapWeights | None,
) -> Damage | None:
    """Release the partition without a collective, and without freeing shards that other ranks may still read."""
    if failure.is_intact:
        with suppress(RuntimeError):  # A rank may die even now.
            if large:
                partition.leave_sharded()
            if mmap_weights is not None:
                release_to_own_files(partition.sharded_weights, mmap_weights)
            partition.release(to_host=True, wait_for_readers=None)
            return None
    return _salvage(partition, shard_server, ranks, failure, mmap_weights)


def _salvage(
    partition: Partition,
    shard_server: ShardServer,
    ranks: ProcessGroups,
    failure: Failure,
    mmap_weights: MmapWeights | None,
) -> Damage:
    """Leave ordinary parameters, exact where all their owners can be read."""
    torn = failure.torn and not failure.dead
    otherwise = "a rank has died" if ranks.world > 1 else "it could not be put back after the error"
    damage = Damage("the run failed in the middle of an optimizer step" if torn else otherwise)
    shard_server.left_out = {rank for rank in ranks.others if ranks.world_rank - ranks.rank + rank in failure.dead}
    partition.reducer.close()
    partition.known.forget()
    partition.leave_sharded()
    for bucket in (bucket for bucket in partition.all_buckets if bucket.weights.split_here):
        try:
            exact = _read(bucket.weights, failure.torn)
        except RuntimeError:  # Another rank has died meanwhile.
            shard_server.left_out = set(ranks.others)
            exact = _read(bucket.weights, failure.torn)
        values = {info: value for info, value in exact.items() if shard_server.left_out.isdisjoint(info.segments)}
        gone = [info for info in bucket.infos if info not in values]
        if isinstance(bucket.weights, Weights):
            bucket.weights.replace_by(bucket.weights.rounded(gone) | values)
            damage.rounded += [info.name for info in gone]
        else:
            bucket.weights.replace_by(
                {info: mmap_weights.spill(v) if mmap_weights else v for info, v in values.items()}
            )
            damage.missing += [_mark_lost(info) for info in gone]
    return damage


def _read(weights: Weights | ShardedWeights, torn: bool) -> dict[ParamInfo, Tensor]:
    if torn and isinstance(weights, Weights):
        weights.fetch_halves()
    return weights.read(HOST)


def _mark_lost(info: ParamInfo) -> str:
    reason = (
        f"{info.name} has no values: part of it was on a rank that has died. Resume from the last checkpoint, or load "
        "weights into the model."
    )
    lose(info.param, reason)  # For the views that user code has of it.
    vacate(info.param, info.shape, info.strides, info.on_meta, dtype=info.dtype, device=HOST)
    lose(info.param, reason)
    del vars(info.param)["_split"]
    info.param.__class__ = LostParameter
    return info.name
