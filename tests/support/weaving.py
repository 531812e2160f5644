"""Runs one script under two of Fabric's strategies and compares the results."""

import logging
import warnings

import torch
from lightning.fabric import Fabric

from speed_strategy.fabric import SpeedStrategy
from support.fitting import BEYOND_STAGE_2, BUCKET, STAGES, adamw, assert_close, oracle, world_size
from support.models import MLP
from support.ranks import rank

MODES = STAGES | BEYOND_STAGE_2
MAIN_MODES = ("speed", "stage 3")


def speed(mode="speed", **options):
    return SpeedStrategy(**{"bucket_size": BUCKET, **MODES[mode], **options})


def launched(strategy, **options):
    logging.getLogger("lightning.fabric").setLevel(logging.WARNING)
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")
    fabric = Fabric(strategy=strategy, **{"accelerator": "cpu", "devices": world_size()} | options)
    fabric.launch()
    torch.manual_seed(rank())  # The strategy has to make the ranks start alike.
    return fabric


def set_up(fabric, kind=MLP, make_optimizer=adamw):
    model = kind()
    return fabric.setup(model, make_optimizer(model))


def batch(model, index):
    return model.module.batch(torch.Generator().manual_seed(1000 * index + rank()))


def train(fabric, model, optimizer, steps=range(4), micro_batches=1, clip=None):
    """The losses, and the norms that clipping gives."""
    seen = []
    for step in steps:
        for index in range(micro_batches):
            with fabric.no_backward_sync(model, enabled=index < micro_batches - 1):
                loss = model(*batch(model, step * micro_batches + index))
                fabric.backward(loss / micro_batches)
            seen.append(loss.detach())
        if clip:
            seen.append(fabric.clip_gradients(model, optimizer, **clip))
        optimizer.step()
        optimizer.zero_grad()
    return seen


def state_of(*things):
    return [thing.state_dict()["state"] if hasattr(thing, "param_groups") else thing.state_dict() for thing in things]


def assert_matches_ddp(script, modes=MAIN_MODES, tolerance=1e-5, options=dict):
    """`script` takes a Fabric and returns what is compared."""
    expected = script(launched(oracle(), **options()))
    for mode in modes:
        fabric = launched(speed(mode), **options())
        try:
            assert_close(script(fabric), expected, tolerance)
        except Exception as error:
            raise AssertionError(f"under {mode}") from error
        fabric.strategy.teardown()
