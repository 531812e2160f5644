"""Composer's private names. pyproject.toml caps its version to match."""

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from composer import Trainer
from composer.core import State
from composer.utils import dist
from composer.utils.checkpoint import _restore_checkpoint
from torch.optim import Optimizer

from speed_strategy.overrides import overriding

# The private members that we use, by class.
MEMBERS = {
    "devices.DeviceCPU": "_device",
    "devices.DeviceGPU": "_device",
    "Trainer": "_step_supports_amp_closure _train_microbatch",
    "utils.checkpoint": "_restore_checkpoint",
}


def device_of(state: State) -> torch.device:
    return state.device._device


def dist_timeout(state: State) -> timedelta:
    """The Trainer's `dist_timeout`, which only its process group remembers."""
    if dist.get_world_size() == 1:
        return torch.distributed.default_pg_timeout
    return torch.distributed.group.WORLD._get_backend(device_of(state)).options._timeout  # type: ignore[union-attr]


def takes_closure_under_scaler(optimizer: Optimizer) -> bool:
    """Composer hands `scaler.step` the micro-batches as a closure only for an optimizer with this mark."""
    return getattr(optimizer, "_step_supports_amp_closure", False)


def taking_closure_under_scaler(optimizer: Optimizer) -> AbstractContextManager[None]:
    return overriding(optimizer, _step_supports_amp_closure=True)


def checkpoint_about_to_be_read() -> tuple[str, str | None] | None:
    """For a property of the state: the file that its reader is about to load, and the path that the user gave.

    The file is a temporary one, downloaded and unpacked, and no event or attribute has it.
    """
    if (reader := sys._getframe(2)).f_code is not _restore_checkpoint.__code__:
        return None
    return reader.f_locals["composer_states_filepath"], sys._getframe(3).f_locals.get("path")


def around_micro_batches(wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """From an event of a fit: `wrapper` gets the method that trains on one micro-batch, and its arguments."""
    owners = (each.frame.f_locals.get("self") for each in inspect.stack(0))
    trainer = next(each for each in owners if isinstance(each, Trainer))
    return overriding(trainer, _train_microbatch=partial(wrapper, trainer._train_microbatch))
