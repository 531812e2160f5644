"""Gathers split and sharded weights off the device, for a checkpoint and at the end of a fit."""

import os
import platform
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import nn

from speed_strategy.config import SpeedConfig
from speed_strategy.zero.comm.groups import ProcessGroups
from speed_strategy.zero.offload.mmap_weights import MmapWeights, is_mapped, map_file, remove
from speed_strategy.zero.offload.placement import HOST
from speed_strategy.zero.params.sharded import ShardedWeights
from speed_strategy.zero.params.substitution import substituted
from speed_strategy.zero.partition import Partition
from speed_strategy.zero.plan import shardable
from speed_strategy.zero.state_dict.lazy_tensor import fetching
from speed_strategy.zero.state_dict.sharded import exact_frozen, weight_fetcher


def full_state_dict(
    model: nn.Module, partition: Partition, writes: bool, mmap_weights: MmapWeights | None
) -> dict[str, Any]:
    """The model's state dict with exact weights. A rank that `writes` no checkpoint gets lazy tensors for them."""
    full: dict[Any, Any] = {}
    present, fetch = set(model.parameters()), weight_fetcher()
    for bucket in partition.all_buckets:
        if not bucket.weights.split_here or present.isdisjoint(info.param for info in bucket.infos):
            continue
        if not writes:
            for info in bucket.infos:
                stand_in = fetching(info.on_meta(), partial(fetch, bucket, info))
                full[info.param] = stand_in.as_parameter(info.param.requires_grad)
            continue
        if isinstance(bucket.weights, ShardedWeights) and mmap_weights is not None:
            values = {info: mmap_weights.spill(value) for info, value in bucket.weights.peek().items()}
        else:
            values = bucket.weights.read(HOST)
        full.update({info.param: nn.Parameter(value, info.param.requires_grad) for info, value in values.items()})
    with substituted(model, full | exact_frozen(partition, present, writes)):
        return model.state_dict()


def sent_by_first_rank(model: nn.Module, config: SpeedConfig) -> list[str]:
    """The weights that another rank needn't load before the engine starts, since it may have no room for them."""
    large = {param for param in shardable(model, config) if param.is_meta or is_mapped(param)}
    return [name for name, param in model.named_parameters(remove_duplicate=False) if param in large]


def release_to_files(buckets: Sequence[ShardedWeights], mmap_weights: MmapWeights, ranks: ProcessGroups) -> None:
    """One rank on each host writes the files, and all map them. All ranks call this together."""
    hosts = ranks.host_gather(platform.node())
    host = hosts[ranks.world_rank]
    shares_files = hosts.count(host) > 1 and not _limits_private_memory()
    for weights in buckets:
        paths: list[str] = []
        try:
            if shares_files and hosts.index(host) == ranks.world_rank and not weights.unsharded:
                paths.extend(mmap_weights.write(value) for value in weights.peek().values())
            visible = [theirs for theirs in ranks.host_gather(paths) if theirs and os.path.exists(theirs[0])]
            if shares_files and visible and not weights.unsharded:
                files = zip(weights.infos, visible[0], strict=True)
                weights.replace_by({info: map_file(path, info.on_meta(), shared=False) for info, path in files})
            release_to_own_files([weights], mmap_weights)
            ranks.host_max([0])
        finally:
            for path in paths:
                remove(path)


def release_to_own_files(buckets: Sequence[ShardedWeights], mmap_weights: MmapWeights) -> None:
    """Like `release_to_files`, but without a collective, so each rank writes its own files."""
    for weights in (weights for weights in buckets if not weights.unsharded):
        weights.replace_by({info: mmap_weights.spill(value) for info, value in weights.peek().items()})


def _limits_private_memory() -> bool:
    """A file that several ranks map is private to each, and counts against that limit even if it is never written."""
    if sys.platform != "linux":
        return False
    import resource

    return resource.getrlimit(resource.RLIMIT_DATA)[0] != resource.RLIM_INFINITY
