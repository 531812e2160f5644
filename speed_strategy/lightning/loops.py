"""Keeps ranks in step when they have different numbers of batches, or when one alone wants to stop."""

from typing import Any

from speed_strategy.runtime import Runtime, SyncPoint

from . import _compat
from ._compat import pl
from .stopping import SignalConnector, SIGTERMException, agree_to_stop, holding_sigterm


def take_over(trainer: pl.Trainer) -> None:
    """Lightning has no hooks at these points. A loop of the user's own class stays as it is."""
    fit = trainer.fit_loop
    loops = {FitLoop: fit, EpochLoop: fit.epoch_loop, AutomaticOptimization: fit.epoch_loop.automatic_optimization}
    for ours, loop in [*loops.items(), (SignalConnector, _compat.signal_connector(trainer))]:
        if type(loop) is ours.__base__:
            loop.__class__ = ours


class FitLoop(_compat.FitLoop):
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
            value = max(self.trainer.strategy.runtime.gather(value))
        super().__setattr__(name, value)

    def run(self) -> None:
        signals = _compat.signal_connector(self.trainer)
        before, signals.defers = getattr(signals, "defers", False), isinstance(self.epoch_loop, EpochLoop)
        self.trainer.strategy.runtime.defer_interrupts(lambda: signals.defers and self.trainer.training)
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
    """Gives every rank as many batches as the longest one has."""

    def __init__(self, fetcher: Any, runtime: Runtime, longest: float) -> None:
        self._fetcher, self._runtime, self._longest = fetcher, runtime, longest
        self.done = False

    def __next__(self) -> tuple[Any, int, int]:
        fetcher = self._fetcher
        # After a resume, `done` lags behind the count. The longest ranks do as Lightning does about that.
        spent = fetcher.length is not None and fetcher.length < self._longest and fetcher.fetched >= fetcher.length
        fetched = None if spent else next(fetcher, None)
        batch, more = (None, False) if fetched is None else (fetched[0], not fetcher.done)
        batch, any_more = self._runtime.start_batch(batch, fetched is not None, more)
        self.done = not any_more
        return batch, 0, 0  # The training loop keeps its own indices.


class EpochLoop(_compat.EpochLoop):
    _validates = False

    @property
    def _runtime(self) -> Runtime:
        return self.trainer.strategy.runtime

    def run(self, data_fetcher: Any) -> None:
        super().run(data_fetcher)
        agree_to_stop(self.trainer, SyncPoint.EPOCH_END)

    def advance(self, data_fetcher: Any) -> None:
        if isinstance(data_fetcher, _compat.PrefetchDataFetcher):
            data_fetcher = _EvenFetcher(data_fetcher, self._runtime, self.trainer.num_training_batches)
        try:
            super().advance(data_fetcher)
        finally:
            self._runtime.end_batch()

    def on_advance_end(self, data_fetcher: Any) -> None:
        terminated = agree_to_stop(self.trainer, SyncPoint.BATCH_END)
        with holding_sigterm(self.trainer):
            super().on_advance_end(data_fetcher)
        if self._validates:
            terminated = agree_to_stop(self.trainer, SyncPoint.BATCH_END)
        if terminated and not self._is_training_done:
            raise SIGTERMException

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        self._validates = super()._should_check_val_fx(data_fetcher)
        if _compat.validates_by_time(self.trainer):  # Each rank goes by its own clock.
            self._validates = any(self._runtime.agree(SyncPoint.BATCH_END, [self._validates]))
        return self._validates

    def _broadcast_sigterm_tensor(self) -> None:
        """Lightning's waits for the GPU in every batch. `agree_to_stop` does its work on the host."""


class AutomaticOptimization(_compat.AutomaticOptimization):
    def run(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Hooks get a skipped batch's outputs as on one device, and not the loss that stood in for them."""
        outputs = super().run(*args, **kwargs)
        trainer = self.trainer
        skipped = trainer.strategy.has_skipped_batch
        # `lr_find` runs a collective only on the ranks that have outputs.
        if any(isinstance(callback, _compat.LRFinderCallback) for callback in trainer.callbacks):
            (skipped,) = trainer.strategy.runtime.agree(SyncPoint.BATCH_END, [skipped])
        return {} if skipped else outputs
