"""What the strategy does once a run on several ranks has raised, so that `save_on_exception` still writes."""

import logging
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.utilities.types import _PATH
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.trainer import call

from speed_strategy.checkpoint import storage
from speed_strategy.checkpoint.builder import StateDictBuilder
from speed_strategy.checkpoint.location import Location
from speed_strategy.checkpoint.versions import with_notes
from speed_strategy.lightning.checkpoints import CheckpointingStrategy
from speed_strategy.overrides import overriding
from speed_strategy.zero.failure import Failure
from speed_strategy.zero.params.substitution import substituted
from speed_strategy.zero.salvage import Damage, LostParameter

_log = logging.getLogger("speed_strategy")


class FailingStrategy(CheckpointingStrategy):
    """Unless all ranks have failed at one step, each may now make other calls. So none is a collective any more.

    The first rank writes a single file alone, and reads the shards from the others, which stay until it has ended.
    """

    # They last until the next call of the Trainer, since user code may save after it has caught the error.
    _failure: Failure | None = None
    damage: Damage | None = None

    def setup_environment(self) -> None:
        self._failure = self.damage = None
        super().setup_environment()

    def _watch_for_failure(self) -> None:
        """Lightning has no hook before the callbacks hear of an exception, and no teardown if one of them raises."""
        if self.world_size > 1:
            self._until_teardown.enter_context(overriding(call, _interrupt=partial(self._interrupt, call._interrupt)))

    def _interrupt(self, lightnings: Callable[..., None], trainer: pl.Trainer, exception: BaseException) -> None:
        if trainer.strategy is not self or (engine := self._engine) is None:
            lightnings(trainer, exception)
            return
        # Lightning's metrics depend on these, and computing them may be a collective.
        phase = 2 * trainer.training + (trainer._logger_connector._first_loop_iter is None)
        self._failure, self.damage = engine.fail(4 * trainer.global_step + phase), engine.damage
        if self.is_on_its_own() and trainer._results is not None:
            trainer._results.clear()
        try:
            lightnings(trainer, exception)
        except BaseException:
            self.on_exception(exception)
            trainer._teardown()
            raise

    def is_on_its_own(self) -> bool:
        return self.damage is not None or (self._failure is not None and not self._failure.together)

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if not self.is_on_its_own():
            super().barrier(*args, **kwargs)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return obj if self.is_on_its_own() else super().broadcast(obj, src)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return decision if self.is_on_its_own() else super().reduce_boolean_decision(decision, all)

    def surviving_state_dict(self) -> dict[str, Any]:
        lost = {param: None for param in self._module.parameters() if type(param) is LostParameter}
        with substituted(self._module, lost):
            return self._module.state_dict()

    def _begin_checkpoint(self) -> None:
        if self.is_on_its_own():
            self._builder, self._left_out = self._new_builder(), {}
        else:
            super()._begin_checkpoint()

    def _new_builder(self) -> StateDictBuilder:
        if not self.is_on_its_own():
            return super()._new_builder()
        config = replace(self.config, checkpoint="single", background_save=False)
        return StateDictBuilder(config, self._engine, self.global_rank, self.world_size)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: _PATH, storage_options: Any = None) -> None:
        if not self.is_on_its_own():
            super().save_checkpoint(checkpoint, filepath, storage_options)
            return
        self._builder, dead = None, self._failure.dead if self._failure else frozenset()
        if not dead.issuperset(range(self.global_rank)):
            return
        target = Location.of(filepath)
        if self._background is not None:
            self._background.wait_for(target)
        if self.damage is not None:
            checkpoint = with_notes(checkpoint, weights_only=asdict(self.damage))
            if target.exists() or target.name.startswith(self._names_of_last()):
                # It must neither replace a checkpoint that can be resumed, nor be taken for the latest.
                target = target.parent / f"weights-only-{target.name}"
            _log.warning("speed: %s %s.", target, self.damage)
        if self._has_own_io() and storage_options is None:
            storage.save_file(checkpoint, target)
        else:
            self.checkpoint_io.save_checkpoint(checkpoint, str(target), storage_options=storage_options)

    def remove_checkpoint(self, filepath: _PATH) -> None:
        if self.damage is None:
            super().remove_checkpoint(filepath)

    def _names_of_last(self) -> tuple[str, ...]:
        callbacks = (each for each in self._module.trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint))
        return ModelCheckpoint.CHECKPOINT_NAME_LAST, *(callback.CHECKPOINT_NAME_LAST for callback in callbacks)
