"""Causal language modelling as a LightningModule."""

from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torchmetrics.text import Perplexity

from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.data.batches import Batch, ValidationBatches
from speed_strategy.recipe.data.loader import Epoch, TrainingData
from speed_strategy.recipe.data.packing import IGNORED_LABEL
from speed_strategy.recipe.run.optimizer import build_optimizer, set_hyperparameters
from speed_strategy.recipe.run.step import (
    DropoutStream,
    check_perplexity,
    checkpoint_entries,
    mark_padding,
    update_perplexity,
)


class CausalLanguageModel(LightningModule):
    def __init__(self, model: nn.Module, data: TrainingData, recipe: Recipe) -> None:
        super().__init__()
        self.model = model
        self.data = data
        self.recipe = recipe
        self.stream = DropoutStream(recipe)
        self.perplexity = Perplexity(ignore_index=IGNORED_LABEL)
        self.validation_perplexity = float("nan")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return build_optimizer(self, self.recipe, self.global_step)

    def train_dataloader(self) -> Epoch:
        return self.data.epoch(self.global_step, self.global_rank, self.trainer.world_size)

    def val_dataloader(self) -> ValidationBatches:
        return self.data.validation(self.global_rank, self.trainer.world_size)

    def on_train_epoch_start(self) -> None:
        self.stream.start_epoch(self.global_step, self.global_rank, self.trainer.world_size)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        set_hyperparameters(self.trainer.optimizers[0], self.recipe, self.global_step, self.data.lr_scale)
        if batch_idx % self.trainer.accumulate_grad_batches == 0:
            self.data.begin_step(self.data.step_batches, self.trainer.strategy.root_device)
        mark_padding(self.trainer.callbacks, batch)  # type: ignore[attr-defined]

    def training_step(self, batch: Batch) -> torch.Tensor:
        outputs = self.model(**self.data.layout.traits.inputs(batch, training=True))
        return self.data.objective.loss(outputs, batch, self.trainer.accumulate_grad_batches)

    def on_validation_epoch_start(self) -> None:
        # bf16-true converts the metric with the model, and bf16 can't count past 256.
        self.perplexity.set_dtype(torch.float64)
        self.perplexity.reset()

    def validation_step(self, batch: Batch) -> None:
        outputs = self.model(**self.data.layout.traits.inputs(batch, training=False))
        update_perplexity(self.perplexity, outputs.logits, batch)

    def on_validation_epoch_end(self) -> None:
        self.validation_perplexity = self.perplexity.compute().item()
        check_perplexity(self.validation_perplexity, self.global_step)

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
