"""Lets torch's `GradScaler` work with gradients that are sharded."""

from types import SimpleNamespace
from typing import Any

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer

from speed_strategy.zero.optim.sharded_optimizer import ShardedOptimizer


def make_scale(scaler: GradScaler, device: torch.device) -> None:
    """A scaler makes its scale at first use, and this rank may not have had a loss yet."""
    if scaler.is_enabled() and scaler._scale is None:
        scaler.scale(torch.zeros((), device=device))


def is_unscaled(scaler: GradScaler, optimizer: Optimizer) -> bool:
    """Whether this step's gradients have been unscaled, by us or by user code."""
    return scaler.is_enabled() and id(optimizer) in scaler._per_optimizer_states


def forget_step(scaler: GradScaler) -> None:
    """An exception may have come between unscaling and the scaler's `update`."""
    if scaler.is_enabled():
        scaler._per_optimizer_states.clear()


def unscale(scaler: GradScaler, sharded: ShardedOptimizer, device: torch.device) -> None:
    """In place of `scaler.unscale_`. Then call the optimizer's own `step`, which skips itself after an overflow."""
    # The scaler is shown one stand-in gradient: it finds the overflow there, and leaves 1 / scale behind.
    probe = torch.ones(2, dtype=torch.float32, device=device)
    probe[1].masked_fill_(sharded.check_finite(), float("inf"))
    holder = torch.empty_like(probe)
    holder.grad = probe
    stand_in: Any = SimpleNamespace(param_groups=[{"params": [holder]}])
    type(scaler).unscale_(scaler, stand_in)
    # It keeps its notes by an optimizer's id, which another optimizer's stand-in could have next.
    if scaler.is_enabled():
        scaler._per_optimizer_states[id(sharded.optimizer)] = scaler._per_optimizer_states.pop(id(stand_in))
    sharded.unscale(probe[0])
