"""Keeps ranks in step when they have different numbers of batches, or when one alone wants to stop."""

from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.loops import _FitLoop, _TrainingEpochLoop
from lightning.pytorch.loops.fetchers import _DataFetcher, _PrefetchDataFetcher
from lightning.pytorch.loops.optimization import _AutomaticOptimization
from lightning.pytorch.tuner.lr_finder import _LRCallback
from lightning.pytorch.utilities.exceptions import SIGTERMException

from speed_strategy.checkpoint.builder import gather_objects
from speed_strategy.lightning.stopping import SignalConnector, agree_to_stop, holding_sigterm
from speed_strategy.zero.comm.control import SyncPoint
from speed_strategy.zero.engine import Engine


def take_over(trainer: pl.Trainer) -> None:
    """Lightning has no hooks at these points. A loop of the user's own class stays as it is."""
    fit = trainer.fit_loop
    loops = {FitLoop: fit, EpochLoop: fit.epoch_loop, AutomaticOptimization: fit.epoch_loop.automatic_optimization}
    for ours, loop in [*loops.items(), (SignalConnector, trainer._signal_connector)]:
        if type(loop) is ours.__base__:
            loop.__class__ = ours


def has_borrowed_batch(trainer: pl.Trainer) -> bool:
    loop = trainer.fit_loop.epoch_loop
    return isinstance(loop, EpochLoop) and not loop._engine.counts_gradients


class FitLoop(_FitLoop):
    _setting_up = False

    def setup_data(self) -> None:
        self._setting_up = True
        try:
            super().setup_data()
        finally:
            self._setting_up = False

    def __setattr__(self, name: str, value: Any) -> None:
        """An epoch is as long as the longest rank's. `setup_data` goes on to plan validation by the length it sets."""
        if name == "max_batches" and self._setting_up:
            value = max(gather_objects(self.trainer.world_size, value))
        super().__setattr__(name, value)

    def run(self) -> None:
        signals: Any = self.trainer._signal_connector
        before, signals.defers = getattr(signals, "defers", False), isinstance(self.epoch_loop, EpochLoop)
        interrupts = self.trainer.strategy._engine.interrupts  # type: ignore[attr-defined]
        interrupts.will_be_agreed = lambda: signals.defers and self.trainer.training
        try:
            super().run()
        finally:
            signals.defers = before

    def on_run_start(self) -> None:
        super().on_run_start()
        agree_to_stop(self.trainer, SyncPoint.EPOCH_START)

    def on_advance_start(self) -> None:
        super().on_advance_start()
        agree_to_stop(self.trainer, SyncPoint.EPOCH_START)

    def on_advance_end(self) -> None:
        with holding_sigterm(self.trainer):
            super().on_advance_end()
        if agree_to_stop(self.trainer, SyncPoint.EPOCH_END):
            raise SIGTERMException


class _EvenFetcher:
    """A rank without a batch borrows another's, and its gradients are dropped.

    So it runs the same hooks, collectives and steps as the others, whatever user code does.
    """

    def __init__(self, fetcher: _DataFetcher, engine: Engine, longest: float) -> None:
        self._fetcher, self._engine, self._longest = fetcher, engine, longest
        self.done = False

    def __next__(self) -> tuple[Any, int, int]:
        fetcher, engine = self._fetcher, self._engine
        # After a resume, `done` lags behind the count. The longest ranks do as Lightning does about that.
        spent = fetcher.length is not None and fetcher.length < self._longest and fetcher.fetched >= fetcher.length
        fetched = None if spent else next(fetcher, None)
        batch = None if fetched is None else fetched[0]
        more = fetched is not None and not fetcher.done
        facts = [fetched is not None, more, batch is None, -1 if batch is None else engine.ranks.world_rank]
        any_fetched, any_more, any_lacks, lender = engine.agree(SyncPoint.BATCH_START, facts)
        if not any_fetched:
            raise StopIteration
        self.done, engine.counts_gradients = not any_more, batch is not None
        if any_lacks and lender >= 0:
            lent = engine.ranks.host_broadcast(batch, lender)
            batch = lent if batch is None else batch
        return batch, 0, 0  # The training loop keeps its own indices.


class EpochLoop(_TrainingEpochLoop):
    _validates = False

    @property
    def _engine(self) -> Engine:
        return self.trainer.strategy._engine  # type: ignore[attr-defined]

    def run(self, data_fetcher: _DataFetcher) -> None:
        super().run(data_fetcher)
        agree_to_stop(self.trainer, SyncPoint.EPOCH_END)

    def advance(self, data_fetcher: Any) -> None:
        if isinstance(data_fetcher, _PrefetchDataFetcher):
            data_fetcher = _EvenFetcher(data_fetcher, self._engine, self.trainer.num_training_batches)
        try:
            super().advance(data_fetcher)
        finally:
            self._engine.counts_gradients = True

    def on_advance_end(self, data_fetcher: _DataFetcher) -> None:
        terminated = agree_to_stop(self.trainer, SyncPoint.BATCH_END)
        with holding_sigterm(self.trainer):
            super().on_advance_end(data_fetcher)
        if self._validates:
            terminated = agree_to_stop(self.trainer, SyncPoint.BATCH_END)
        if terminated and not self._is_training_done:
            raise SIGTERMException

    def _should_check_val_fx(self, data_fetcher: _DataFetcher) -> bool:
        self._validates = super()._should_check_val_fx(data_fetcher)
        if getattr(self.trainer, "_val_check_time_interval", None) is not None:  # Each rank goes by its own clock.
            self._validates = any(self._engine.agree(SyncPoint.BATCH_END, [self._validates]))
        return self._validates

    def _broadcast_sigterm_tensor(self) -> None:
        """Lightning's waits for the GPU in every batch. `agree_to_stop` does its work on the host."""


class AutomaticOptimization(_AutomaticOptimization):
    def run(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Hooks get a skipped batch's outputs as on one device, and not the loss that stood in for them."""
        outputs = super().run(*args, **kwargs)
        trainer: Any = self.trainer
        skipped = trainer.strategy._skipped
        # `lr_find` runs a collective only on the ranks that have outputs.
        if any(isinstance(callback, _LRCallback) for callback in trainer.callbacks):
            (skipped,) = trainer.strategy._engine.agree(SyncPoint.BATCH_END, [skipped])
        return {} if skipped else outputs
