"""`backend=lightning`: the language model as a LightningModule, its Trainer, and the callbacks that report and save."""

import math
from contextlib import closing
from dataclasses import asdict
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.strategies import DDPStrategy, Strategy
from torch import nn

from speed_strategy.checkpoint.integrity import require_intact_together
from speed_strategy.lightning import Monitor, SpeedStrategy, TokenDropping
from speed_strategy.lightning._compat import ddp_options, ignore_sigterm, is_accumulating, logged_metrics, set_root_dir
from speed_strategy.lightning.queries import runtime_of, steps_done
from speed_strategy.ranks import gather_objects
from speed_strategy.recipe.config.hardware import Hardware, speed_options
from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.data.batches import Batch, ValidationBatches
from speed_strategy.recipe.data.loader import Interval, TrainingData
from speed_strategy.recipe.run.optimizer import build_optimizer, set_hyperparameters
from speed_strategy.recipe.run.preemption import Requeueing, Termination
from speed_strategy.recipe.run.progress import RunProgress
from speed_strategy.recipe.run.resume import STOPPED_KEY
from speed_strategy.recipe.run.step import (
    DropoutStream,
    Sums,
    checkpoint_entries,
    gradient_norm,
    has_unused_parameters,
    mark_padding,
)
from speed_strategy.runtime import SyncPoint


class CausalLanguageModel(LightningModule):
    def __init__(self, model: nn.Module, data: TrainingData, recipe: Recipe) -> None:
        super().__init__()
        self.model, self.reference = model, data.objective.reference
        self.data = data
        self.recipe = recipe
        self.stream = DropoutStream(recipe)
        self.sums = Sums(data.objective)
        self.validation: dict[str, float] = {}

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return build_optimizer(self, self.recipe, self.global_step)

    def train_dataloader(self) -> Interval:
        return self.data.interval(self.global_step, self.global_rank, self.trainer.world_size)

    def val_dataloader(self) -> ValidationBatches:
        return self.data.validation(self.global_rank, self.trainer.world_size)

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        """From positions on the host, attention finds where the examples lie without waiting for the GPU."""
        kept = {key: value for key, value in batch.items() if key == "position_ids"}
        moved = {key: value for key, value in batch.items() if key not in kept}
        return super().transfer_batch_to_device(moved, device, dataloader_idx) | kept

    def on_train_epoch_start(self) -> None:
        self.stream.start_epoch(self.global_step, self.global_rank, self.trainer.world_size)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        set_hyperparameters(self.trainer.optimizers[0], self.recipe, self.global_step, self.data.lr_scale)
        if batch_idx % self.trainer.accumulate_grad_batches == 0:
            self.data.begin_step(self.data.step_batches, self.trainer.strategy.root_device)
        mark_padding(self.trainer.callbacks, batch)  # type: ignore[attr-defined]

    def training_step(self, batch: Batch) -> torch.Tensor:
        return self.data.objective.loss(self.model, batch, self.trainer.accumulate_grad_batches)

    def on_validation_epoch_start(self) -> None:
        self.sums.reset()

    def validation_step(self, batch: Batch) -> None:
        self.sums.update(self.data.objective.sums(self.model, batch))

    def on_validation_epoch_end(self) -> None:
        self.validation = self.data.objective.means(self.sums.compute())

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(checkpoint_entries(self.recipe, self.model, self.data))
        checkpoint.update(self.stream.checkpoint_entries(self.global_step, self.trainer.world_size))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.data.resume(checkpoint)
        self.stream.resume(checkpoint)
        # Lightning would count the saved epoch's batches towards the next, which may have another length.
        # So of its loop state, only the step is restored.
        checkpoint.pop("loops", None)
        progress = self.trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress
        progress.optimizer.step.total.completed = checkpoint["global_step"]


def build_strategy(recipe: Recipe) -> Strategy:
    options, timeout = speed_options(recipe), timedelta(seconds=recipe.trainer.timeout_seconds)
    return DDPStrategy(timeout=timeout) if options is None else SpeedStrategy(**options, timeout=timeout)


