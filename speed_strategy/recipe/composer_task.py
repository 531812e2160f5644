"""Causal language modelling as a ComposerModel, and the callback that takes it through the recipe's steps."""

from collections.abc import Iterator
from typing import Any

import torch
from composer.core import Callback, DataSpec, State
from composer.loggers import Logger
from composer.models import HuggingFaceModel
from composer.utils import dist
from torch import Tensor
from torchmetrics.text import Perplexity
from transformers import PreTrainedModel

from speed_strategy.recipe import training
from speed_strategy.recipe.dropout import DropoutStream
from speed_strategy.recipe.packing import IGNORED_LABEL
from speed_strategy.recipe.progress import Progress
from speed_strategy.recipe.schema import Recipe
from speed_strategy.recipe.sequences import Sequences
from speed_strategy.recipe.training_data import Batch, Epoch, TrainingData


class ComposerLanguageModel(HuggingFaceModel):
    def __init__(self, model: PreTrainedModel, sequences: Sequences, data: TrainingData) -> None:
        super().__init__(model, eval_metrics=[Perplexity(ignore_index=IGNORED_LABEL).set_dtype(torch.float64)])
        self.sequences, self.data = sequences, data

    def forward(self, batch: Batch) -> Any:
        return self.model(**batch, use_cache=False)

    def loss(self, outputs: Any, batch: Batch) -> Tensor:
        return training.loss_of(outputs, batch)

    def eval_forward(self, batch: Batch, outputs: Any = None) -> Tensor:
        return training.validation_logits(self.model, batch)

    def update_metric(self, batch: Batch, outputs: Tensor, metric: Perplexity) -> None:
        training.update_perplexity(metric, outputs, batch)


class StepBatches:
    """This epoch's batches. Composer takes all the micro-batches of a step as one, and cuts that up again.

    Where they may differ in shape, a batch is a list of them. Otherwise it is a dict, as Composer's algorithms expect.
    """

    def __init__(self, recipe: Recipe) -> None:
        self.micro_batches: Epoch | None = None
        self._per_step, self._rows = recipe.trainer.accumulate_grad_batches, recipe.data.batch_size
        self._joins = has_one_shape(recipe)
        self.batch_size = self._rows * self._per_step

    def __len__(self) -> int:
        return 0 if self.micro_batches is None else len(self.micro_batches) // self._per_step

    def __iter__(self) -> Iterator[Batch | list[Batch]]:
        for parts in zip(*[iter(self.micro_batches or ())] * self._per_step, strict=True):
            yield {key: torch.cat([part[key] for part in parts]) for key in parts[0]} if self._joins else list(parts)

    def spec(self) -> DataSpec:
        if self._joins:
            return DataSpec(self)
        return DataSpec(
            self,
            split_batch=lambda batch, size: batch,
            # Composer weighs micro-batches by this, and Lightning weighs them all alike.
            get_num_samples_in_batch=lambda batch: self.batch_size if isinstance(batch, list) else self._rows,
            get_num_tokens_in_batch=lambda batch: 0,
        )


def has_one_shape(recipe: Recipe) -> bool:
    return recipe.data.packing and not recipe.sequence_length_warmup


class RecipeSteps(Callback):
    def __init__(self, recipe: Recipe, data: TrainingData, batches: StepBatches, progress: Progress) -> None:
        self._recipe, self._data, self._batches, self._progress = recipe, data, batches, progress
        self.stream = DropoutStream(recipe)

    def epoch_start(self, state: State, logger: Logger) -> None:
        step = int(state.timestamp.batch)
        self._batches.micro_batches = self._data.epoch(step, dist.get_global_rank(), dist.get_world_size())
        state.dataloader_len = len(self._batches)
        self.stream.start_epoch(step, dist.get_global_rank(), dist.get_world_size())

    def batch_start(self, state: State, logger: Logger) -> None:
        step = int(state.timestamp.batch)
        training.set_hyperparameters(state.optimizers[0], self._recipe, step, self._data.lr_scale)

    def eval_end(self, state: State, logger: Logger) -> None:
        step, perplexity = int(state.timestamp.batch), float(state.eval_metric_values["Perplexity"])
        self._progress.report_perplexity(step, perplexity)
        training.check_perplexity(perplexity, step)
