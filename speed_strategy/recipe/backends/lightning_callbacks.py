"""The callbacks through which a Lightning run reports and saves."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from speed_strategy.lightning import Monitor, SpeedStrategy
from speed_strategy.lightning._compat import ignore_sigterm, is_accumulating, logged_metrics, set_root_dir
from speed_strategy.lightning.queries import steps_done
from speed_strategy.recipe.backends.lightning_task import CausalLanguageModel
from speed_strategy.recipe.run.checkpoints import STOPPED_KEY
from speed_strategy.recipe.run.preemption import Requeueing, Termination
from speed_strategy.recipe.run.progress import RunProgress
from speed_strategy.runtime import SyncPoint


class RunCallback(Callback):
    def __reduce__(self) -> Any:
        """A DataLoader's workers may be sent the trainer. They have no part in the run's files and signals."""
        return Callback, ()


class Terminator(RunCallback):
    """It must come before the reporter and the saver."""

    def __init__(self, progress: RunProgress, trainer: Trainer) -> None:
        self.termination = Termination(progress, partial(_on_any_rank, trainer), trainer.strategy.launcher)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.termination.listen()
        # Lightning is about to put its own handler before that one. It would end the rank unsaved, or under DDP wait
        # in a broadcast that no other rank joins.
        ignore_sigterm(trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if ends_step(trainer):
            self.termination.end_step(steps_done(trainer))

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if self.termination.is_due():
            if isinstance(trainer.strategy, SpeedStrategy):
                trainer.strategy.checkpoints.finish()
            self.termination.leave()


class Reporter(RunCallback):
    """It must come after the monitor."""

    def __init__(self, progress: RunProgress, monitor: Monitor) -> None:
        self._progress, self._monitor = progress, monitor
        self._losses: list[torch.Tensor] = []
        self._reported = 0

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        if outputs and (loss := outputs.get("loss")) is not None:
            # Lightning has divided it by the number of micro-batches.
            self._losses.append(loss.detach().float().mean() * trainer.accumulate_grad_batches)
        if ends_step(trainer) and self._progress.reports(steps_done(trainer)):
            self._report(trainer, _logged(trainer))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The user's own module may stop at any step.
        if self._monitor.latest is not None and self._monitor.latest.step > self._reported:
            self._report(trainer, {})

    def _report(self, trainer: Trainer, logged: dict[str, float]) -> None:
        reading, device = self._monitor.read(), trainer.strategy.root_device
        assert reading is not None
        own = torch.stack(self._losses).tolist() if self._losses else []
        total, count = trainer.strategy.reduce(torch.tensor([sum(own, 0.0), len(own)], device=device), reduce_op="sum")
        self._losses, self._reported = [], reading.step
        lr = next((float(optimizer.param_groups[0]["lr"]) for optimizer in trainer.optimizers), None)
        self._progress.report_steps(reading, float(total / count) if count else None, lr, device, logged)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(pl_module, CausalLanguageModel):
            self._progress.report_perplexity(steps_done(trainer), pl_module.validation_perplexity)
        else:
            self._progress.report_validation(steps_done(trainer), _logged(trainer))


class EpochReporter(RunCallback, Checkpoint):
    """It must come before the saver. Its base class has Lightning call it after the module's `on_train_epoch_end`."""

    def __init__(self, progress: RunProgress) -> None:
        self._progress = progress

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._progress.report_epoch(steps_done(trainer), _logged(trainer))


class Saver(RunCallback, Checkpoint):
    """Saves once all that belongs to the step is done: its validation, and the end of its epoch."""

    def __init__(self, progress: RunProgress) -> None:
        self._progress, self._path = progress, Path()
        self._due = self._requeues = self._stopped = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._path = self._progress.meet(trainer.world_size)
        # For what the module's own callbacks write, such as a ModelCheckpoint.
        set_root_dir(trainer, str(self._path.parent))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._requeueing = Requeueing(trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        step = steps_done(trainer)
        reported = ends_step(trainer) and self._progress.reports(step)
        self._requeues = reported and self._requeueing.is_asked_for()
        self._due = self._requeues or (reported and self._progress.saves(step))
        if not trainer.is_last_batch and not (self._progress.validates(step) and any(trainer.num_val_batches)):
            self._save_if_due(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_last_batch:
            self._save_if_due(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_if_due(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._due = self._stopped = self._progress.is_early(steps_done(trainer))
        self._requeues = False
        self._save_if_due(trainer)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._stopped:
            checkpoint[STOPPED_KEY] = True

    def _save_if_due(self, trainer: Trainer) -> None:
        due, self._due = self._due, False
        if due and self._progress.prepare_to_save(steps_done(trainer), trainer.lightning_module):
            if self._requeues:
                self._requeueing.save_and_requeue(self._path)
            else:
                trainer.save_checkpoint(self._path, weights_only=False)


def ends_step(trainer: Trainer) -> bool:
    return not is_accumulating(trainer)


def _on_any_rank(trainer: Trainer, flag: bool) -> bool:
    if isinstance(strategy := trainer.strategy, SpeedStrategy):
        return any(strategy.runtime.agree(SyncPoint.BATCH_END, [flag]))
    # Under DDP, Lightning waits for the GPU before each batch anyway.
    return strategy.reduce_boolean_decision(flag, all=False)


def _logged(trainer: Trainer) -> dict[str, float]:
    return {name: float(value) for name, value in logged_metrics(trainer).items()}
