"""`backend=composer` for the user's own ComposerModel."""

import math
import warnings
from contextlib import closing
from typing import Any

from composer import ComposerModel
from composer.core import Callback, Evaluator, Event, State
from composer.loggers import Logger
from lightning.fabric.utilities.data import sized_len
from torch.utils.data import DataLoader

from speed_strategy.fabric._compat import bare_loader
from speed_strategy.recipe.backends.composer import ComposerBackend, report_validation
from speed_strategy.recipe.backends.composer_checkpoints import LeftOut, Saver, resume
from speed_strategy.recipe.config.hardware import group_size
from speed_strategy.recipe.config.resolved import resolved_values
from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.data.replay import Replayable
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.run.optimizer import build_optimizer, set_hyperparameters
from speed_strategy.recipe.run.own_module import no_data, wrong_kind
from speed_strategy.recipe.run.progress import RunProgress


class OwnComposerBackend(ComposerBackend):
    def accept(self, module: Any, datamodule: Any) -> None:
        if not isinstance(module, ComposerModel):
            raise wrong_kind("module", module, "ComposerModel")
        self._source = module if datamodule is None else datamodule
        if not _defines(self._source, "train_dataloader"):
            raise no_data()

    def fit(self, task: Any, progress: RunProgress) -> None:
        def is_validated(state: State, event: Event) -> bool:
            return event == Event.BATCH_END and progress.validates(int(state.timestamp.batch))

        def is_saved(state: State, event: Event) -> bool:
            return event == Event.BATCH_CHECKPOINT and progress.saves(int(state.timestamp.batch))

        def place() -> tuple[int, int]:
            return int(trainer.state.timestamp.epoch), int(trainer.state.timestamp.batch_in_epoch)

        recipe = self._recipe
        # After a resume at the end of an epoch, that epoch has no batches left.
        warnings.filterwarnings("ignore", message="No batches were trained")
        self._launch()
        self._set_up_data()
        batches, evaluator = self._distributed(self._source.train_dataloader()), None
        if _defines(self._source, "val_dataloader") and task.get_metrics(is_train=False):
            validation = self._distributed(self._source.val_dataloader())
            evaluator = Evaluator(label="validation", dataloader=validation, eval_interval=is_validated)
        if not isinstance(size := getattr(batches, "batch_size", None), int):
            raise RecipeError("Composer needs train_dataloader to give one loader, with a batch_size.")
        optimizer = build_optimizer(task, recipe, step=0)
        frozen = LeftOut(task, self._save_frozen)
        saver = Saver(progress, is_saved, lambda _: {"recipe": resolved_values(recipe)}, optimizer, frozen)
        trainer = self._make_trainer(
            progress,
            [_OwnSteps(recipe, progress), saver],
            model=task,
            optimizers=optimizer,
            train_dataloader=Replayable(batches, recipe.seed, self._launcher.global_rank // group_size(recipe), place),
            eval_dataloader=evaluator,
            device_train_microbatch_size=math.ceil(size / recipe.trainer.accumulate_grad_batches),
        )
        with closing(trainer):
            if progress.resumes_from is not None:
                resume(trainer, optimizer, progress.resumes_from, frozen)
            progress.begin_own_module(place(), sized_len(batches) or math.inf, 1, validates=evaluator is not None)
            trainer.state.max_duration = f"{recipe.trainer.last_step}ba"
            trainer.fit()

    def _set_up_data(self) -> None:
        """As Lightning would, so that one LightningDataModule serves both backends."""
        if self._launcher.local_rank == 0 and _defines(self._source, "prepare_data"):
            self._source.prepare_data()
        self._launcher.barrier()
        if _defines(self._source, "setup"):
            self._source.setup(stage="fit")

    def _distributed(self, loader: Any) -> Any:
        """With a distributed sampler, where Lightning would add one."""
        if not isinstance(loader, DataLoader):
            return loader
        return bare_loader(self._launcher.setup_dataloaders(loader, move_to_device=False))


def _defines(source: Any, name: str) -> bool:
    """A LightningDataModule inherits all its methods, as ones that raise or do nothing."""
    method = getattr(source, name, None)
    return callable(method) and not method.__module__.endswith("lightning.pytorch.core.hooks")


class _OwnSteps(Callback):
    def __init__(self, recipe: Recipe, progress: RunProgress) -> None:
        self._recipe, self._progress = recipe, progress

    def batch_start(self, state: State, logger: Logger) -> None:
        set_hyperparameters(state.optimizers[0], self._recipe, int(state.timestamp.batch))

    def eval_end(self, state: State, logger: Logger) -> None:
        values = {f"validation_{name}": value for name, value in state.eval_metric_values.items()}
        numbers = {name: float(value) for name, value in values.items() if getattr(value, "ndim", None) == 0}
        report_validation(state, self._progress, numbers)
