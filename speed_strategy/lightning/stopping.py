"""Has all ranks act at one point on what may reach them at different ones: signals, and a wish to stop."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from speed_strategy.runtime import SyncPoint

from . import _compat
from ._compat import pl

SIGTERMException = pl.utilities.exceptions.SIGTERMException


class SignalConnector(_compat.SignalConnector):
    """Lightning's handlers run collectives, which a rank that waits in one of the engine's would never join."""

    # Whether the loops that are running call `agree_to_stop`.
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


def agree_to_stop(trainer: pl.Trainer, point: SyncPoint) -> bool:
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
def holding_sigterm(trainer: pl.Trainer) -> Iterator[None]:
    """Lightning raises on each rank for itself. Validation may be long, so a rank still leaves that at once."""
    try:
        yield
    except SIGTERMException:
        if trainer.validating or not trainer.received_sigterm:
            raise
