"""Tells the engine what Composer's own optimizers compute."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from composer.optim import DecoupledAdamW, DecoupledSGDW

from speed_strategy.ops.adamw import AdamOptions
from speed_strategy.zero import known_optimizers


def register() -> None:
    known_optimizers.register(DecoupledSGDW)
    known_optimizers.register(DecoupledAdamW, as_adam=_read_group)


def _read_group(group: Mapping[str, Any]) -> AdamOptions:
    """Its decay follows the schedule but not the size of the learning rate."""
    if "initial_lr" not in group:
        cast(dict, group)["initial_lr"] = group["lr"]
    initial = float(group["initial_lr"])
    rate = float(group["lr"]) / initial if initial else 1.0
    return replace(AdamOptions.from_group(group), decoupled=True, maximize=False, decay_rate=rate)
