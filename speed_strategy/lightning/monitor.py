"""The monitor as a callback."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from speed_strategy.monitor.meter import MonitorOptions
from speed_strategy.monitor.timeline import Phase

from ._compat import pl
from .queries import group_size, runtime_of, steps_done

_DTYPES = {"bf16": torch.bfloat16, "16": torch.float16, "64": torch.float64}


class Monitor(MonitorOptions, pl.Callback):
    """Logs tokens a second, model FLOP utilisation, peak memory, and where a step's time goes."""

    _step = _depth = 0
    _hooks: tuple[RemovableHandle, ...] = ()

    def __getstate__(self) -> dict[str, Any]:
        """A handle would take along all of its optimizer's hooks."""
        return super().__getstate__() | {"_hooks": ()}

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        def log(metrics: dict[str, float], step: int) -> None:
            for logger in trainer.loggers:
                # Lightning logs a step's own metrics under the number of steps before it.
                logger.log_metrics(metrics, step - 1)

        dtype = _DTYPES.get(str(trainer.precision).partition("-")[0], torch.float32)
        ranks = {"world_size": trainer.world_size, "copies": group_size(trainer)}
        self._start(log, model=pl_module, device=trainer.strategy.root_device, dtype=dtype, **ranks)
        self._step = steps_done(trainer)
        if not pl_module.automatic_optimization:  # `training_step` goes on after each optimizer's step.
            self._hooks = (
                *(optimizer.register_step_pre_hook(self._before_step) for optimizer in trainer.optimizers),
                *(optimizer.register_step_post_hook(self._after_step) for optimizer in trainer.optimizers),
            )

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._enter(Phase.DATA)

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._depth = 0
        self._enter(Phase.FORWARD)
        if self._meter:
            self._meter.count(batch)

    def on_before_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: Tensor) -> None:
        self._enter(Phase.BACKWARD)
        if self._meter and trainer.world_size > 1 and runtime_of(trainer) is None:
            self._meter.expect_ddp_wait(loss)

    def on_after_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._enter(Phase.OPTIMIZER if pl_module.automatic_optimization else Phase.FORWARD)

    def on_before_optimizer_step(self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Any) -> None:
        self._enter(Phase.OPTIMIZER)

    def _before_step(self, *_: Any) -> None:
        self._depth += 1

    def _after_step(self, *_: Any) -> None:
        # torch runs the hooks again where an optimizer calls its base class's step.
        self._depth -= 1
        if self._depth == 0:
            self._enter(Phase.FORWARD)

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *args: Any, **kwargs: Any) -> None:
        self._enter(Phase.DATA)
        if self._meter and (step := steps_done(trainer)) != self._step:
            self._step = step
            self._meter.end_step(step)

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._enter(None)

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._enter(Phase.DATA)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._enter(None)

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """The state has been gathered by now, and no hook follows the write. So one fetch of a batch goes untimed."""
        if self._meter:
            self._meter.stop_since_batch()

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.read()
        self._stop()

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self._stop()

    def _stop(self) -> None:
        super()._stop()
        for hook in self._hooks:
            hook.remove()
        self._hooks = ()
