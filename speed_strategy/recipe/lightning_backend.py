"""`backend=lightning`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from transformers import PreTrainedModel

from speed_strategy.lightning import TokenDropping
from speed_strategy.recipe.checkpoints import SaveAfterValidation
from speed_strategy.recipe.hardware import Hardware
from speed_strategy.recipe.progress import Progress
from speed_strategy.recipe.schema import Recipe
from speed_strategy.recipe.sequences import Sequences
from speed_strategy.recipe.strategy import build_strategy
from speed_strategy.recipe.task import CausalLanguageModel
from speed_strategy.recipe.training import Result
from speed_strategy.recipe.training_data import Batch, TrainingData


class LightningBackend:
    def __init__(self, recipe: Recipe, hardware: Hardware) -> None:
        self._recipe = recipe
        self._trainer = Trainer(
            **asdict(hardware),
            strategy=build_strategy(recipe),
            max_steps=recipe.trainer.max_steps,
            accumulate_grad_batches=recipe.trainer.accumulate_grad_batches,
            gradient_clip_val=recipe.trainer.gradient_clip_val or None,
            callbacks=[TokenDropping(**recipe.token_dropping, seed=recipe.seed)] if recipe.token_dropping else [],
            reload_dataloaders_every_n_epochs=1,
            use_distributed_sampler=False,
            num_sanity_val_steps=0,
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        self.is_first = self._trainer.is_global_zero

    def build_task(self, model: PreTrainedModel, sequences: Sequences, data: TrainingData) -> CausalLanguageModel:
        return CausalLanguageModel(model, sequences, data, self._recipe)

    def fit(self, task: CausalLanguageModel, checkpoint: Path | None) -> Result:
        """Start the other ranks and train. Only the first needs the `checkpoint` path."""
        progress = Progress(self._recipe.trainer.max_steps, task.data, self.is_first)
        self._trainer.callbacks += [_Reporter(progress), SaveAfterValidation(checkpoint)]  # type: ignore[attr-defined]
        self._trainer.fit(task, ckpt_path=self._recipe.resume, weights_only=True)
        return Result(task.validation_perplexity, progress.tokens_per_second)


class _Reporter(Callback):
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._losses: list[torch.Tensor] = []

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._progress.start_epoch(trainer.global_step)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Batch, batch_idx: int
    ) -> None:
        # Lightning has divided the loss by the number of micro-batches.
        self._losses.append(outputs["loss"].detach().float() * trainer.accumulate_grad_batches)
        stepped = (batch_idx + 1) % trainer.accumulate_grad_batches == 0
        if stepped and self._progress.is_due(trainer.global_step, trainer.is_last_batch):
            # Reading the loss waits for the GPU, so it comes before reading the clock.
            loss = float(trainer.strategy.reduce(torch.stack(self._losses).mean(), reduce_op="mean"))
            self._losses = []
            lr = trainer.optimizers[0].param_groups[0]["lr"]
            self._progress.print_loss(trainer.global_step, loss, lr, trainer.strategy.root_device)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._progress.print_perplexity(trainer.global_step, cast(CausalLanguageModel, pl_module).validation_perplexity)
