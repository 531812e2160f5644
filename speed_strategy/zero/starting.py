"""Gets a model ready to be partitioned: with values, on its device, and the same on every rank."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import nn

from speed_strategy.config import SpeedConfig
from speed_strategy.zero.building import allocate, initialise, meta_tensors
from speed_strategy.zero.collectives import Ranks
from speed_strategy.zero.partition import require_same
from speed_strategy.zero.placement import offloads
from speed_strategy.zero.plan import ignored_names, shardable
from speed_strategy.zero.scratch import Scratch, is_mapped
from speed_strategy.zero.weights import can_leave_its_storage


def shards_weights(config: SpeedConfig, device: torch.device, world_size: int) -> bool:
    """With one rank to share among and nowhere else to put the weights, stage 3 is stage 2."""
    several = (config.shard_size or world_size) > 1
    return config.stage == 3 and (several or (config.offload_parameters and offloads(config, device)))


def give_values(model: nn.Module, scratch: Scratch | None, initialises: bool) -> None:
    """Move a model's meta tensors to the host. A rank that `initialises` none must be sent them."""
    if not initialises:
        for tensor in meta_tensors(model).values():
            allocate(tensor)
    elif meta_tensors(model):
        # The ranks' random streams stay alike.
        with torch.random.fork_rng(devices=[]), scratch.building() if scratch else nullcontext():
            initialise(model, scratch.spill_if_large if scratch else lambda values: values)


def start(model: nn.Module, config: SpeedConfig, ranks: Ranks, move: Callable[[], object]) -> bool:
    """`move` puts the model on its device. Weights that will be sharded are spared that.

    Returns whether those are in files, as they are if no rank may have the memory for them. Only the first rank's
    values count then, and it sends them as they are sharded.
    """
    ignored = ignored_names(model)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor) and name not in ignored:
            raise ValueError(f"{name} has no shape yet. Run one forward pass before fit(), as DDP also needs.")
    sharded = shards_weights(config, ranks.device, ranks.world)
    give_values(model, Scratch(config) if sharded else None, ranks.is_first)
    large = shardable(model, config) if sharded else []
    spared = set(large)
    places = [(m._parameters, name, p) for m in model.modules() for name, p in m._parameters.items() if p in spared]
    try:
        for parameters, name, _ in places:
            parameters[name] = None
        move()
    finally:
        for parameters, name, param in places:
            parameters[name] = param

    named = [(n, t) for n, t in (*model.named_parameters(), *model.named_buffers()) if n not in ignored]
    require_same(ranks, [f"has {name} of shape {tuple(t.shape)} and {t.dtype}" for name, t in named])
    (in_files,) = ranks.host_max([any(map(is_mapped, large))])
    ranks.broadcast(tensor for _, tensor in named if tensor not in spared)
    for param in () if in_files else large:
        _broadcast_in_place(param, ranks)
    return bool(in_files)


def choose_sharded(model: nn.Module, config: SpeedConfig, ranks: Ranks, synchronised: bool) -> set[nn.Parameter]:
    """Large weights that user code on any rank has aliased or hooked go to the device whole after all."""
    large = shardable(model, config)
    watched = ranks.host_max([not can_leave_its_storage(param) for param in large]) if large else []
    for param in (param for param, anywhere in zip(large, watched, strict=True) if anywhere):
        if param.device != ranks.device:
            param.data = param.data.to(ranks.device)
        if not synchronised:
            ranks.broadcast([param])
    return {param for param, anywhere in zip(large, watched, strict=True) if not anywhere}


def _broadcast_in_place(param: nn.Parameter, ranks: Ranks) -> None:
    values = param.data.to(ranks.device)
    ranks.broadcast([values])
    if param.device != ranks.device:
        param.data.copy_(values)
