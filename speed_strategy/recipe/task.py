"""Causal language modelling as a LightningModule."""

import json
import math
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torchmetrics.text import Perplexity
from transformers import PreTrainedModel

from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.packing import IGNORED_LABEL, Sequences, TrainingBatches, ValidationBatches
from speed_strategy.recipe.schedule import lr_fraction
from speed_strategy.recipe.schema import Recipe


class CausalLanguageModel(LightningModule):
    """A Lightning epoch here is the steps from one validation to the next, not a pass over the data.

    So the last step is always validated, and every checkpoint falls between epochs, where resuming is exact.
    """

    def __init__(self, model: PreTrainedModel, sequences: Sequences, recipe: Recipe) -> None:
        super().__init__()
        self.model = model
        self.sequences = sequences
        self.recipe = recipe
        self.perplexity = Perplexity(ignore_index=IGNORED_LABEL)
        self.validation_perplexity = float("nan")
        self.sequences_seen = 0

    def configure_optimizers(self) -> torch.optim.Optimizer:
        parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
        matrices = [parameter for parameter in parameters if parameter.ndim >= 2]
        vectors = [parameter for parameter in parameters if parameter.ndim < 2]
        optimizer = torch.optim.AdamW([{"params": group} for group in (matrices, vectors) if group])
        self._set_hyperparameters(optimizer)
        return optimizer

    def _set_hyperparameters(self, optimizer: torch.optim.Optimizer) -> None:
        """They follow from the recipe and the step, so that a resumed run obeys its recipe, not the checkpoint's."""
        options = self.recipe.optimizer
        lr = options.lr * lr_fraction(self.recipe.scheduler, self.global_step, self.recipe.trainer.max_steps)
        for group, weight_decay in zip(optimizer.param_groups, (options.weight_decay, 0.0), strict=False):
            group.update(lr=lr, betas=tuple(options.betas), eps=options.eps, weight_decay=weight_decay)

    def train_dataloader(self) -> TrainingBatches:
        options, step = self.recipe.trainer, self.global_step
        steps = min(options.validate_every_n_steps - step % options.validate_every_n_steps, options.max_steps - step)
        return TrainingBatches(
            rows=self.sequences.train,
            seed=self.recipe.seed,
            start=self.sequences_seen,
            count=steps * options.accumulate_grad_batches,
            batch_size=self.recipe.data.batch_size,
            rank=self.global_rank,
            world_size=self.trainer.world_size,
        )

    def val_dataloader(self) -> ValidationBatches:
        return ValidationBatches(
            rows=self.sequences.validation,
            batch_size=self.recipe.data.batch_size,
            rank=self.global_rank,
            world_size=self.trainer.world_size,
        )

    def on_train_epoch_start(self) -> None:
        # Dropout must differ between ranks, and be the same after a resume.
        entropy = np.random.SeedSequence([self.recipe.seed, self.global_step, self.global_rank])
        torch.manual_seed(int(entropy.generate_state(1)[0]))

    def on_train_batch_start(self, batch: torch.Tensor, batch_idx: int) -> None:
        self._set_hyperparameters(self.trainer.optimizers[0])
        self.sequences_seen += len(batch) * self.trainer.world_size

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=batch, labels=batch, use_cache=False).loss

    def on_validation_epoch_start(self) -> None:
        # bf16-true converts the metric with the model, and bf16 can't count past 256.
        self.perplexity.set_dtype(torch.float64)
        self.perplexity.reset()

    def validation_step(self, batch: tuple[torch.Tensor, torch.Tensor]) -> None:
        ids, labels = batch
        logits = self.model(input_ids=ids, use_cache=False).logits
        self.perplexity.update(logits[:, :-1].float(), labels[:, 1:])

    def on_validation_epoch_end(self) -> None:
        self.validation_perplexity = self.perplexity.compute().item()
        # Stopping here keeps the previous checkpoint from being replaced by a useless one.
        if math.isnan(self.validation_perplexity):
            raise RecipeError(f"Training diverged by step {self.global_step}: the output is NaN. Lower optimizer.lr.")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["recipe"] = asdict(self.recipe)
        checkpoint["model_config"] = json.loads(self.model.config.to_json_string())
        checkpoint["sequences_seen"] = self.sequences_seen

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.sequences_seen = checkpoint["sequences_seen"]
        # Lightning would count the finished epoch's batches towards the next, which may have another length.
        # So of its loop state, only the step is restored.
        checkpoint.pop("loops", None)
        progress = self.trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress
        progress.optimizer.step.total.completed = checkpoint["global_step"]
