"""What a rank owns of a parameter, and updating that with the optimizer's own code."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from speed_strategy.ops.fused_optimizer import FusedOptimizer
from speed_strategy.zero.gradients import Edit
from speed_strategy.zero.optimizer_state import State
from speed_strategy.zero.placement import HOST
from speed_strategy.zero.slot import Slot

T = TypeVar("T")


@dataclass
class Owned(Generic[T]):
    """This rank's elements of one parameter that has a gradient."""

    slot: Slot
    weight: T
    extra: T | None
    grad: T
    edit: Edit


def on_host(edits: Iterable[Edit]) -> dict[Edit, Edit]:
    return {edit: Edit(None if edit.scale is None else edit.scale.to(HOST), edit.limit) for edit in set(edits)}


def elementwise_update(optimizer: Optimizer, owned: Mapping[Tensor, Owned], shards: dict[Slot, State]) -> None:
    """Show the optimizer this rank's segments as if they were its parameters, for the length of one step."""
    state: dict[Tensor, State] = defaultdict(dict)
    # Some optimizers pass over a parameter that requires no gradient.
    shown = {param: part.weight.detach().requires_grad_(param.requires_grad) for param, part in owned.items()}
    for param, part in owned.items():
        # A copy, since other ranks may yet read the share, and some optimizers write to gradients.
        shown[param].grad = part.edit.apply_(part.grad.clone()).to(part.weight.dtype)
        state[shown[param]] = shards.get(part.slot, {})
    attributes: dict[str, Any] = {"state": state}
    if isinstance(optimizer, FusedOptimizer):
        attributes["max_grad_norm"] = None
    before = {name: getattr(optimizer, name) for name in attributes}
    params = [group["params"] for group in optimizer.param_groups]
    try:
        vars(optimizer).update(attributes)
        for group in optimizer.param_groups:
            group["params"] = [shown[param] for param in group["params"] if param in owned]
        step_without_hooks(optimizer)
    finally:
        vars(optimizer).update(before)
        for group, originals in zip(optimizer.param_groups, params, strict=True):
            group["params"] = originals
    shards.update({part.slot: state[shown[param]] for param, part in owned.items() if state[shown[param]]})


def step_without_hooks(optimizer: Optimizer) -> None:
    step = type(optimizer).step
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)  # type: ignore[attr-defined]
