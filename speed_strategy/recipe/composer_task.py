"""Causal language modelling as a ComposerModel, and the callback that takes it through the recipe's steps."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

import torch
from composer.core import Callback, State
from composer.loggers import Logger
from composer.models import HuggingFaceModel
from composer.utils import dist
from torch import Tensor
from torchmetrics.text import Perplexity
from transformers import PreTrainedModel

from speed_strategy.recipe import training
from speed_strategy.recipe.packing import IGNORED_LABEL, Sequences, TrainingBatches
from speed_strategy.recipe.progress import Progress
from speed_strategy.recipe.schema import Recipe


class ComposerLanguageModel(HuggingFaceModel):
    def __init__(self, model: PreTrainedModel, sequences: Sequences) -> None:
        super().__init__(model, eval_metrics=[Perplexity(ignore_index=IGNORED_LABEL).set_dtype(torch.float64)])
        self.sequences = sequences

    def forward(self, batch: dict[str, Tensor]) -> Any:
        return self.model(**batch, use_cache=False)

    def loss(self, outputs: Any, batch: dict[str, Tensor]) -> Tensor:
        return outputs.loss

    def eval_forward(self, batch: tuple[Tensor, Tensor], outputs: Any = None) -> Tensor:
        return self.model(input_ids=batch[0], use_cache=False).logits

    def update_metric(self, batch: tuple[Tensor, Tensor], outputs: Tensor, metric: Perplexity) -> None:
        metric.update(outputs[:, :-1].float(), batch[1][:, 1:])


class StepBatches:
    """This epoch's batches. Composer takes all the micro-batches of a step as one, and cuts that up again."""

    def __init__(self, recipe: Recipe) -> None:
        self.micro_batches: TrainingBatches | None = None
        self._per_step = recipe.trainer.accumulate_grad_batches
        self.batch_size = recipe.data.batch_size * self._per_step

    def __len__(self) -> int:
        return 0 if self.micro_batches is None else len(self.micro_batches) // self._per_step

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        for parts in zip(*[iter(self.micro_batches or ())] * self._per_step, strict=True):
            ids = torch.cat(parts)
            yield {"input_ids": ids, "labels": ids}


class RecipeSteps(Callback):
    """Composer's count of samples is the place in the data."""

    def __init__(self, recipe: Recipe, sequences: Sequences, batches: StepBatches, progress: Progress) -> None:
        self.validation_perplexity = float("nan")
        self._recipe, self._sequences, self._batches, self._progress = recipe, sequences, batches, progress
        self._losses: list[float] = []

    def epoch_start(self, state: State, logger: Logger) -> None:
        step, seen, rank = int(state.timestamp.batch), int(state.timestamp.sample), dist.get_global_rank()
        self._batches.micro_batches = training.epoch_batches(
            self._recipe, self._sequences, step, seen, rank, dist.get_world_size()
        )
        state.dataloader_len = len(self._batches)
        training.seed_epoch(self._recipe, step, rank)
        self._progress.start_epoch(step)

    def batch_start(self, state: State, logger: Logger) -> None:
        training.set_hyperparameters(state.optimizers[0], self._recipe, int(state.timestamp.batch))

    def batch_end(self, state: State, logger: Logger) -> None:
        step = int(state.timestamp.batch)
        self._losses.append(state.total_loss_dict["loss/train/total"])
        self._progress.count(state.batch["input_ids"].numel() * dist.get_world_size())
        if self._progress.is_due(step, state.timestamp.batch_in_epoch == state.dataloader_len):
            self._progress.print_loss(step, fmean(self._losses), state.optimizers[0].param_groups[0]["lr"])
            self._losses = []

    def eval_end(self, state: State, logger: Logger) -> None:
        step, self.validation_perplexity = int(state.timestamp.batch), float(state.eval_metric_values["Perplexity"])
        self._progress.print_perplexity(step, self.validation_perplexity)
        training.check_perplexity(self.validation_perplexity, step)
