"""The part of the strategy that goes on once a run on several ranks has raised, so that `save_on_exception` writes."""

from collections.abc import Callable
from typing import Any

from . import _compat
from ._compat import pl
from .checkpoints import CheckpointingStrategy


class FailingStrategy(CheckpointingStrategy):
    """Unless all ranks have failed at one step, each may now make other calls. So none is a collective any more."""

    def _watch_for_failure(self) -> None:
        """Lightning has no hook before the callbacks hear of an exception, and no teardown if one of them raises."""
        if self.world_size > 1:
            self._until_teardown.enter_context(_compat.wrapping_interrupt(self._on_interrupt))

    def _on_interrupt(self, stock: Callable[..., None], trainer: pl.Trainer, exception: BaseException) -> None:
        if trainer.strategy is not self or not self.runtime.is_running:
            stock(trainer, exception)
            return
        # Lightning's metrics depend on the phase, and computing them may be a collective.
        phase = 2 * trainer.training + _compat.is_between_loops(trainer)
        self.runtime.fail(4 * trainer.global_step + phase)
        if self.runtime.is_on_its_own:
            _compat.forget_metrics(trainer)
        try:
            stock(trainer, exception)
        except BaseException:
            self.on_exception(exception)
            _compat.tear_down(trainer)
            raise

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if not self.runtime.is_on_its_own:
            super().barrier(*args, **kwargs)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return obj if self.runtime.is_on_its_own else super().broadcast(obj, src)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return decision if self.runtime.is_on_its_own else super().reduce_boolean_decision(decision, all)
