"""Gets the optimizer ready for the engine, and has its scaler and `GradientClipping` work on shards.

Their own code would fetch full gradients.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, cast

from composer.algorithms import GradientClipping
from composer.core import Event, State
from composer.loggers import Logger
from composer.optim import DecoupledAdamW, DecoupledSGDW
from torch.amp import GradScaler
from torch.nn import Parameter
from torch.optim import Optimizer

from speed_strategy.composer import _compat
from speed_strategy.ops.optim.adamw import AdamOptions
from speed_strategy.overrides import overriding
from speed_strategy.runtime import Runtime, parameters_of, register_optimizer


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


@contextmanager
def scaling_shards(
    scaler: GradScaler, optimizer: Optimizer, runtime: Runtime, around_closure: Callable[[], AbstractContextManager]
) -> Iterator[None]:
    """The scaler stays the same object, with the same name in checkpoints."""
    if _compat.takes_closure_under_scaler(optimizer):
        # It steps with a scaler of Composer's own, which works on `.grad`.
        yield
        return
    stock = type(scaler)

    def unscale_(optimizer: Optimizer) -> None:
        if runtime.sharded(optimizer, scaler) is None:
            stock.unscale_(scaler, optimizer)

    def step(optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        with around_closure():
            closure()
        return optimizer.step() if runtime.shards(optimizer) else stock.step(scaler, optimizer)

    def update(*args: Any, **kwargs: Any) -> None:
        with nullcontext() if runtime.shards(optimizer) else runtime.counting_skips(optimizer, scaler):
            stock.update(scaler, *args, **kwargs)

    with (
        _compat.taking_closure_under_scaler(optimizer),
        overriding(scaler, unscale_=unscale_, step=step, update=update),
    ):
        yield


def clipping_shards(algorithm: GradientClipping, runtime: Runtime) -> AbstractContextManager:
    return overriding(algorithm, apply=partial(_clip, algorithm, algorithm.apply, runtime))


def _clip(
    algorithm: GradientClipping, own: Callable[..., None], runtime: Runtime, event: Event, state: State, logger: Logger
) -> None:
    if event != Event.AFTER_TRAIN_BATCH or algorithm.clipping_type not in ("norm", "value"):
        own(event, state, logger)
        return
    (optimizer,) = state.optimizers
    sharded, optimised = runtime.sharded(optimizer), set(parameters_of(optimizer))
    # Composer clips all of the model's gradients, also those that the optimizer doesn't use.
    others = (param for param in state.model.parameters() if param not in optimised)
    if sharded is None or any(param.requires_grad or param.grad is not None for param in others):
        own(event, state, logger)
    elif algorithm.clipping_type == "norm":
        sharded.clip_by_norm(float(algorithm.clipping_threshold))
    else:
        sharded.clip_by_value(float(algorithm.clipping_threshold))
