"""The parts of training that are the same on both trainers, so that a recipe gives one loss curve."""

import json
import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from transformers import PreTrainedModel

from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.packing import Sequences, TrainingBatches, ValidationBatches
from speed_strategy.recipe.schedule import lr_fraction
from speed_strategy.recipe.schema import Recipe


@dataclass(frozen=True)
class Result:
    validation_perplexity: float
    tokens_per_second: float


def build_optimizer(model: nn.Module, recipe: Recipe, step: int) -> Optimizer:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    matrices = [parameter for parameter in parameters if parameter.ndim >= 2]
    vectors = [parameter for parameter in parameters if parameter.ndim < 2]
    optimizer = torch.optim.AdamW([{"params": group} for group in (matrices, vectors) if group])
    set_hyperparameters(optimizer, recipe, step)
    return optimizer


def set_hyperparameters(optimizer: Optimizer, recipe: Recipe, step: int) -> None:
    """They follow from the recipe and the step, so that a resumed run obeys its recipe, not the checkpoint's."""
    options = recipe.optimizer
    lr = options.lr * lr_fraction(recipe.scheduler, step, recipe.trainer.max_steps)
    for group, weight_decay in zip(optimizer.param_groups, (options.weight_decay, 0.0), strict=False):
        group.update(lr=lr, betas=tuple(options.betas), eps=options.eps, weight_decay=weight_decay)


def seed_epoch(recipe: Recipe, step: int, rank: int) -> None:
    """Dropout must differ between ranks, and be the same after a resume."""
    torch.manual_seed(int(np.random.SeedSequence([recipe.seed, step, rank]).generate_state(1)[0]))


def epoch_batches(
    recipe: Recipe, sequences: Sequences, step: int, sequences_seen: int, rank: int, world_size: int
) -> TrainingBatches:
    """An epoch here is the steps from one validation to the next, not a pass over the data.

    So the last step is always validated, and every checkpoint falls between epochs, where resuming is exact.
    """
    options = recipe.trainer
    steps = min(options.validate_every_n_steps - step % options.validate_every_n_steps, options.max_steps - step)
    return TrainingBatches(
        rows=sequences.train,
        seed=recipe.seed,
        start=sequences_seen,
        count=steps * options.accumulate_grad_batches,
        batch_size=recipe.data.batch_size,
        rank=rank,
        world_size=world_size,
    )


def validation_batches(recipe: Recipe, sequences: Sequences, rank: int, world_size: int) -> ValidationBatches:
    return ValidationBatches(
        rows=sequences.validation, batch_size=recipe.data.batch_size, rank=rank, world_size=world_size
    )


def check_perplexity(perplexity: float, step: int) -> None:
    """Stopping here keeps the previous checkpoint from being replaced by a useless one."""
    if math.isnan(perplexity):
        raise RecipeError(f"Training diverged by step {step}: the output is NaN. Lower optimizer.lr.")


def checkpoint_entries(recipe: Recipe, model: PreTrainedModel, sequences_seen: int) -> dict[str, Any]:
    return {
        "recipe": asdict(recipe),
        "model_config": json.loads(model.config.to_json_string()),
        "sequences_seen": sequences_seen,
    }
