"""The run of a script that writes its own loop, as under Fabric."""

import atexit
import gc
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from multiprocessing.util import Finalize
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from speed_strategy.config import SpeedConfig
from speed_strategy.runtime.passes import Passes
from speed_strategy.runtime.run import Runtime, SyncsBuffers, TrainerInfo
from speed_strategy.zero.comm.control import SyncPoint
from speed_strategy.zero.engine import Engine
from speed_strategy.zero.plan import ignored_names, parameters_of


class ScriptRuntime(Runtime):
    """A script sets up models and optimizers one at a time, and announces no backward pass.

    Models may share weights and optimizers, and a backward pass may go through several. So they have one engine, which
    keeps their collectives in one order, and which starts anew whenever something is added.
    """

    def __init__(
        self,
        config: SpeedConfig,
        trainer_info: Callable[[], TrainerInfo],
        move_optimizers: Callable[[list[Optimizer], torch.device], None],
    ) -> None:
        super().__init__(config, trainer_info)
        self._move_optimizers = move_optimizers
        self._passes = Passes()
        self._models: list[nn.Module] = []
        self._optimizers: list[Optimizer] = []

    def __getstate__(self) -> dict[str, Any]:
        """A copy has set nothing up."""
        return super().__getstate__() | {"_passes": None, "_models": [], "_optimizers": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _passes=Passes())

    # Starting and ending

    def add(self, model: nn.Module | None, optimizers: Sequence[Optimizer]) -> None:
        chooses_stage = self.config.stage == "auto"
        # Until weights in files are sharded, only the first rank has their values.
        unsent = chooses_stage and not self.is_partitioned
        if model is not None or self.is_partitioned or chooses_stage:
            self.stop()
        if model is not None:
            self._forget_the_dropped()
            self._models = list(dict.fromkeys([*self._models, model]))
        self._optimizers = list(dict.fromkeys([*self._optimizers, *optimizers]))
        if self.engine is None and self._models:
            self._start_all(broadcast=model is not None or unsent)
        # Sharding waits for the optimizers or the first forward pass, since doing it again gathers the weights.
        if self.engine is not None and (optimizers or not self.may_shard_weights):
            self.ensure_partitioned()

    @property
    def partitioned(self) -> Engine | None:
        return self._passes.engine

    @property
    def is_partitioned(self) -> bool:
        return self.partitioned is not None

    def steps(self, optimizer: Optimizer) -> bool:
        return self.is_partitioned and optimizer in self._engine.optimizers

    def holds(self, target: object) -> bool:
        """Whether the engine has sharded any of this model's weights, or this optimizer."""
        if isinstance(target, nn.Module):
            return self.is_partitioned and not set(self._engine.model.parameters()).isdisjoint(target.parameters())
        return isinstance(target, Optimizer) and self.shards(target)

    @property
    def may_not_fit(self) -> bool:
        return self.is_partitioned and self._engine.may_not_fit

    def ensure_partitioned(self) -> None:
        """All ranks make the first call together. Call it again wherever the engine may have planned anew."""
        if not self.is_partitioned:
            try:
                unsharded = self.partition(self._optimizers_of(self._engine.model))
            except BaseException:
                self.stop(failed=True)
                raise
            self._move_optimizers(unsharded, self._engine.ranks.device)
        self._passes.follow(self.engine)

    def stop(self, failed: bool = False) -> bool:
        self._passes.follow(None)
        try:
            return super().stop(failed)
        finally:
            # No trainer saves in a script's place, and the script may go on to set up something else.
            self.failure = self.damage = None

    def close(self) -> None:
        """Leave ordinary models and optimizers, on the device if they fit."""
        engine = self.engine
        if self.stop() and engine is not None:
            engine.model.to(engine.ranks.device)
            self._move_optimizers([o for o in self._optimizers if not self.is_left_sharded(o)], engine.ranks.device)
        self._models, self._optimizers = [], []

    def leave(self, failed: bool) -> None:
        """In place of `close`, as the process exits: serve the other ranks until they end, and gather nothing."""
        if self.engine is not None:
            self.engine.leave(failed)

    # Forward and backward

    def before_forward(self, wrapper: SyncsBuffers, model: nn.Module, synchronises: bool) -> ExitStack:
        """Close the result after the forward pass. `synchronises` is false under `no_sync`."""
        self.ensure_partitioned()
        self.sync_buffers(wrapper, synchronises and torch.is_grad_enabled(), model)
        return self._passes.before_forward()

    def after_forward(self, model: nn.Module, output: Any, synchronises: bool) -> None:
        self.ensure_partitioned()
        self._passes.after_forward(model, output, synchronises)

    def join(
        self, point: SyncPoint, optimizer: Optimizer | None, scaler: GradScaler | None = None, has_loss: bool = True
    ) -> bool:
        self.ensure_partitioned()
        passes = self._engine.passes
        any_loss = super().join(point, optimizer, scaler, has_loss)
        if self._engine.passes != passes:
            self._passes.stop_waiting()
        return any_loss

    def _broadcast_buffers(self, buffers: list[Tensor]) -> None:
        self.join(SyncPoint.BUFFERS, None)
        super()._broadcast_buffers(buffers)

    # What is set up

    def _optimizers_of(self, model: nn.Module) -> list[Optimizer]:
        params = set(model.parameters())
        return [optimizer for optimizer in self._optimizers if not params.isdisjoint(parameters_of(optimizer))]

    def _start_all(self, broadcast: bool) -> None:
        model = self._models[0] if len(self._models) == 1 else _together(self._models)
        # A script says nothing beforehand of accumulating or saving, so both are allowed for.
        config = self.choose_stage(model, self._optimizers_of(model), accumulates=True, saves=True)
        try:
            self.start(model, config, partial(model.to, self.trainer_info().device), broadcast=broadcast)
        except BaseException:
            self.stop(failed=True)
            raise

    def _forget_the_dropped(self) -> None:
        """A script may train one model after another, as in cross-validation."""
        if not self._models:
            return
        references: list[Any] = [weakref.ref(each) for each in (*self._models, *self._optimizers)]
        self._models, self._optimizers = [], []
        gc.collect()
        things = [reference() for reference in references]
        everywhere = map(all, zip(*self.gather([thing is not None for thing in things]), strict=True))
        kept = [thing for thing, alive in zip(things, everywhere, strict=True) if alive]
        self._models = [thing for thing in kept if isinstance(thing, nn.Module)]
        self._optimizers = [thing for thing in kept if not isinstance(thing, nn.Module)]


def _together(models: Sequence[nn.Module]) -> nn.Module:
    named = {f"model_{index}": model for index, model in enumerate(models)}
    container = nn.ModuleDict(named)
    ignored = [f"{prefix}.{name}" for prefix, model in named.items() for name in ignored_names(model)]
    vars(container)["_ddp_params_and_buffers_to_ignore"] = ignored
    return container


def at_exit(action: Callable[[bool], None]) -> Callable[[], None]:
    """Call `action` once as this process ends, with whether an exception is ending it. The result cancels that.

    A script makes no call that ends its run, and a rank that exits takes its shards along.
    """
    process = os.getpid()

    def run() -> None:
        cancel()
        if os.getpid() == process:
            action(sys.exc_info()[1] is not None or hasattr(sys, "last_value"))

    def cancel() -> None:
        atexit.unregister(run)
        finalizer.cancel()

    # A forked rank runs no atexit handlers. Elsewhere, this one comes before Lightning's, which ends NCCL.
    finalizer = Finalize(None, run, exitpriority=0)
    atexit.register(run)
    return cancel
