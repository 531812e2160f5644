"""The learning rate of each step.

MERGED: The random numbers of the language model's steps. They must differ between ranks, and be the same after a resume.

MERGED: The parts of training that are the same on both trainers, so that a recipe gives one loss curve.
"""

import base64
import json
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torchmetrics import Metric
from transformers import PreTrainedModel

from speed_strategy.checkpoint.builder import gather_objects
from speed_strategy.data.token_dropping import TokenDropper, TokenDroppingOptions
from speed_strategy.ops import FusedAdamW8bit, FusedLAMB, FusedLion
from speed_strategy.recipe.config.deepspeed_schedule import scheduled_lr
from speed_strategy.recipe.config.resolved import resolved_values
from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.config.sections import SchedulerSection
from speed_strategy.recipe.config.techniques import in_section
from speed_strategy.recipe.data.loader import Batch, TrainingData
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.model.lora.adapters import adapter_entries


def lr_fraction(scheduler: SchedulerSection, step: int, max_steps: int) -> float:
    """The fraction of the peak learning rate for `step`, counted from 0. It is never 0, so no step is wasted."""
    warmup = round(scheduler.warmup_fraction * max_steps)
    if step < warmup:
        return (step + 1) / warmup
    if scheduler.name == "constant":
        return 1.0
    progress = (step - warmup) / (max_steps - warmup)
    remaining = 1 - progress if scheduler.name == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return scheduler.final_lr_fraction + (1 - scheduler.final_lr_fraction) * remaining


_KEY = "generator_states"


class DropoutStream:
    """It is seeded anew after each validation. A checkpoint from between two holds where each rank had got to."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._saved: list[dict[str, str]] = []

    def start_epoch(self, step: int, rank: int, world_size: int) -> None:
        torch.manual_seed(int(np.random.SeedSequence([self._recipe.seed, step, rank]).generate_state(1)[0]))
        saved, self._saved = self._saved, []
        if len(saved) == world_size and saved[rank].keys() == _generators().keys():
            for name, generator in _generators().items():
                generator.set_state(torch.tensor(list(base64.b64decode(saved[rank][name])), dtype=torch.uint8))

    def checkpoint_entries(self, step: int, world_size: int) -> dict[str, Any]:
        """All ranks must call this."""
        if self._recipe.trainer.validates(step):
            return {}
        own = {name: base64.b64encode(each.get_state().numpy().data).decode() for name, each in _generators().items()}
        return {_KEY: gather_objects(world_size, own)}

    def resume(self, checkpoint: dict[str, Any]) -> None:
        if checkpoint["recipe"]["seed"] == self._recipe.seed:
            self._saved = checkpoint.get(_KEY, [])


def _generators() -> dict[str, torch.Generator]:
    generators = {"cpu": torch.default_generator}
    if torch.cuda.is_initialized():
        generators["cuda"] = torch.cuda.default_generators[torch.cuda.current_device()]
    return generators


# The engine steps torch's own classes through its fused kernels, and can offload their state.
_OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "adamw_8bit": FusedAdamW8bit,
    "lion": FusedLion,
    "lamb": FusedLAMB,
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
}


def build_optimizer(model: nn.Module, recipe: Recipe, step: int) -> Optimizer:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    matrices = [parameter for parameter in parameters if parameter.ndim >= 2]
    vectors = [parameter for parameter in parameters if parameter.ndim < 2]
    optimizer = _OPTIMIZERS[recipe.optimizer.name]([{"params": group} for group in (matrices, vectors) if group])
    set_hyperparameters(optimizer, recipe, step)
    return optimizer


def set_hyperparameters(optimizer: Optimizer, recipe: Recipe, step: int, lr_scale: float = 1.0) -> None:
    """They follow from the recipe and the step, so that a resumed run obeys its recipe, not the checkpoint's."""
    options = recipe.optimizer
    if recipe.scheduler.deepspeed:
        lr = lr_scale * scheduled_lr(recipe.scheduler.deepspeed, options.lr, step, recipe.trainer.max_steps)
    else:
        lr = options.lr * lr_scale * lr_fraction(recipe.scheduler, step, recipe.trainer.max_steps)
    decays = (options.weight_decay, options.weight_decay if options.decay_vectors else 0.0)
    settings = {"betas": tuple(options.betas), "eps": options.eps, "momentum": options.momentum}
    for group, weight_decay in zip(optimizer.param_groups, decays, strict=False):
        group.update({key: value for key, value in settings.items() if key in group}, lr=lr, weight_decay=weight_decay)


def check_token_dropping(recipe: Recipe, model: PreTrainedModel) -> None:
    """What a block's arguments need shows only in a forward pass. No other axis is likely to have the length 7."""
    options: dict[str, Any] = recipe.token_dropping | {"schedule": lambda step: 1}
    dropper = TokenDropper(**options)
    with in_section("token_dropping"):
        dropper.attach(model, model.device)
        try:
            dropper.begin_micro_batch(1)
            model(input_ids=torch.zeros(1, min(7, recipe.data.sequence_length), dtype=torch.long), use_cache=False)
        finally:
            dropper.detach()


def mark_padding(techniques: Iterable[object], batch: Batch) -> None:
    """The model is given no mask, from which token dropping could tell the padding."""
    for technique in techniques:
        if isinstance(technique, TokenDroppingOptions):
            technique.mark_tokens(batch["attention_mask"])


def update_perplexity(metric: Metric, logits: torch.Tensor, batch: Batch) -> None:
    metric.update(logits[:, :-1].float(), batch["labels"][:, 1:])


def check_perplexity(perplexity: float, step: int) -> None:
    """Stopping here keeps the previous checkpoint from being replaced by a useless one."""
    if math.isnan(perplexity):
        raise RecipeError(f"Training diverged by step {step}: the output is NaN. Lower optimizer.lr.")


def checkpoint_entries(recipe: Recipe, model: PreTrainedModel, data: TrainingData) -> dict[str, Any]:
    return {
        "recipe": resolved_values(recipe),
        "model_config": json.loads(model.config.to_json_string()),
        **adapter_entries(model),
        **data.checkpoint_entries(),
    }
