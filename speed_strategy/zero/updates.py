"""The two ways to update what a rank owns: the fused kernel, or the optimizer's own code."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from speed_strategy.ops import FusedAdamW
from speed_strategy.ops.adamw import AdamOptions, AdamTensors, adam_step
from speed_strategy.zero.gradients import Edit
from speed_strategy.zero.known_optimizers import ADAM
from speed_strategy.zero.optimizer_state import State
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


def fused_update(optimizer: Optimizer, owned: Mapping[Tensor, Owned], shards: dict[Slot, State], skip: Tensor) -> None:
    launches: dict[Edit, list[tuple[AdamOptions, list[AdamTensors]]]] = defaultdict(list)
    for group in optimizer.param_groups:
        entries = defaultdict(list)
        for part in (owned[param] for param in group["params"] if param in owned):
            state = _adam_state(part, shards)
            entries[part.edit].append(
                AdamTensors(part.weight, part.grad, state["exp_avg"], state["exp_avg_sq"], state["step"], part.extra)
            )
        for edit, tensors in entries.items():
            launches[edit].append((ADAM[type(optimizer)](group), tensors))
    for edit, groups in launches.items():
        adam_step(groups, grad_scale=edit.scale, grad_limit=edit.limit, skip=skip.float())


def _adam_state(part: Owned, shards: dict[Slot, State]) -> State:
    state, device = shards.get(part.slot), part.weight.device
    if not state:
        moments = {name: torch.zeros_like(part.weight, dtype=part.slot.dtype) for name in ("exp_avg", "exp_avg_sq")}
        state = shards[part.slot] = {"step": 0.0, **moments}
    step = state["step"]
    # torch's Adam counts on the host. The kernel counts on the device, since only the device knows of a skip.
    if not isinstance(step, Tensor) or step.device != device or step.dtype != torch.float32:
        state["step"] = torch.full((), float(step), dtype=torch.float32, device=device)
    return state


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
    if isinstance(optimizer, FusedAdamW):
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
