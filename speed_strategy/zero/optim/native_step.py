"""Steps this rank's shards with the optimizer's own code."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from speed_strategy.ops.optim.base import FusedOptimizer
from speed_strategy.zero.grads.lazy_grad import PendingScale
from speed_strategy.zero.layout import ParamInfo
from speed_strategy.zero.offload.placement import HOST
from speed_strategy.zero.optim.state_layout import State

T = TypeVar("T")

# The 0-dim state that torch's optimizers need beside the weight: always, and if they are `fused` or `capturable`.
_BESIDE_WEIGHT = ("eta", "mu")
_BESIDE_WEIGHT_IF_FUSED = (*_BESIDE_WEIGHT, "step", "mu_product")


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
