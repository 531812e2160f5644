"""`ShardedEMA` for Lightning. Its checkpoints are laid out as those of Lightning's `WeightAveraging`."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from speed_strategy.overrides import overriding
from speed_strategy.runtime import AVERAGE, TRAINING, Average, EMAOptions

from ._compat import pl
from .checkpoints import CheckpointingStrategy
from .queries import runtime_of


class ShardedEMA(EMAOptions, pl.Callback):
    """Validates, saves and ends a fit with a moving average of the weights, of which each rank keeps its shard."""

    # These last for one fit.
    _average: Average | None = None
    _changes: ExitStack | None = None
    _resumed: dict[str, Any] | None = None
    _steps_seen = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(("_average", "_changes", "_resumed"))

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        strategy, self._resumed = trainer.strategy, None
        reachable = isinstance(strategy, pl.strategies.DDPStrategy | pl.strategies.SingleDeviceStrategy)
        if not reachable or isinstance(strategy, pl.strategies.DeepSpeedStrategy):
            raise ValueError(
                f"ShardedEMA can't reach the weights that {type(strategy).__name__} holds. Use a speed strategy, "
                "DDP or one device."
            )

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._average, self._changes = self._new_average(pl_module, partial(runtime_of, trainer)), ExitStack()
        # Callbacks don't hear of a checkpoint that has only weights.
        averaged = partial(self._averaged_state, trainer)
        self._changes.enter_context(overriding(trainer.strategy, lightning_module_state_dict=averaged))
        self._resume(trainer)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._steps_seen = trainer.global_step

    def on_before_optimizer_step(self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Any) -> None:
        if self._average is not None and self._average.count:
            self._average.admit()

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # Each optimizer counts a step, so a batch may have several.
        steps, self._steps_seen = range(self._steps_seen, trainer.global_step), trainer.global_step
        if self._average is not None and any(map(self._is_due, steps)):
            self._average.update(self.decay)

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._put_in_model(AVERAGE)

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._put_in_model(TRAINING)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._put_in_model(AVERAGE)

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._end()

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        # ModelCheckpoint may be about to save, and the next fit or save must not find this one's average.
        if self._changes is not None:
            self._changes.enter_context(overriding(trainer.strategy, teardown=partial(self._tear_down, trainer)))

    def _tear_down(self, trainer: pl.Trainer) -> None:
        self._end()
        trainer.strategy.teardown()

    def _end(self) -> None:
        changes, self._changes, self._average, self._resumed = self._changes, None, None, None
        if changes is not None:
            changes.close()

    def _put_in_model(self, role: str) -> None:
        if self._average is not None:
            self._average.put_in_model(role)

    # Checkpoints

    def _averaged_state(self, trainer: pl.Trainer) -> dict[str, Any]:
        if isinstance(trainer.strategy, CheckpointingStrategy):
            trainer.strategy.begin_checkpoint()
        return self._state(trainer, AVERAGE)

    def _state(self, trainer: pl.Trainer, role: str) -> dict[str, Any]:
        assert self._average is not None
        if self._average.count:
            self._average.follow()
        if isinstance(trainer.strategy, CheckpointingStrategy):
            return trainer.strategy.model_state(partial(self._average.showing, role))
        with self._average.showing(role, None):
            return type(trainer.strategy).lightning_module_state_dict(trainer.strategy)

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._average is not None and self._average.count:
            checkpoint["current_model_state"] = self._state(trainer, TRAINING)
            checkpoint["averaging_state"] = {"n_averaged": torch.tensor(self._average.count)}
            checkpoint["averaged_names"] = self._average.names

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._resumed = checkpoint if trainer.state.fn == pl.trainer.states.TrainerFn.FITTING else None
        if self._average is not None:  # The Tuner loads into a fit that has started.
            self._resume(trainer)

    def _resume(self, trainer: pl.Trainer) -> None:
        """Lightning has loaded the averages into the model."""
        checkpoint, self._resumed = self._resumed, None
        if checkpoint is None:
            return
        module = trainer.lightning_module
        average = self._average = self._new_average(module, partial(runtime_of, trainer))
        if "current_model_state" not in checkpoint or "averaging_state" not in checkpoint:
            return
        if count := int(checkpoint["averaging_state"]["n_averaged"]):
            saved, names = checkpoint["state_dict"], checkpoint.get("averaged_names", [])
            # The file has more bits than a 16-bit model, but a hook may have renamed its keys.
            exact = {name: saved[name] for name in names if name in saved}
            average.load_state_dict({"count": count, "in_model": TRAINING, AVERAGE: exact, TRAINING: {}})
            average.follow()
            average.admit(names)
        # The averages had the same keys, and have passed that check.
        if isinstance(trainer.strategy, CheckpointingStrategy):
            trainer.strategy.checkpoints.load_model(module, checkpoint["current_model_state"], False, together=True)
        else:
            module.load_state_dict(checkpoint["current_model_state"], strict=False)
