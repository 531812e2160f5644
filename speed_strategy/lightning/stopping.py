"""Has all ranks act at one point on what may reach them at different ones: signals, and a wish to stop."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
from lightning.pytorch.utilities.exceptions import SIGTERMException

from speed_strategy.zero.comm.control import SyncPoint


class SignalConnector(_SignalConnector):
    """Lightning's handlers run collectives, which a rank that waits in one of the engine's would never join."""

    # Whether the loops that are running call `agree_to_stop`.
    defers = False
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


def agree_to_stop(trainer: pl.Trainer, point: SyncPoint) -> bool:
    """Returns whether any rank has had SIGTERM."""
    signals: Any = trainer._signal_connector
    mine = [bool(trainer.should_stop), trainer.received_sigterm, getattr(signals, "requeue_signal", 0)]
    engine = trainer.strategy._engine  # type: ignore[attr-defined]
    stop, terminated, requeue, interrupted = engine.agree(point, [*mine, engine.interrupts.pending])
    if interrupted:
        engine.interrupts.forget()
        raise KeyboardInterrupt
    if stop:
        trainer.should_stop = True
    if terminated:
        signals.received_sigterm = True
    # From a checkpoint that is saved between epochs, Lightning may leave one out.
    if requeue and point is SyncPoint.BATCH_END:
        _SignalConnector._slurm_sigusr_handler_fn(signals, requeue, None)  # type: ignore[arg-type]
        signals.requeue_signal = 0
    return bool(terminated)


@contextmanager
def holding_sigterm(trainer: pl.Trainer) -> Iterator[None]:
    """Lightning raises on each rank for itself. Validation may be long, so a rank still leaves that at once."""
    try:
        yield
    except SIGTERMException:
        if trainer.validating or not trainer.received_sigterm:
            raise
