"""`backend=composer`."""

import logging
import os
import warnings
from pathlib import Path

from composer import Trainer
from composer.core import Evaluator, Event
from lightning.fabric import Fabric
from transformers import PreTrainedModel

from speed_strategy.composer import Speed, refusals
from speed_strategy.recipe import training
from speed_strategy.recipe.composer_algorithms import build_algorithms
from speed_strategy.recipe.composer_checkpoints import SaveEachEpoch, resume
from speed_strategy.recipe.composer_task import ComposerLanguageModel, RecipeSteps, StepBatches
from speed_strategy.recipe.errors import blame
from speed_strategy.recipe.hardware import Hardware
from speed_strategy.recipe.progress import Progress
from speed_strategy.recipe.schema import Recipe
from speed_strategy.recipe.sequences import Sequences
from speed_strategy.recipe.strategy import speed_options
from speed_strategy.recipe.training_data import TrainingData

_PRECISIONS = {"32-true": "fp32", "bf16-mixed": "amp_bf16", "16-mixed": "amp_fp16"}


class ComposerBackend:
    def __init__(self, recipe: Recipe, hardware: Hardware) -> None:
        _silence_composer()
        self._recipe, self._hardware = recipe, hardware
        ranks = hardware.devices * hardware.num_nodes
        self._algorithms = build_algorithms(recipe)
        if (options := speed_options(recipe)) is not None:
            self._algorithms.append(speed := Speed(**options))
            precision = _PRECISIONS[hardware.precision]
            refusals.check_run(speed.config, self._algorithms, precision, hardware.accelerator, ranks)
        # Composer's launcher is a command of its own. Fabric's starts the other ranks from this one, as Lightning does.
        self._launcher = Fabric(
            accelerator=hardware.accelerator,
            devices=hardware.devices,
            num_nodes=hardware.num_nodes,
            strategy="ddp" if ranks > 1 else "auto",
        )
        self.is_first = self._launcher.is_global_zero

    def build_task(self, model: PreTrainedModel, sequences: Sequences, data: TrainingData) -> ComposerLanguageModel:
        return ComposerLanguageModel(model, sequences, data)

    def fit(self, task: ComposerLanguageModel, checkpoint: Path | None) -> training.Result:
        """Start the other ranks and train. Only the first needs the `checkpoint` path."""
        recipe, launcher = self._recipe, self._launcher
        self._launch()
        progress, batches = Progress(recipe.trainer.max_steps, task.data, self.is_first), StepBatches(recipe)
        steps = RecipeSteps(recipe, task.data, batches, progress)
        optimizer = training.build_optimizer(task, recipe, step=0)
        validation = training.validation_batches(recipe, task.sequences, launcher.global_rank, launcher.world_size)
        with blame("Composer cannot train the model with these algorithms", "Correct the algorithms list."):
            trainer = Trainer(
                model=task,
                optimizers=optimizer,
                algorithms=self._algorithms,
                callbacks=[steps, SaveEachEpoch(checkpoint or Path(), recipe, task, optimizer)],
                train_dataloader=batches.spec(),
                eval_dataloader=Evaluator(
                    label="validation", dataloader=validation, eval_interval=lambda _, event: event == Event.EPOCH_END
                ),
                max_duration=f"{recipe.trainer.max_steps}ba",
                device_train_microbatch_size=recipe.data.batch_size,
                device="gpu" if self._hardware.accelerator == "cuda" else "cpu",
                precision=_PRECISIONS[self._hardware.precision],
                # Composer adds the rank to it.
                seed=recipe.seed % 2**31,
                run_name="recipe",
                spin_dataloaders=False,
                progress_bar=False,
            )
        if recipe.resume is not None:
            resume(trainer, optimizer, task.data, recipe.resume)
        trainer.fit()
        trainer.close()
        return training.Result(steps.validation_perplexity, progress.tokens_per_second)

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


def _silence_composer() -> None:
    """Drop advice on code that the user of a recipe didn't write and can't change."""
    logging.getLogger("composer.models").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", message=".*(GradScaler|has known issues|Cannot split tensor)")
