"""Keeps ranks in step when they have different numbers of batches, or when one alone gets a signal or wants to stop."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from speed_strategy.runtime import Runtime, SyncPoint

from . import _compat
from ._compat import pl

SIGTERMException = pl.utilities.exceptions.SIGTERMException


def take_over(trainer: pl.Trainer) -> None:
    """Lightning has no hooks at these points."""
    _compat.adopt(trainer.fit_loop, FitLoop)
    _compat.adopt(trainer.fit_loop.epoch_loop, EpochLoop)
    _compat.adopt(trainer.fit_loop.epoch_loop.automatic_optimization, AutomaticOptimization)
    _compat.adopt(_compat.signal_connector(trainer), SignalConnector)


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
        _agree_to_stop(self.trainer, SyncPoint.EPOCH_START)

    def on_advance_start(self) -> None:
        super().on_advance_start()
        _agree_to_stop(self.trainer, SyncPoint.EPOCH_START)

    def on_advance_end(self) -> None:
        with _holding_sigterm(self.trainer):
            super().on_advance_end()
        if _agree_to_stop(self.trainer, SyncPoint.EPOCH_END):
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
        _agree_to_stop(self.trainer, SyncPoint.EPOCH_END)

    def advance(self, data_fetcher: Any) -> None:
        if isinstance(data_fetcher, _compat.PrefetchDataFetcher):
            data_fetcher = _EvenFetcher(data_fetcher, self._runtime, self.trainer.num_training_batches)
        try:
            super().advance(data_fetcher)
        finally:
            self._runtime.end_batch()

    def on_advance_end(self, data_fetcher: Any) -> None:
        terminated = _agree_to_stop(self.trainer, SyncPoint.BATCH_END)
        with _holding_sigterm(self.trainer):
            super().on_advance_end(data_fetcher)
        if self._validates:
            terminated = _agree_to_stop(self.trainer, SyncPoint.BATCH_END)
        if terminated and not self._is_training_done:
            raise SIGTERMException

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        self._validates = super()._should_check_val_fx(data_fetcher)
        if _compat.validates_by_time(self.trainer):  # Each rank goes by its own clock.
            self._validates = any(self._runtime.agree(SyncPoint.BATCH_END, [self._validates]))
        return self._validates

    def _broadcast_sigterm_tensor(self) -> None:
        """Lightning's waits for the GPU in every batch. `_agree_to_stop` does its work on the host."""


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


class SignalConnector(_compat.SignalConnector):
    """Lightning's handlers run collectives, which a rank that waits in one of the engine's would never join."""

    # Whether the loops that are running call `_agree_to_stop`.
    defers = False
    received_sigterm: bool
    requeue_signal = 0

    def _sigterm_notifier_fn(self, signum: Any, _: Any) -> None:
        if not self.received_sigterm and (launcher := self.trainer.strategy.launcher) is not None:
            launcher.kill(signum)
        self.received_sigterm = True

    def _slurm_sigusr_handler_fn(self, signum: Any, frame: Any) -> None:
        if self.defers:
            self.requeue_signal = int(signum)
        else:
            super()._slurm_sigusr_handler_fn(signum, frame)


def _agree_to_stop(trainer: pl.Trainer, point: SyncPoint) -> bool:
    """Returns whether any rank has had SIGTERM."""
    signals = _compat.signal_connector(trainer)
    mine = [bool(trainer.should_stop), trainer.received_sigterm, getattr(signals, "requeue_signal", 0)]
    stop, terminated, requeue = trainer.strategy.runtime.agree_to_stop(point, mine)  # type: ignore[attr-defined]
    if stop:
        trainer.should_stop = True
    if terminated:
        signals.received_sigterm = True
    # From a checkpoint that is saved between epochs, Lightning may leave one out.
    if requeue and point is SyncPoint.BATCH_END:
        _compat.save_and_requeue(trainer, requeue)
        signals.requeue_signal = 0
    return bool(terminated)


@contextmanager
def _holding_sigterm(trainer: pl.Trainer) -> Iterator[None]:
    """Lightning raises on each rank for itself. Validation may be long, so a rank still leaves that at once."""
    try:
        yield
    except SIGTERMException:
        if trainer.validating or not trainer.received_sigterm:
            raise