class LightningBackend:
    def __init__(self, recipe: Recipe, hardware: Hardware) -> None:
        self._recipe = recipe
        self._trainer = Trainer(
            **asdict(hardware),
            strategy=build_strategy(recipe),
            max_steps=recipe.trainer.max_steps or -1,
            accumulate_grad_batches=recipe.trainer.accumulate_grad_batches,
            gradient_clip_val=recipe.trainer.gradient_clip_val or None,
            # Under SLURM, Lightning would resume from any hpc_ckpt_N.ckpt that another job left in the working folder.
            default_root_dir=recipe.output_dir,
            num_sanity_val_steps=0,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
            **self._loop_options(),
        )
        self.is_first = self._trainer.is_global_zero

    def _loop_options(self) -> dict[str, Any]:
        dropping = self._recipe.token_dropping
        return {
            "callbacks": [TokenDropping(**dropping, seed=self._recipe.seed)] if dropping else [],
            "logger": False,
            "max_epochs": -1,
            "reload_dataloaders_every_n_epochs": 1,
            "use_distributed_sampler": False,
        }

    def build_task(self, model: nn.Module, data: TrainingData) -> CausalLanguageModel:
        if self._recipe.trainer.strategy == "ddp":
            ddp_options(self._trainer.strategy)["find_unused_parameters"] = has_unused_parameters(model)
        self._trainer.fit_loop.epoch_loop.max_steps = self._recipe.trainer.last_step
        return CausalLanguageModel(model, data, self._recipe)

    def fit(self, task: LightningModule, progress: RunProgress, *callbacks: Callback, **data: Any) -> None:
        """Start the other ranks and train."""
        monitor = _RunMonitor(every_n_steps=None, peak_flops=self._recipe.trainer.peak_flops)
        self._trainer.num_sanity_val_steps = math.inf if progress.validates_first else 0
        terminator = _Terminator(progress, self._trainer)
        if progress.resumes_from is not None and self._recipe.trainer.strategy == "ddp":
            callbacks = _CheckpointCheck(progress.resumes_from), *callbacks
        self._trainer.callbacks += [monitor, terminator, _Reporter(progress, monitor), *callbacks, _Saver(progress)]  # type: ignore[attr-defined]
        with closing(terminator.termination):
            self._trainer.fit(task, **data, ckpt_path=progress.resumes_from, weights_only=True)


class _RunMonitor(Monitor):
    """Lightning would drop a plain one in favour of one from the module's `configure_callbacks`."""


class _CheckpointCheck(Callback):
    """For DDP, which would load a damaged file."""

    def __init__(self, path: str) -> None:
        self._path = path

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require_intact_together(self._path, trainer.global_rank, partial(gather_objects, trainer.world_size))


class RunCallback(Callback):
    def __reduce__(self) -> Any:
        """A DataLoader's workers may be sent the trainer. They have no part in the run's files and signals."""
        return Callback, ()


class _Terminator(RunCallback):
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


class _Reporter(RunCallback):
    """It must come after the monitor."""

    def __init__(self, progress: RunProgress, monitor: Monitor) -> None:
        self._progress, self._monitor = progress, monitor
        self._losses: list[torch.Tensor] = []
        self._reported = 0
        self._norm: torch.Tensor | None = None

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        if pl_module.automatic_optimization and self._progress.reports(steps_done(trainer) + 1):
            self._norm = gradient_norm(optimizer, runtime_of(trainer))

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
        known, self._norm = {"grad_norm": self._norm, "epoch": _epochs(trainer)}, None
        logged = {name: float(value) for name, value in known.items() if value is not None} | logged
        self._progress.report_steps(reading, float(total / count) if count else None, lr, device, logged)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        metrics = pl_module.validation if isinstance(pl_module, CausalLanguageModel) else _logged(trainer)
        self._progress.report_validation(steps_done(trainer), metrics)
        trainer.should_stop = trainer.should_stop or self._progress.is_out_of_patience


class EpochReporter(RunCallback, Checkpoint):
    """It must come before the saver. Its base class has Lightning call it after the module's `on_train_epoch_end`."""

    def __init__(self, progress: RunProgress) -> None:
        self._progress = progress

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._progress.report_epoch(steps_done(trainer), _logged(trainer))


class _Saver(RunCallback, Checkpoint):
    """Saves once all that belongs to the step is done: its validation, and the end of its epoch."""

    def __init__(self, progress: RunProgress) -> None:
        self._progress = progress
        self._due = self._requeues = self._stopped = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # For what the module's own callbacks write, such as a ModelCheckpoint.
        set_root_dir(trainer, str(self._progress.meet(trainer.world_size).parent))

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
        self._due = self._stopped = (
            self._progress.is_early(steps_done(trainer)) and not self._progress.is_out_of_patience
        )
        self._requeues = False
        self._save_if_due(trainer)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(self._progress.checkpoint_entries(steps_done(trainer), _epochs(trainer)))
        if self._stopped:
            checkpoint[STOPPED_KEY] = True

    def _save_if_due(self, trainer: Trainer) -> None:
        due, self._due = self._due, False
        if due and self._progress.prepare_to_save(steps_done(trainer), trainer.lightning_module):
            paths = self._progress.paths(steps_done(trainer))
            for path in paths:
                if self._requeues and path == paths[-1]:
                    self._requeueing.save_and_requeue(path)
                else:
                    trainer.save_checkpoint(path, weights_only=False)


def ends_step(trainer: Trainer) -> bool:
    return not is_accumulating(trainer)


def _epochs(trainer: Trainer) -> float | None:
    """Those of the user's own loader, if it has a length."""
    loop: Any = trainer.fit_loop
    done, batches = loop.epoch_loop.batch_progress.current.processed, trainer.num_training_batches
    return loop.epoch_progress.total.ready - 1 + done / batches if 0 < batches < math.inf else None


def _on_any_rank(trainer: Trainer, flag: bool) -> bool:
    if isinstance(strategy := trainer.strategy, SpeedStrategy):
        return any(strategy.runtime.agree(SyncPoint.BATCH_END, [flag]))
    # Under DDP, Lightning waits for the GPU before each batch anyway.
    return strategy.reduce_boolean_decision(flag, all=False)


def _logged(trainer: Trainer) -> dict[str, float]:
    return {name: float(value) for name, value in logged_metrics(trainer).items()}
