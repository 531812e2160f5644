"""Puts split and sharded weights together off the device: for a checkpoint, and at the end of a fit."""

import os
import platform
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import nn

from speed_strategy.config import SpeedConfig
from speed_strategy.zero.comm.groups import Ranks
from speed_strategy.zero.offload.mmap_weights import Scratch, is_mapped, map_file, remove
from speed_strategy.zero.offload.placement import HOST
from speed_strategy.zero.params.sharded import ShardedWeights
from speed_strategy.zero.params.substitution import substituted
from speed_strategy.zero.partition import Partition
from speed_strategy.zero.plan import shardable
from speed_strategy.zero.state_dict.lazy_tensor import fetching
from speed_strategy.zero.state_dict.sharded import weight_fetcher


def whole_state_dict(model: nn.Module, partition: Partition, writes: bool, scratch: Scratch | None) -> dict[str, Any]:
    """A rank that `writes` no checkpoint fetches such weights only at their use."""
    whole: dict[Any, Any] = {}
    present, fetch = set(model.parameters()), weight_fetcher()
    for bucket in partition.all_buckets:
        if not bucket.weights.split_here or present.isdisjoint(slot.param for slot in bucket.slots):
            continue
        if not writes:
            for slot in bucket.slots:
                stand_in = fetching(slot.on_meta(), partial(fetch, bucket, slot))
                whole[slot.param] = stand_in.as_parameter(slot.param.requires_grad)
            continue
        if isinstance(bucket.weights, ShardedWeights) and scratch is not None:
            values = {slot: scratch.spill(value) for slot, value in bucket.weights.peek().items()}
        else:
            values = bucket.weights.read(HOST)
        whole.update({slot.param: nn.Parameter(value, slot.param.requires_grad) for slot, value in values.items()})
    with substituted(model, whole):
        return model.state_dict()


def sent_by_first_rank(model: nn.Module, config: SpeedConfig) -> list[str]:
    """The weights that another rank needn't load before the engine starts, since it may have no room for them."""
    large = {param for param in shardable(model, config) if param.is_meta or is_mapped(param)}
    return [name for name, param in model.named_parameters(remove_duplicate=False) if param in large]


def release_to_files(buckets: Sequence[ShardedWeights], scratch: Scratch, ranks: Ranks) -> None:
    """One rank on each host writes the files, and all map them. All ranks call this together."""
    hosts = ranks.host_gather(platform.node())
    host = hosts[ranks.world_rank]
    shares_files = hosts.count(host) > 1 and not _limits_private_memory()
    for weights in buckets:
        paths: list[str] = []
        try:
            if shares_files and hosts.index(host) == ranks.world_rank and not weights.lent:
                paths.extend(scratch.write(value) for value in weights.peek().values())
            visible = [theirs for theirs in ranks.host_gather(paths) if theirs and os.path.exists(theirs[0])]
            if shares_files and visible and not weights.lent:
                files = zip(weights.slots, visible[0], strict=True)
                weights.replace_by({slot: map_file(path, slot.on_meta(), shared=False) for slot, path in files})
            release_to_own_files([weights], scratch)
            ranks.host_max([0])
        finally:
            for path in paths:
                remove(path)


def release_to_own_files(buckets: Sequence[ShardedWeights], scratch: Scratch) -> None:
    """As `release_to_files`, without the other ranks' code."""
    for weights in (weights for weights in buckets if not weights.lent):
        weights.replace_by({slot: scratch.spill(value) for slot, value in weights.peek().items()})


def _limits_private_memory() -> bool:
    """A file that several ranks map is private to each, and counts against that limit even if it is never written."""
    if sys.platform != "linux":
        return False
    import resource

    return resource.getrlimit(resource.RLIMIT_DATA)[0] != resource.RLIM_INFINITY
