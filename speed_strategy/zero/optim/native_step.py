"""Steps this rank's shards with the optimizer's own code.

An element-wise optimizer is shown this rank's segments as its parameters: on the device, or on the CPU if its state is
offloaded. A tensorwise one, such as Muon, needs full tensors. So a parameter's owners send their segments to its
keeper, which has its state, runs the step, and sends the new weight back.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from speed_strategy._compat import tree_map_only
from speed_strategy.ops.optim.base import FusedOptimizer
from speed_strategy.zero.grads.lazy_grad import PendingScale
from speed_strategy.zero.layout import ParamInfo
from speed_strategy.zero.offload import buffer_pool
from speed_strategy.zero.offload.placement import HOST, Held, Place, load, load_master, put, store, store_master
from speed_strategy.zero.optim.registry import TENSORWISE
from speed_strategy.zero.optim.state import ShardedState
from speed_strategy.zero.optim.state_layout import State, is_segment

T = TypeVar("T")

# The 0-dim state that torch's optimizers need beside the weight: always, and if they are `fused` or `capturable`.
_BESIDE_WEIGHT = ("eta", "mu")
_BESIDE_WEIGHT_IF_FUSED = (*_BESIDE_WEIGHT, "step", "mu_product")
# A keeper holds this many elements at a time, or one larger tensor.
_ROUND = 2**22


@dataclass
class Owned(Generic[T]):
    """This rank's elements of one parameter that has a gradient."""

    info: ParamInfo
    weight: T
    remainder: T | None
    grad: T
    pending: PendingScale


def on_host(scales: Iterable[PendingScale]) -> dict[PendingScale, PendingScale]:
    """A copy of each pending scale, on the host."""
    return {
        pending: PendingScale(None if pending.scale is None else pending.scale.to(HOST), pending.limit)
        for pending in set(scales)
    }


def elementwise_update(optimizer: Optimizer, owned: Mapping[Tensor, Owned], shards: dict[ParamInfo, State]) -> None:
    """Show the optimizer this rank's segments as if they were its parameters, for the length of one step."""
    shown = {
        # A copy, since other ranks may yet read the shard, and some optimizers write to gradients.
        param: (part.weight, part.pending.apply_(part.grad.clone()).to(part.weight.dtype), shards.get(part.info, {}))
        for param, part in owned.items()
    }
    step_on(optimizer, shown)
    shards.update({owned[param].info: state for param, (_, _, state) in shown.items() if state})


def step_on(optimizer: Optimizer, stand_ins: Mapping[Tensor, tuple[Tensor, Tensor, State]]) -> None:
    """Run the optimizer's own step with a weight, a gradient and a state in place of some parameters, and no others."""
    shown, state = {}, defaultdict[Tensor, State](dict)
    for param, (weight, grad, kept) in stand_ins.items():
        # Some optimizers pass over a parameter that requires no gradient.
        shown[param] = weight.detach().requires_grad_(param.requires_grad)
        shown[param].grad = grad
        state[shown[param]] = dict(kept)
    attributes: dict[str, Any] = {"state": state}
    if isinstance(optimizer, FusedOptimizer):
        attributes["max_grad_norm"] = None
    before = {name: getattr(optimizer, name) for name in attributes}
    params = [group["params"] for group in optimizer.param_groups]
    try:
        vars(optimizer).update(attributes)
        for group in optimizer.param_groups:
            group["params"] = [shown[param] for param in group["params"] if param in shown]
            _place_scalars(group, state)
        step_without_hooks(optimizer)
    finally:
        vars(optimizer).update(before)
        for group, originals in zip(optimizer.param_groups, params, strict=True):
            group["params"] = originals
    for param, (_, _, kept) in stand_ins.items():
        kept.clear()
        kept.update(state[shown[param]])


