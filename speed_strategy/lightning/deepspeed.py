"""Applies a DeepSpeed config to the Trainer. What the Trainer leaves at its default, the config may set."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from speed_strategy._logging import notice
from speed_strategy.deepspeed_config import Translation
from speed_strategy.deepspeed_config.scheduler import ConfigScheduler
from speed_strategy.overrides import overriding

from ._compat import parse_optimizers, pl
from .data_callbacks import Curriculum, SequenceLengthWarmup
from .queries import group_size
from .token_dropping import TokenDropping

is_overridden = pl.utilities.model_helpers.is_overridden


class TrainerSettings:
    def __init__(self, config: Translation) -> None:
        self.config = config
        self._callbacks: list[pl.Callback] = []

    def before_checks(self, module: pl.LightningModule) -> None:
        """Lightning is about to insist on `configure_optimizers`."""
        if self.config.optimizer is not None and not is_overridden("configure_optimizers", module):
            vars(module)["configure_optimizers"] = _no_optimizer

    def before_run(self, trainer: pl.Trainer, world_size: int) -> None:
        config, module = self.config, trainer.lightning_module
        if vars(module).get("configure_optimizers") is _no_optimizer:
            del module.configure_optimizers
        if trainer.state.fn != pl.trainer.states.TrainerFn.FITTING:
            return
        if module.automatic_optimization:
            self._set_accumulation(trainer, world_size)
            self._set_clipping(trainer)
        else:
            config.batches.check_accumulation(1, world_size, "manual optimization leaves accumulating to your code")
            config.check_clipping(0, "manual optimization leaves clipping to your code")
        if not trainer.gradient_clip_val:
            config.note_if_unclipped()

        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        others = [each for each in callbacks if not any(each is ours for ours in self._callbacks)]
        built = config.build_techniques(
            (Curriculum, SequenceLengthWarmup, TokenDropping), others, "Trainer(callbacks=)"
        )
        if config.scheduler is not None and not module.automatic_optimization:
            built.append(_SchedulerWatch())
        # A second fit goes on with the same ones, which have counted the steps.
        self._callbacks = self._callbacks or built
        callbacks[:] = [*self._callbacks, *others]

    def _set_accumulation(self, trainer: pl.Trainer, world_size: int) -> None:
        batches = self.config.batches
        accumulation = batches.implied(world_size)[1]
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if any(isinstance(each, pl.callbacks.GradientAccumulationScheduler) for each in callbacks):
            described = "the Trainer has a GradientAccumulationScheduler"
            batches.check_accumulation(None, world_size, described)
            batches.check_total(None, described)
        if trainer.accumulate_grad_batches == 1 and accumulation not in (None, 1):
            self._set(trainer, "accumulate_grad_batches", accumulation)
        described = f"the Trainer has accumulate_grad_batches={trainer.accumulate_grad_batches}"
        batches.check_accumulation(trainer.accumulate_grad_batches, world_size, described)

    def _set_clipping(self, trainer: pl.Trainer) -> None:
        config = self.config
        if trainer.gradient_clip_val is None and config.clipping:
            self._set(trainer, "gradient_clip_val", config.clipping)
        norm = trainer.gradient_clip_val or 0
        config.check_clipping(norm, f"the Trainer has gradient_clip_val={norm}")
        if norm and trainer.gradient_clip_algorithm == pl.utilities.GradClipAlgorithmType.VALUE:
            config.check_clipping(None, 'it is a norm and the Trainer has gradient_clip_algorithm="value"')
        if config.clipping and is_overridden("configure_gradient_clipping", trainer.lightning_module):
            label = config.source.label("gradient_clipping")
            config.source.notes.append(f"{label} is passed to your configure_gradient_clipping, which has to apply it")

    def _set(self, trainer: pl.Trainer, name: str, value: object) -> None:
        """It is reported, since a default that the user has named looks like no choice."""
        setattr(trainer, name, value)
        self.config.source.notes.append(f"{name}={value}, from {self.config.source.name}")

    def at_train_start(self, trainer: pl.Trainer) -> None:
        for each in trainer.lr_scheduler_configs:
            # A checkpoint may have no scheduler's state, as one that was imported from DeepSpeed.
            if isinstance(each.scheduler, ConfigScheduler) and not each.scheduler.last_epoch:
                each.scheduler.move_to(trainer.global_step)
        self._check_loader(trainer)

    def _check_loader(self, trainer: pl.Trainer) -> None:
        loader = getattr(trainer.train_dataloader, "original", trainer.train_dataloader)
        if not isinstance(size := getattr(getattr(loader, "batch_sampler", None), "batch_size", None), int):
            if self.config.batches.total or self.config.batches.micro:
                notice(f"your DataLoader has no batch_size, so the one in {self.config.source.name} goes unchecked")
            return
        described = f"the DataLoader has batch_size={size}"
        self.config.batches.check_micro_batch(size, described)
        accumulation, ranks = trainer.accumulate_grad_batches, trainer.world_size // group_size(trainer)
        described += f", with accumulate_grad_batches={accumulation} on {ranks} ranks"
        self.config.batches.check_total(size * accumulation * ranks, described)

    @contextmanager
    def configuring_optimizers(self, module: pl.LightningModule) -> Iterator[None]:
        if self.config.optimizer is None and self.config.scheduler is None:
            yield
            return
        own = module.configure_optimizers if is_overridden("configure_optimizers", module) else _no_optimizer
        with overriding(module, configure_optimizers=partial(self._optimizers, module, own)):
            yield

    def _optimizers(self, module: pl.LightningModule, own: Callable[[], Any]) -> Any:
        config, returned = self.config, own()
        if returned is None:
            if config.optimizer is None:
                return None
            returned = config.optimizer.build(module)
        optimizers, schedulers, _ = parse_optimizers(returned)
        if len(optimizers) != 1:
            raise ValueError(
                f"The sections optimizer and scheduler in {config.source.name} describe one optimizer, but "
                f"configure_optimizers returns {len(optimizers)}. Remove the sections."
            )
        if config.optimizer is not None:
            config.optimizer.check(optimizers[0], "the optimizer from configure_optimizers")
        if config.scheduler is None:
            return returned
        if schedulers:
            config.scheduler.give_way_to("configure_optimizers")
            return returned
        schedule = config.scheduler.schedule(lambda: module.trainer.estimated_stepping_batches)
        scheduler = ConfigScheduler(optimizers[0], schedule)
        stepped = {"scheduler": scheduler, "interval": "step"} if module.automatic_optimization else scheduler
        return optimizers, [stepped]


class _SchedulerWatch(pl.Callback):
    """Under manual optimization only the user's code steps a scheduler, and a warm-up starts from a rate of 0."""

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._start = trainer.global_step

    def on_train_batch_start(self, trainer: pl.Trainer, *_: Any) -> None:  # type: ignore[override]
        # Torch counts a scheduler's construction as a step.
        if trainer.global_step > self._start + 1 and any(
            isinstance(each.scheduler, ConfigScheduler) and each.scheduler._step_count == 1
            for each in trainer.lr_scheduler_configs
        ):
            raise RuntimeError(
                "The DeepSpeed config has a scheduler, but manual optimization leaves stepping it to your code, which "
                "hasn't. Call self.lr_schedulers().step() after each optimizer step, or remove the section."
            )


def _no_optimizer() -> None:
    return None
