"""Causal language modelling as a ComposerModel, and the callback that takes it through the recipe's steps."""

from collections.abc import Iterator
from typing import Any

import torch
from composer.core import Callback, DataSpec, State
from composer.loggers import Logger
from composer.models import HuggingFaceModel
from composer.utils import dist
from torch import Tensor, nn
from torchmetrics.text import Perplexity

from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.data.batches import Batch
from speed_strategy.recipe.data.loader import Epoch, TrainingData
from speed_strategy.recipe.data.packing import IGNORED_LABEL
from speed_strategy.recipe.run.optimizer import set_hyperparameters
from speed_strategy.recipe.run.progress import RunProgress
from speed_strategy.recipe.run.step import DropoutStream, check_perplexity, mark_padding, update_perplexity

# SAM runs each step again at other weights, and Composer adds up the losses of both passes.
SECOND_PASS = "second_pass"


class ComposerLanguageModel(HuggingFaceModel):
    def __init__(self, model: nn.Module, data: TrainingData) -> None:
        super().__init__(model, eval_metrics=[Perplexity(ignore_index=IGNORED_LABEL).set_dtype(torch.float64)])
        self.data = data
        # What Composer divides this micro-batch's loss by, and how often it has run the current step.
        self.parts, self.passes = 1.0, 0

    def forward(self, batch: Batch) -> Any:
        return self.model(**self.data.layout.traits.inputs(batch, training=True))

    def loss(self, outputs: Any, batch: Batch) -> Tensor | dict[str, Tensor]:
        loss = self.data.objective.loss(outputs, batch, self.parts)
        return {"total": loss, SECOND_PASS: loss.detach()} if self.passes else loss

    def eval_forward(self, batch: Batch, outputs: Any = None) -> Tensor:
        return self.model(**self.data.layout.traits.inputs(batch, training=False)).logits

    def update_metric(self, batch: Batch, outputs: Tensor, metric: Perplexity) -> None:
        update_perplexity(metric, outputs, batch)


class StepBatches:
    """This epoch's batches. Composer takes all the micro-batches of a step as one, and cuts that up again.

    Where they may differ in shape, a batch is a list of them. Otherwise it is a dict, as Composer's algorithms expect.
    """

    def __init__(self, recipe: Recipe, data: TrainingData) -> None:
        self.micro_batches: Epoch | None = None
        self._per_step, self._rows = recipe.trainer.accumulate_grad_batches, recipe.data.batch_size
        self._joins = has_one_shape(recipe) and not data.layout.by_length
        self.batch_size = self._rows * self._per_step

    def __len__(self) -> int:
        return 0 if self.micro_batches is None else len(self.micro_batches) // self._per_step

    def __iter__(self) -> Iterator[Batch | list[Batch]]:
        for parts in zip(*[iter(self.micro_batches or ())] * self._per_step, strict=True):
            yield {key: torch.cat([part[key] for part in parts]) for key in parts[0]} if self._joins else list(parts)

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


def has_one_shape(recipe: Recipe) -> bool:
    return recipe.data.packing and not recipe.sequence_length_warmup


class RecipeSteps(Callback):
    def __init__(
        self, recipe: Recipe, task: ComposerLanguageModel, batches: StepBatches, progress: RunProgress
    ) -> None:
        self._recipe, self._task, self._batches, self._progress = recipe, task, batches, progress
        self._data, self._samples = task.data, 0
        self.stream = DropoutStream(recipe)

    def epoch_start(self, state: State, logger: Logger) -> None:
        step = int(state.timestamp.batch)
        self._batches.micro_batches = self._data.epoch(step, dist.get_global_rank(), dist.get_world_size())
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
        step, perplexity = int(state.timestamp.batch), float(state.eval_metric_values["Perplexity"])
        self._progress.report_perplexity(step, perplexity)
        check_perplexity(perplexity, step)
