"""The parts of a language model's steps that are the same on both trainers, so that a recipe gives one loss curve."""

import base64
import json
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torchmetrics import Metric

from speed_strategy.data.token_dropping import TokenDropper, TokenDroppingOptions
from speed_strategy.ranks import gather_objects
from speed_strategy.recipe.config.lora import LORA_KEY
from speed_strategy.recipe.config.resolved import resolved_values
from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.config.techniques import in_section
from speed_strategy.recipe.data.batches import Batch
from speed_strategy.recipe.data.loader import TrainingData
from speed_strategy.recipe.data.objectives import Objective
from speed_strategy.runtime import Runtime

_GENERATORS_KEY = "generator_states"


class DropoutStream:
    """The random numbers of the steps. They must differ between ranks, and be the same after a resume.

    The generators are seeded anew after each validation. A checkpoint between two validations stores their states.
    """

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
        return {_GENERATORS_KEY: gather_objects(world_size, own)}

    def resume(self, checkpoint: dict[str, Any]) -> None:
        if checkpoint["recipe"]["seed"] == self._recipe.seed:
            self._saved = checkpoint.get(_GENERATORS_KEY, [])


def _generators() -> dict[str, torch.Generator]:
    generators = {"cpu": torch.default_generator}
    if torch.cuda.is_initialized():
        generators["cuda"] = torch.cuda.default_generators[torch.cuda.current_device()]
    return generators


def check_token_dropping(recipe: Recipe, model: Any) -> None:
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


def has_unused_parameters(model: nn.Module) -> bool:
    """Whether a step may give a trained one no gradient, as with sparse attention's indexer. DDP must be told."""
    unused = {param for param in model.parameters() if param.requires_grad}

    def note(param: Any) -> None:
        unused.discard(param)
        param.grad = None

    with ExitStack() as hooks, torch.random.fork_rng(devices=[]), torch.enable_grad():
        for param in unused:
            hooks.enter_context(param.register_post_accumulate_grad_hook(note))
        model(input_ids=torch.zeros(1, 2, dtype=torch.long), use_cache=False).logits.sum().backward()
    return bool(unused)


def mark_padding(techniques: Iterable[object], batch: Batch) -> None:
    """The model is given no mask, from which token dropping could tell the padding."""
    for technique in techniques:
        if isinstance(technique, TokenDroppingOptions):
            technique.mark_tokens(batch["attention_mask"])


class Sums(Metric):
    """Adds up an objective's `sums` over batches and ranks."""

    total: torch.Tensor

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.add_state("total", torch.zeros(len(objective.measured) + 1, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, sums: torch.Tensor) -> None:
        # bf16-true converts the metric with the model, and bf16 can't count past 256.
        self.total = self.total.double() + sums

    def compute(self) -> torch.Tensor:
        return self.total


def gradient_norm(optimizer: Optimizer, runtime: Runtime | None) -> torch.Tensor:
    """All ranks must call this, once the gradients are reduced and before they are clipped."""
    if runtime is not None and (sharded := runtime.sharded(optimizer)) is not None:
        return sharded.grad_norm()
    grads = [param.grad for group in optimizer.param_groups for param in group["params"] if param.grad is not None]
    return torch.nn.utils.get_total_norm([grad.coalesce().values() if grad.is_sparse else grad for grad in grads])


def checkpoint_entries(recipe: Recipe, model: Any, data: TrainingData) -> dict[str, Any]:
    return {
        "recipe": resolved_values(recipe),
        "model_config": json.loads(model.config.to_json_string()),
        **({LORA_KEY: vars(model)[LORA_KEY]} if LORA_KEY in vars(model) else {}),
        **data.checkpoint_entries(),
    }
