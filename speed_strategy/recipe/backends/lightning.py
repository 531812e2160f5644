"""`backend=lightning`."""

from contextlib import closing
from dataclasses import asdict
from datetime import timedelta
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, Strategy
from torch import nn

from speed_strategy.checkpoint.builder import gather_objects
from speed_strategy.checkpoint.integrity import require_intact_together
from speed_strategy.lightning import Monitor, SpeedStrategy, TokenDropping
from speed_strategy.lightning._compat import ddp_options
from speed_strategy.recipe.backends.lightning_callbacks import Reporter, Saver, Terminator
from speed_strategy.recipe.backends.lightning_task import CausalLanguageModel
from speed_strategy.recipe.config.hardware import Hardware, speed_options
from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.data.loader import TrainingData
from speed_strategy.recipe.run.progress import RunProgress
from speed_strategy.recipe.run.step import has_unused_parameters


def build_strategy(recipe: Recipe) -> Strategy:
    options, timeout = speed_options(recipe), timedelta(seconds=recipe.trainer.timeout_seconds)
    return DDPStrategy(timeout=timeout) if options is None else SpeedStrategy(**options, timeout=timeout)


class _RunMonitor(Monitor):
    """Lightning would drop a plain one in favour of one from the module's `configure_callbacks`."""


class _CheckpointCheck(Callback):
    """For DDP, which would load a damaged file."""

    def __init__(self, path: str) -> None:
        self._path = path

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require_intact_together(self._path, trainer.global_rank, partial(gather_objects, trainer.world_size))


class LightningBackend:
    def __init__(self, recipe: Recipe, hardware: Hardware) -> None:
        self._recipe = recipe
        self._trainer = Trainer(
            **asdict(hardware),
            strategy=build_strategy(recipe),
            max_steps=recipe.trainer.max_steps,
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
            "reload_dataloaders_every_n_epochs": 1,
            "use_distributed_sampler": False,
        }

    def build_task(self, model: nn.Module, data: TrainingData) -> CausalLanguageModel:
        if self._recipe.trainer.strategy == "ddp":
            ddp_options(self._trainer.strategy)["find_unused_parameters"] = has_unused_parameters(model)
        return CausalLanguageModel(model, data, self._recipe)

    def fit(self, task: LightningModule, progress: RunProgress, *callbacks: Callback, **data: Any) -> None:
        """Start the other ranks and train."""
        monitor = _RunMonitor(every_n_steps=None, peak_flops=self._recipe.trainer.peak_flops)
        terminator = Terminator(progress, self._trainer)
        if progress.resumes_from is not None and self._recipe.trainer.strategy == "ddp":
            callbacks = _CheckpointCheck(progress.resumes_from), *callbacks
        self._trainer.callbacks += [monitor, terminator, Reporter(progress, monitor), *callbacks, Saver(progress)]  # type: ignore[attr-defined]
        with closing(terminator.termination):
            self._trainer.fit(task, **data, ckpt_path=progress.resumes_from, weights_only=True)
