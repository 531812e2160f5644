"""`backend=composer`: the language model as a ComposerModel, its Trainer, and the callbacks that step and report."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing
from datetime import timedelta
from functools import partial
from statistics import fmean
from typing import Any

import torch
from composer import Trainer
from composer.core import Algorithm, Callback, DataSpec, Evaluator, Event, State
from composer.loggers import Logger
from composer.models import HuggingFaceModel
from composer.utils import dist
from lightning.fabric import Fabric
from torch import Tensor, nn

from speed_strategy import fabric
from speed_strategy.composer import Monitor, Speed, refusals
from speed_strategy.overrides import overriding
from speed_strategy.recipe.backends.composer_algorithms import build_algorithms, check_length_warmup, has_one_shape
from speed_strategy.recipe.backends.composer_checkpoints import LeftOut, Saver, epochs_done, resume
from speed_strategy.recipe.config.hardware import Hardware, group_size, speed_options
from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.data.batches import Batch, filled
from speed_strategy.recipe.data.loader import Interval, TrainingData
from speed_strategy.recipe.errors import blame
from speed_strategy.recipe.run.optimizer import build_optimizer, set_hyperparameters
from speed_strategy.recipe.run.preemption import Termination
from speed_strategy.recipe.run.progress import RunProgress
from speed_strategy.recipe.run.step import (
    DropoutStream,
    Sums,
    checkpoint_entries,
    gradient_norm,
    has_unused_parameters,
    mark_padding,
)

# SAM runs each step again at other weights, and Composer adds up the losses of both passes.
_SECOND_PASS = "second_pass"
_PRECISIONS = {"32-true": "fp32", "bf16-mixed": "amp_bf16", "16-mixed": "amp_fp16"}


class ComposerLanguageModel(HuggingFaceModel):
    def __init__(self, model: nn.Module, data: TrainingData) -> None:
        # A module of the user's own needs no transformers.
        from speed_strategy.recipe.model.attention import without_hub_kernels

        with without_hub_kernels():  # Composer imports every family of models.
            super().__init__(model, eval_metrics=[Sums(data.objective)])
        self.data, self.reference = data, data.objective.reference
        # What Composer divides this micro-batch's loss by, and how often it has run the current step.
        self.parts, self.passes = 1.0, 0

    def forward(self, batch: Batch) -> Tensor:
        return self.data.objective.loss(self.model, batch, self.parts)

    def loss(self, loss: Tensor, batch: Batch) -> Tensor | dict[str, Tensor]:
        return {"total": loss, _SECOND_PASS: loss.detach()} if self.passes else loss

    def eval_forward(self, batch: Batch, outputs: Any = None) -> Tensor:
        return self.data.objective.sums(self.model, batch)

    def update_metric(self, batch: Batch, outputs: Tensor, metric: Sums) -> None:
        metric.update(outputs)


class _StepBatches:
    """This epoch's batches. Composer takes all the micro-batches of a step as one, and cuts that up again.

    Where they may differ in shape, a batch is a list of them. Otherwise it is a dict, as Composer's algorithms expect.
    """

    def __init__(self, recipe: Recipe, data: TrainingData) -> None:
        self.micro_batches: Interval | None = None
        self._per_step, self._rows = recipe.trainer.accumulate_grad_batches, recipe.data.batch_size
        # An epoch's last step is short, and only an algorithm is worth the padding that would fill it.
        is_full = recipe.trainer.max_epochs is None or bool(recipe.algorithms)
        self._joins = is_full and has_one_shape(recipe) and not data.layout.by_length
        self._width = recipe.data.sequence_length
        self.batch_size = self._rows * self._per_step

    def __len__(self) -> int:
        return 0 if self.micro_batches is None else len(self.micro_batches) // self._per_step

    def __iter__(self) -> Iterator[Batch | list[Batch]]:
        for parts in zip(*[iter(self.micro_batches or ())] * self._per_step, strict=True):
            if self._joins:
                full = [filled(part, self._rows, self._width) for part in parts]
                yield {key: torch.cat([part[key] for part in full]) for key in full[0]}
            else:
                yield list(parts)

    def spec(self) -> DataSpec:
        return DataSpec(
            self,
            split_batch=None if self._joins else lambda batch, size: batch,
            get_num_samples_in_batch=self.count_samples,
            get_num_tokens_in_batch=lambda batch: sum(int(part["attention_mask"].sum()) for part in _parts(batch)),
        )

    def count_samples(self, batch: Batch | list[Batch]) -> int:
        """Composer weighs a micro-batch by this, over its mean for a step among the ranks. So all ranks must agree."""
        return sum(len(part["input_ids"]) if self._joins else self._rows for part in _parts(batch))


def _parts(batch: Batch | list[Batch]) -> list[Batch]:
    return batch if isinstance(batch, list) else [batch]


class _RecipeSteps(Callback):
    def __init__(
        self, recipe: Recipe, task: ComposerLanguageModel, batches: _StepBatches, progress: RunProgress
    ) -> None:
        self._recipe, self._task, self._batches, self._progress = recipe, task, batches, progress
        self._data, self._samples = task.data, 0
        self.first_validation: Callable[[], None] | None = None
        self.stream = DropoutStream(recipe)

    def epoch_start(self, state: State, logger: Logger) -> None:
        step = int(state.timestamp.batch)
        # Within the fit, the engine has the model already.
        if (validate := self.first_validation) is not None:
            self.first_validation = None
            validate()
        self._batches.micro_batches = self._data.interval(step, dist.get_global_rank(), dist.get_world_size())
        state.dataloader_len = len(self._batches)
        self.stream.start_epoch(step, dist.get_global_rank(), dist.get_world_size())

    def batch_start(self, state: State, logger: Logger) -> None:
        step = int(state.timestamp.batch)
        set_hyperparameters(state.optimizers[0], self._recipe, step, self._data.lr_scale)
        # By now Composer's SeqLengthWarmup has cut the batch.
        self._data.begin_step(_parts(state.batch), state.device.tensor_to_device(torch.empty(0)).device)
        self._samples, self._task.passes = self._batches.count_samples(state.batch), 0

    def before_forward(self, state: State, logger: Logger) -> None:
        self._task.parts = self._samples / self._batches.count_samples(state.batch)
        mark_padding(state.algorithms, state.batch)

    def after_train_batch(self, state: State, logger: Logger) -> None:
        self._task.passes += 1

    def eval_end(self, state: State, logger: Logger) -> None:
        report_validation(state, self._progress, self._data.objective.means(state.eval_metric_values["Sums"]))


def report_validation(state: State, progress: RunProgress, metrics: dict[str, float]) -> None:
    progress.report_validation(int(state.timestamp.batch), metrics)
    if progress.is_out_of_patience:
        state.stop_training()


class ComposerBackend:
    def __init__(self, recipe: Recipe, hardware: Hardware) -> None:
        _silence_composer()
        self._recipe, self._hardware = recipe, hardware
        self._algorithms = build_algorithms(recipe)
        self._timeout = timedelta(seconds=recipe.trainer.timeout_seconds)
        self._speed: Speed | None = None
        self._save_frozen = True
        if (options := speed_options(recipe)) is not None:
            # A recipe writes its checkpoints itself.
            self._save_frozen = options.pop("save_frozen", True)
            self._speed = Speed(**options, timeout=self._timeout)
            self._algorithms.append(self._speed)
            precision = _PRECISIONS[hardware.precision]
            refusals.check_run(self._speed.config, self._algorithms, precision, hardware.accelerator, hardware.ranks)
        # Composer's launcher is a command of its own. Fabric's starts the other ranks from this one, as Lightning does.
        strategy = fabric.SpeedStrategy(timeout=self._timeout, sequence_parallel=group_size(recipe))
        self._launcher = Fabric(
            accelerator=hardware.accelerator,
            devices=hardware.devices,
            num_nodes=hardware.num_nodes,
            strategy=strategy if hardware.ranks > 1 else "auto",
        )
        self.is_first = self._launcher.is_global_zero

    def build_task(self, model: nn.Module, data: TrainingData) -> ComposerLanguageModel:
        check_length_warmup(self._algorithms, data)
        if self._speed is None and has_unused_parameters(model):
            self._algorithms.append(_FindUnused())
        make = partial(ComposerLanguageModel, model, data)
        # Or the Trainer would move the full model to the device.
        return self._speed.build(make) if self._speed and self._speed.config.stage in (3, "auto") else make()

    def fit(self, task: Any, progress: RunProgress) -> None:
        """Start the other ranks and train."""

        def is_saved(state: State, event: Event) -> bool:
            step = int(state.timestamp.batch)
            after = Event.EPOCH_CHECKPOINT if progress.validates(step) else Event.BATCH_CHECKPOINT
            return event == after and progress.saves(step)

        def entries(step: int) -> dict[str, Any]:
            random = steps.stream.checkpoint_entries(step, launcher.world_size)
            return checkpoint_entries(recipe, task.model, task.data) | random

        recipe, launcher = self._recipe, self._launcher
        self._launch()
        batches, optimizer = _StepBatches(recipe, task.data), build_optimizer(task, recipe, step=0)
        steps = _RecipeSteps(recipe, task, batches, progress)
        held_out = task.data.validation(launcher.global_rank, launcher.world_size)
        # Composer would cut a batch that has more rows than data.batch_size, and so part DPO's pairs.
        validation = DataSpec(held_out, split_batch=lambda batch, size: [batch])
        frozen = LeftOut(task, self._save_frozen)
        trainer = self._make_trainer(
            progress,
            [steps, Saver(progress, is_saved, entries, optimizer, frozen)],
            model=task,
            optimizers=optimizer,
            train_dataloader=batches.spec(),
            eval_dataloader=Evaluator(
                label="validation", dataloader=validation, eval_interval=lambda _, event: event == Event.EPOCH_END
            ),
            device_train_microbatch_size=recipe.data.batch_size,
        )
        with closing(trainer):
            if progress.resumes_from is not None:
                # Composer looks for every parameter in the checkpoint, which has none of the objective's second model.
                with overriding(task, _modules={"model": task.model}):
                    checkpoint = resume(trainer, optimizer, progress.resumes_from, frozen)
                task.data.resume(checkpoint)
                steps.stream.resume(checkpoint)
                del checkpoint  # Or it would stay in memory for the whole fit.
                # The rest of an interrupted epoch is loaded as one of its own.
                state = trainer.state
                state.timestamp = state.timestamp.copy(batch_in_epoch=0, sample_in_epoch=0, token_in_epoch=0)
            steps.first_validation = trainer.eval if progress.validates_first else None
            trainer.fit()

    def _make_trainer(self, progress: RunProgress, callbacks: list[Callback], **task: Any) -> Trainer:
        recipe = self._recipe
        monitor = Monitor(every_n_steps=None, peak_flops=recipe.trainer.peak_flops)
        norm = _GradientNorm(progress)
        with blame("Composer cannot train the model with these algorithms", "Correct the algorithms list."):
            return Trainer(
                **task,
                algorithms=[*self._algorithms, monitor, norm],
                callbacks=[_Terminator(progress, self._launcher), _Reporter(progress, monitor, norm), *callbacks],
                max_duration=f"{recipe.trainer.last_step}ba",
                device="gpu" if self._hardware.accelerator == "cuda" else "cpu",
                precision=_PRECISIONS[self._hardware.precision],
                dist_timeout=recipe.trainer.timeout_seconds,
                # Composer adds the rank to it.
                seed=recipe.seed % 2**31,
                run_name="recipe",
                spin_dataloaders=False,
                progress_bar=False,
            )

    def _launch(self) -> None:
        launcher = self._launcher
        if launcher.world_size > 1:
            launcher.launch()
            os.environ.update(
                RANK=str(launcher.global_rank),
                LOCAL_RANK=str(launcher.local_rank),
                NODE_RANK=str(launcher.node_rank),
                WORLD_SIZE=str(launcher.world_size),
                LOCAL_WORLD_SIZE=str(self._hardware.devices),
            )


class _FindUnused(Algorithm):
    """Composer takes this option of DDP only from an algorithm."""

    find_unused_parameters = True

    def match(self, event: Event, state: State) -> bool:
        return False

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        pass


class _GradientNorm(Algorithm):
    """It must follow the algorithm that clips, since Composer runs them last to first after a batch."""

    def __init__(self, progress: RunProgress) -> None:
        self._progress = progress
        self.latest: Tensor | None = None

    def __repr__(self) -> str:
        return "GradientNorm()"

    def match(self, event: Event, state: State) -> bool:
        # Under SAM, the first pass is the one at the step's own weights.
        is_due = event == Event.AFTER_TRAIN_BATCH and self.latest is None
        return is_due and self._progress.reports(int(state.timestamp.batch) + 1)

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        self.latest = gradient_norm(state.optimizers[0], getattr(state, "runtime", None))


class _Terminator(Callback):
    """It must come before the reporter."""

    def __init__(self, progress: RunProgress, launcher: Fabric) -> None:
        self._termination = Termination(progress, partial(_on_any_rank, launcher.device), launcher.strategy.launcher)

    def fit_start(self, state: State, logger: Logger) -> None:
        self._termination.listen()

    def batch_end(self, state: State, logger: Logger) -> None:
        self._termination.end_step(int(state.timestamp.batch))

    def after_dataloader(self, state: State, logger: Logger) -> None:
        if self._termination.is_due():
            self._termination.leave()

    def close(self, state: State, logger: Logger) -> None:
        self._termination.close()


def _on_any_rank(device: torch.device, flag: bool) -> bool:
    """A GPU has nothing left to do here: Composer has just read the step's loss from it."""
    flags = torch.tensor(int(flag), device=device)
    dist.all_reduce(flags, "MAX")
    return bool(flags)


