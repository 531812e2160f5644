"""Steps an optimizer that needs whole tensors, such as Muon, with each tensor on one rank.

Weights and gradients stay in equal shares. For the step, a parameter's owners send theirs to its keeper, which has its
state, runs the optimizer's own code, and sends the new weight back.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from speed_strategy.ops.optim.master_weights import join_master, split_master
from speed_strategy.zero.layout import Slot
from speed_strategy.zero.offload import buffer_pool
from speed_strategy.zero.offload.placement import load, store
from speed_strategy.zero.optim.native_step import Owned, step_on
from speed_strategy.zero.optim.registry import TENSORWISE
from speed_strategy.zero.optim.state import ShardedState

# A keeper holds this many elements at a time, or one larger tensor.
_ROUND = 2**22


def tensorwise_update(
    optimizer: Optimizer, slots: Sequence[Slot], owned: Mapping[Tensor, Owned], state: ShardedState
) -> None:
    """All ranks call this together, with the same `slots`: the parameters that have a gradient."""
    # A class that the user has vouched for may count the calls of its step.
    for some in _rounds(slots, state.layout.keepers) if type(optimizer) in TENSORWISE else [slots]:
        _update(optimizer, some, {slot: owned[slot.param] for slot in some if slot.segment is not None}, state)


def _rounds(slots: Sequence[Slot], keepers: Mapping[Slot, int]) -> list[list[Slot]]:
    """Largest first, so that the keepers have like work in each round."""
    rounds, done = defaultdict(list), defaultdict[int, int](int)
    for slot in sorted(slots, key=lambda slot: -slot.shape.numel()):
        rounds[done[keepers[slot]] // _ROUND].append(slot)
        done[keepers[slot]] += slot.shape.numel()
    return [rounds[index] for index in sorted(rounds)]


def _update(optimizer: Optimizer, slots: Sequence[Slot], parts: Mapping[Slot, Owned], state: ShardedState) -> None:
    ranks, keepers = state.ranks, state.layout.keepers
    masters = {slot: _master(part, ranks.device) for slot, part in parts.items()}
    kept = [slot for slot in slots if keepers[slot] == ranks.rank]

    def to_keepers(segments: Mapping[Slot, Tensor]) -> dict[Slot, Tensor]:
        wholes = {
            slot: segments[slot]
            if list(slot.segments) == [ranks.rank]
            else buffer_pool.empty(slot.shape.numel(), slot.dtype, ranks.device)
            for slot in kept
        }
        ranks.exchange([(keepers[slot], segment) for slot, segment in segments.items()], _by_owner(wholes))
        return wholes

    weights = to_keepers(masters)
    grads = to_keepers({slot: _gradient(part, ranks.device) for slot, part in parts.items()})
    states = {slot: state.layout.whole(slot, [state.shards.get(slot, {})], ranks.device) for slot in kept}
    step_on(optimizer, {s.param: (s.unflatten(weights[s]), s.unflatten(grads[s]), states[s]) for s in kept})
    for slot in kept:
        state.keep(slot, states[slot])

    ranks.exchange(_by_owner(weights), [(keepers[slot], master) for slot, master in masters.items()])
    for slot, part in parts.items():
        if part.extra is None:
            store(part.weight, masters[slot])
        else:
            half, extra = split_master(masters[slot], part.weight.dtype)
            store(part.weight, half)
            store(part.extra, extra)


def _by_owner(wholes: Mapping[Slot, Tensor]) -> list[tuple[int, Tensor]]:
    return [(rank, whole[each.in_parameter]) for slot, whole in wholes.items() for rank, each in slot.segments.items()]


def _master(part: Owned, device: torch.device) -> Tensor:
    weight = load(part.weight, device)
    return weight if part.extra is None else join_master(weight, load(part.extra, device))


def _gradient(part: Owned, device: torch.device) -> Tensor:
    """A copy, since other ranks may yet read the share, and some optimizers write to gradients."""
    wide = torch.promote_types(part.slot.dtype, torch.float32)
    return part.edit.apply_(load(part.grad, device).to(wide, copy=True)).to(part.slot.dtype)
