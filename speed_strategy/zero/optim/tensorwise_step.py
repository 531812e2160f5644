"""Steps an optimizer that needs full tensors, such as Muon, with each tensor on one rank.

Weights and gradients stay in equal shards. For the step, a parameter's owners send their segments to its keeper, which
has its state, runs the optimizer's own code, and sends the new weight back.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from speed_strategy.ops.optim.master_weights import join_master
from speed_strategy.zero.layout import ParamInfo
from speed_strategy.zero.offload import buffer_pool
from speed_strategy.zero.offload.placement import load, store_master
from speed_strategy.zero.optim.native_step import Owned, step_on
from speed_strategy.zero.optim.registry import TENSORWISE
from speed_strategy.zero.optim.state import ShardedState

# A keeper holds this many elements at a time, or one larger tensor.
_ROUND = 2**22


def tensorwise_update(
    optimizer: Optimizer, infos: Sequence[ParamInfo], owned: Mapping[Tensor, Owned], state: ShardedState
) -> None:
    """All ranks call this together, with the same `infos`: the parameters that have a gradient."""
    # A class that the user has vouched for may count the calls of its step.
    for some in _rounds(infos, state.layout.keepers) if type(optimizer) in TENSORWISE else [infos]:
        _update(optimizer, some, {info: owned[info.param] for info in some if info.segment is not None}, state)


def _rounds(infos: Sequence[ParamInfo], keepers: Mapping[ParamInfo, int]) -> list[list[ParamInfo]]:
    """Largest first, so that the keepers have like work in each round."""
    rounds, done = defaultdict(list), defaultdict[int, int](int)
    for info in sorted(infos, key=lambda info: -info.shape.numel()):
        rounds[done[keepers[info]] // _ROUND].append(info)
        done[keepers[info]] += info.shape.numel()
    return [rounds[index] for index in sorted(rounds)]


def _update(
    optimizer: Optimizer, infos: Sequence[ParamInfo], parts: Mapping[ParamInfo, Owned], state: ShardedState
) -> None:
    ranks, keepers = state.ranks, state.layout.keepers
    masters = {info: _master(part, ranks.device) for info, part in parts.items()}
    kept = [info for info in infos if keepers[info] == ranks.rank]

    def to_keepers(segments: Mapping[ParamInfo, Tensor]) -> dict[ParamInfo, Tensor]:
        tensors = {
            info: segments[info]
            if list(info.segments) == [ranks.rank]
            else buffer_pool.empty(info.shape.numel(), info.dtype, ranks.device)
            for info in kept
        }
        ranks.exchange([(keepers[info], segment) for info, segment in segments.items()], _by_owner(tensors))
        return tensors

    weights = to_keepers(masters)
    grads = to_keepers({info: _gradient(part, ranks.device) for info, part in parts.items()})
    states = {info: state.layout.full(info, [state.shards.get(info, {})], ranks.device) for info in kept}
    step_on(
        optimizer,
        {info.param: (info.unflatten(weights[info]), info.unflatten(grads[info]), states[info]) for info in kept},
    )
    for info in kept:
        state.keep(info, states[info])

    ranks.exchange(_by_owner(weights), [(keepers[info], master) for info, master in masters.items()])
    for info, part in parts.items():
        store_master(part.weight, part.remainder, masters[info])


def _by_owner(tensors: Mapping[ParamInfo, Tensor]) -> list[tuple[int, Tensor]]:
    return [(rank, full[each.in_parameter]) for info, full in tensors.items() for rank, each in info.segments.items()]


def _master(part: Owned, device: torch.device) -> Tensor:
    weight = load(part.weight, device)
    return weight if part.remainder is None else join_master(weight, load(part.remainder, device))


def _gradient(part: Owned, device: torch.device) -> Tensor:
    """A copy, since other ranks may yet read the shard, and some optimizers write to gradients."""
    wide = torch.promote_types(part.info.dtype, torch.float32)
    return part.pending.apply_(load(part.grad, device).to(wide, copy=True)).to(part.info.dtype)