def _place_scalars(group: Mapping[str, Any], state: Mapping[Tensor, State]) -> None:
    """They are on the host after an earlier fit, or as a checkpoint was read."""
    names = _BESIDE_WEIGHT_IF_FUSED if group.get("fused") or group.get("capturable") else _BESIDE_WEIGHT
    for weight in group["params"]:
        for name in names:
            if isinstance(value := state[weight].get(name), Tensor):
                state[weight][name] = value.to(weight.device)


def step_without_hooks(optimizer: Optimizer) -> None:
    step = type(optimizer).step
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)  # type: ignore[attr-defined]


def offloaded_elementwise_update(
    optimizer: Optimizer, owned: Mapping[Tensor, Owned[Held]], shards: dict[ParamInfo, State], place: Place
) -> None:
    """The optimizer's own step, called once for each parameter."""
    host_scales = on_host(part.pending for part in owned.values())
    with _options_for_the_cpu(optimizer):
        for param, part in owned.items():
            _update_on_cpu(optimizer, param, part, host_scales[part.pending], shards.setdefault(part.info, {}), place)


def _update_on_cpu(
    optimizer: Optimizer, param: Tensor, part: Owned[Held], pending: PendingScale, kept: State, place: Place
) -> None:
    loaded = {part.info: {k: load(v, HOST) if is_segment(v) or isinstance(v, Tensor) else v for k, v in kept.items()}}
    weight = load(part.weight, HOST)
    elementwise_update(optimizer, {param: Owned(part.info, weight, None, load(part.grad, HOST), pending)}, loaded)
    store(part.weight, weight)
    for name, value in loaded[part.info].items():
        if is_segment(value) and is_segment(kept.get(name)):
            store(kept[name], value)
        else:
            kept[name] = put(place, value) if is_segment(value) else value


@contextmanager
def _options_for_the_cpu(optimizer: Optimizer) -> Iterator[None]:
    """torch refuses `capturable` on the CPU, and without it a tensor as `lr` or `betas`. `fused` and `foreach` work."""
    users = [{name: group[name] for name in group if name != "params"} for group in optimizer.param_groups]
    try:
        for group, options in zip(optimizer.param_groups, users, strict=True):
            group.update(tree_map_only(Tensor, lambda value: value.item() if value.numel() == 1 else value, options))
            if "capturable" in options:
                group["capturable"] = False
        yield
    finally:
        for group, options in zip(optimizer.param_groups, users, strict=True):
            group.update(options)


def tensorwise_update(
    optimizer: Optimizer, infos: Sequence[ParamInfo], owned: Mapping[Tensor, Owned], state: ShardedState
) -> None:
    """All ranks call this together, with the same `infos`: the parameters that have a gradient."""
    # A class that the user has vouched for may count the calls of its step.
    for some in _rounds(infos, state.layout.keepers) if type(optimizer) in TENSORWISE else [infos]:
        _update_round(optimizer, some, {info: owned[info.param] for info in some if info.segment is not None}, state)


def _rounds(infos: Sequence[ParamInfo], keepers: Mapping[ParamInfo, int]) -> list[list[ParamInfo]]:
    """Largest first, so that the keepers have like work in each round."""
    rounds, done = defaultdict(list), defaultdict[int, int](int)
    for info in sorted(infos, key=lambda info: -info.shape.numel()):
        rounds[done[keepers[info]] // _ROUND].append(info)
        done[keepers[info]] += info.shape.numel()
    return [rounds[index] for index in sorted(rounds)]


def _update_round(
    optimizer: Optimizer, infos: Sequence[ParamInfo], parts: Mapping[ParamInfo, Owned], state: ShardedState
) -> None:
    ranks, keepers = state.ranks, state.layout.keepers
    masters = {info: load_master(ranks.device, part.weight, part.remainder) for info, part in parts.items()}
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


def _gradient(part: Owned, device: torch.device) -> Tensor:
    """A copy, since other ranks may yet read the shard, and some optimizers write to gradients."""
    wide = torch.promote_types(part.info.dtype, torch.float32)
    return part.pending.apply_(load(part.grad, device).to(wide, copy=True)).to(part.info.dtype)
