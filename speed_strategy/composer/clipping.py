"""`GradientClipping` on shares. Its own code is right too, but makes each rank fetch whole gradients."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

from composer.algorithms import GradientClipping
from composer.core import Event, State
from composer.loggers import Logger

from speed_strategy.overrides import overriding
from speed_strategy.zero.engine import Engine
from speed_strategy.zero.plan import parameters_of


def clipping_shards(algorithm: GradientClipping, engine: Engine) -> AbstractContextManager:
    return overriding(algorithm, apply=partial(_apply, algorithm, algorithm.apply, engine))


def _apply(
    algorithm: GradientClipping, own: Callable[..., None], engine: Engine, event: Event, state: State, logger: Logger
) -> None:
    if event != Event.AFTER_TRAIN_BATCH or algorithm.clipping_type not in ("norm", "value"):
        own(event, state, logger)
        return
    (optimizer,) = state.optimizers
    sharded, optimised = engine.sharded(optimizer), set(parameters_of(optimizer))
    # Composer clips all of the model's gradients, also those that the optimizer doesn't use.
    others = (param for param in engine.model.parameters() if param not in optimised)
    if sharded is None or any(param.requires_grad or param.grad is not None for param in others):
        own(event, state, logger)
    elif algorithm.clipping_type == "norm":
        sharded.clip_by_norm(float(algorithm.clipping_threshold))
    else:
        sharded.clip_by_value(float(algorithm.clipping_threshold))