class _Reporter(Callback):
    def __init__(self, progress: RunProgress, monitor: Monitor, norm: _GradientNorm) -> None:
        self._progress, self._monitor, self._norm = progress, monitor, norm
        self._losses: list[dict[str, float]] = []

    def batch_end(self, state: State, logger: Logger) -> None:
        losses = dict(state.total_loss_dict)
        losses["loss/train/total"] -= losses.pop(f"loss/train/{_SECOND_PASS}", 0.0)
        self._losses.append(losses)
        if not self._progress.reports(int(state.timestamp.batch)):
            return
        reading, device = self._monitor.read(), state.device.tensor_to_device(torch.empty(0)).device
        assert reading is not None
        means = {name: fmean(step[name] for step in self._losses if name in step) for name in self._losses[-1]}
        self._losses = []
        loss, lr = means.pop("loss/train/total"), state.optimizers[0].param_groups[0]["lr"]
        known, self._norm.latest = {"grad_norm": self._norm.latest, "epoch": epochs_done(state)}, None
        means |= {name: float(value) for name, value in known.items() if value is not None}
        self._progress.report_steps(reading, loss, lr, device, means)


def _silence_composer() -> None:
    """Drop advice on code that the user of a recipe didn't write and can't change."""
    logging.getLogger("composer.models").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", message=".*(GradScaler|has known issues|Cannot split tensor)")
