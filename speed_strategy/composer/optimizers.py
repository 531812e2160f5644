"""Gets the optimizer ready for the engine."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from composer.optim import DecoupledAdamW, DecoupledSGDW
from torch.nn import Parameter
from torch.optim import Optimizer

from speed_strategy.ops.optim.adamw import AdamOptions
from speed_strategy.runtime import register_optimizer


def register() -> None:
    """Say what Composer's own optimizers compute."""
    register_optimizer(DecoupledSGDW)
    register_optimizer(DecoupledAdamW, as_adam=_read_group)


def drop(optimizers: Sequence[Optimizer], removed: set[Parameter]) -> None:
    """Surgery such as Alibi's leaves the parameters that it replaces in the optimizer, which then can't be sharded."""
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        if not removed.isdisjoint(group["params"]):
            group["params"] = [param for param in group["params"] if param not in removed]


def _read_group(group: Mapping[str, Any]) -> AdamOptions:
    """Its decay follows the schedule but not the size of the learning rate."""
    if "initial_lr" not in group:
        cast(dict, group)["initial_lr"] = group["lr"]
    initial = float(group["initial_lr"])
    rate = float(group["lr"]) / initial if initial else 1.0
    return replace(AdamOptions.from_group(group), decoupled=True, maximize=False, decay_rate=rate)
