"""One engine for all that a script has set up."""

import gc
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from lightning.fabric.utilities.optimizer import _optimizers_to_device
from torch import nn
from torch.optim import Optimizer

from speed_strategy.fabric.passes import Passes
from speed_strategy.fusion import FusionReport, fuse_for
from speed_strategy.zero.engine import Engine
from speed_strategy.zero.optim.state import ShardedState
from speed_strategy.zero.plan import ignored_names, parameters_of

MakeEngine = Callable[[nn.Module, Sequence[Optimizer]], Engine]


class Models:
    """Models may share weights and optimizers, and a backward pass may go through several. So they share an engine,
    which keeps their collectives in one order, and which starts anew whenever something is added.
    """

    def __init__(self, make_engine: MakeEngine, gather: Callable[[Any], list[Any]], chooses_stage: bool) -> None:
        self._chooses_stage = chooses_stage
        self.engine: Engine | None = None
        self.fusion = FusionReport()
        self._make_engine, self._gather = make_engine, gather
        self._passes = Passes()
        self._models: list[nn.Module] = []
        self._optimizers: list[Optimizer] = []

    @property
    def partitioned(self) -> Engine | None:
        return self._passes.engine

    def add(self, model: nn.Module | None, optimizers: Sequence[Optimizer]) -> None:
        # Until weights in files are sharded, only the first rank has their values.
        unsent = self._chooses_stage and self.partitioned is None
        if model is not None or self.partitioned is not None or self._chooses_stage:
            self._stop()
        if model is not None:
            self._forget_the_dropped()
            self._models = list(dict.fromkeys([*self._models, model]))
        self._optimizers = list(dict.fromkeys([*self._optimizers, *optimizers]))
        if self.engine is None and self._models:
            self._start(broadcast=model is not None or unsent)

    def partition(self) -> Passes:
        """All ranks make the first call together."""
        if self.partitioned is None:
            assert self.engine is not None
            ours = self._optimizers_of(self.engine.model)
            try:
                self.engine.partition_for(ours)
            except BaseException:
                self._stop(failed=True)
                raise
            _optimizers_to_device([o for o in ours if not self.engine.shards(o)], self.engine.ranks.device)
        self._passes.follow(self.engine)
        return self._passes

    def close(self) -> None:
        """Leave ordinary models and optimizers, on the device if they fit."""
        engine = self.engine
        self._stop()
        if engine is not None and not engine.may_not_fit:
            engine.model.to(engine.ranks.device)
            _optimizers_to_device(
                [o for o in self._optimizers if not ShardedState.left_sharded_in(o)], engine.ranks.device
            )
        self._models, self._optimizers = [], []

    def _optimizers_of(self, model: nn.Module) -> list[Optimizer]:
        params = set(model.parameters())
        return [optimizer for optimizer in self._optimizers if not params.isdisjoint(parameters_of(optimizer))]

    def _start(self, broadcast: bool) -> None:
        model = self._models[0] if len(self._models) == 1 else _together(self._models)
        engine = self.engine = self._make_engine(model, self._optimizers_of(model))
        try:
            engine.start(partial(model.to, engine.ranks.device), broadcast)
            self.fusion = fuse_for(model, engine.config, engine.ranks.device)
        except BaseException:
            self._stop(failed=True)
            raise

    def _stop(self, failed: bool = False) -> None:
        engine, self.engine = self.engine, None
        self._passes.follow(None)
        self.fusion.undo()
        self.fusion = FusionReport()
        if engine is not None:
            engine.close(failed)

    def _forget_the_dropped(self) -> None:
        """A script may train one model after another, as in cross-validation."""
        if not self._models:
            return
        references: list[Any] = [weakref.ref(each) for each in (*self._models, *self._optimizers)]
        self._models, self._optimizers = [], []
        gc.collect()
        things = [reference() for reference in references]
        everywhere = map(all, zip(*self._gather([thing is not None for thing in things]), strict=True))
        kept = [thing for thing, alive in zip(things, everywhere, strict=True) if alive]
        self._models = [thing for thing in kept if isinstance(thing, nn.Module)]
        self._optimizers = [thing for thing in kept if not isinstance(thing, nn.Module)]


def _together(models: Sequence[nn.Module]) -> nn.Module:
    named = {f"model_{index}": model for index, model in enumerate(models)}
    full = nn.ModuleDict(named)
    ignored = [f"{prefix}.{name}" for prefix, model in named.items() for name in ignored_names(model)]
    vars(full)["_ddp_params_and_buffers_to_ignore"] = ignored
    return full
