"""`backend=lightning` for the user's own LightningModule."""

import warnings
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from speed_strategy._compat import tree_leaves
from speed_strategy.fabric._compat import add_worker_seeding
from speed_strategy.lightning._compat import data_fetcher
from speed_strategy.lightning.queries import group_size, steps_done
from speed_strategy.overrides import override
from speed_strategy.recipe.backends.lightning import EpochReporter, LightningBackend, RunCallback, ends_step
from speed_strategy.recipe.config.resolved import resolved_values
from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.data.replay import Replayable
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.run.optimizer import build_optimizer, set_hyperparameters
from speed_strategy.recipe.run.own_module import no_data, wrong_kind
from speed_strategy.recipe.run.progress import RunProgress
from speed_strategy.recipe.run.resume import STEP_KEY

_NEVER = 2**62


class _NoLogger(DummyLogger):
    """Modules and callbacks take it for granted that there is one. The run's loggers get the rows of metrics.csv."""

    def __init__(self, backend: LightningBackend) -> None:
        super().__init__()
        self._backend = backend

    @property
    def save_dir(self) -> str:
        return self._backend._trainer.default_root_dir


class OwnLightningBackend(LightningBackend):
    def _loop_options(self) -> dict[str, Any]:
        epochs = self._recipe.trainer.max_epochs or -1
        loops = {"val_check_interval": _NEVER, "check_val_every_n_epoch": None, "max_epochs": epochs}
        return loops | {"logger": _NoLogger(self), "log_every_n_steps": 0}

    def accept(self, module: Any, datamodule: Any) -> None:
        recipe, self._datamodule = self._recipe, datamodule
        if not isinstance(module, LightningModule):
            raise wrong_kind("module", module, "LightningModule")
        if not isinstance(datamodule, LightningDataModule | None):
            raise wrong_kind("datamodule", datamodule, "LightningDataModule")
        if not any(is_overridden("train_dataloader", owner) for owner in (module, datamodule)):
            raise no_data()
        if is_overridden("configure_optimizers", module):
            for key in ("optimizer", "scheduler"):
                if (section := getattr(recipe, key)) != type(section)():
                    raise RecipeError(
                        f"The {key} section would have no effect, since the module has configure_optimizers. "
                        f"Add {key}=null, and pass its options in module.init_args."
                    )
        if not module.automatic_optimization:
            if recipe.trainer.gradient_clip_val or recipe.trainer.accumulate_grad_batches > 1:
                raise RecipeError(
                    "Under manual optimization Lightning neither clips nor accumulates. "
                    "Add trainer.gradient_clip_val=null, and leave trainer.accumulate_grad_batches at 1."
                )
            self._trainer.fit_loop.epoch_loop.max_steps = -1  # It would count each optimizer's updates.

    def fit(self, task: LightningModule, progress: RunProgress, *callbacks: Callback, **data: Any) -> None:
        warnings.filterwarnings("ignore", message="You're resuming from a checkpoint that ended before the epoch")
        if schedules := not is_overridden("configure_optimizers", task):
            override(task, configure_optimizers=lambda: build_optimizer(task, self._recipe, step=0))
        ours = _OwnSteps(self._recipe, progress, schedules), EpochReporter(progress)
        super().fit(task, progress, *ours, *callbacks, datamodule=self._datamodule)


class _OwnSteps(RunCallback):
    """The module keeps its own epochs. Steps decide when it is validated, and when it has finished."""

    def __init__(self, recipe: Recipe, progress: RunProgress, schedules: bool) -> None:
        """If it `schedules`, the optimizer is the recipe's."""
        self._recipe, self._progress, self._schedules = recipe, progress, schedules

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        override(trainer.strategy, process_dataloader=partial(self._replayable, trainer))

    def _replayable(self, trainer: Trainer, loader: Any) -> Any:
        if not trainer.training:
            return loader
        add_worker_seeding(loader, replica := trainer.global_rank // group_size(trainer))
        return Replayable(loader, self._recipe.seed, replica, partial(_place, trainer))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not isinstance(trainer.train_dataloader, Replayable):
            raise RecipeError("train_dataloader gives several loaders, and a recipe takes one. Join their datasets.")
        sizes = trainer.num_training_batches, trainer.accumulate_grad_batches
        self._progress.begin_own_module(_place(trainer), *sizes, validates=trainer.enable_validation)
        # Lightning fetches ahead from a loader without a length, and may have done so before it loaded the checkpoint.
        iter(data_fetcher(trainer))

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if self._schedules:
            set_hyperparameters(trainer.optimizers[0], self._recipe, steps_done(trainer))

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        step, stepped = steps_done(trainer), ends_step(trainer)
        # ReduceLROnPlateau needs a fresh figure at the end of each epoch.
        plateau = trainer.is_last_batch and any(each.reduce_on_plateau for each in trainer.lr_scheduler_configs)
        trainer.val_check_batch = 1 if stepped and (plateau or self._progress.validates(step)) else _NEVER
        trainer.should_stop = trainer.should_stop or step >= self._recipe.trainer.last_step

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint.update({"recipe": resolved_values(self._recipe), STEP_KEY: steps_done(trainer)})
        # With any other object in it, the checkpoint would load only by running code. The recipe has the arguments.
        for key in checkpoint.keys() & {"hyper_parameters", "datamodule_hyper_parameters"}:
            checkpoint[key] = {name: value for name, value in checkpoint[key].items() if _is_plain(value)}
        loop = checkpoint["loops"]["fit_loop"]
        batches, epochs = loop["epoch_loop.batch_progress"], loop["epoch_progress"]
        if epochs["total"]["processed"] == epochs["total"]["ready"]:
            # From the end of an epoch, Lightning would go back into that epoch. This is the start of the next.
            batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)
            for counts in (epochs["total"], epochs["current"]):
                counts["completed"] = counts["processed"]


def _place(trainer: Trainer) -> tuple[int, int]:
    loop: Any = trainer.fit_loop
    return loop.epoch_progress.current.processed, loop.epoch_loop.batch_progress.current.processed


def _is_plain(value: Any) -> bool:
    return all(type(leaf) in (type(None), bool, int, float, str, Tensor) for leaf in tree_leaves(value))
