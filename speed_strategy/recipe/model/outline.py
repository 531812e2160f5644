"""A recipe's model, optimizers and batch without the weights, as `speed estimate` needs them."""

import inspect
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from speed_strategy.memory.steps import Steps, steps_of
from speed_strategy.recipe.config.importing import instantiate
from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.errors import RecipeError, blame
from speed_strategy.recipe.model.build import build_meta_model, recipe_steps
from speed_strategy.recipe.run.step import build_optimizer


@dataclass
class Outline:
    """`notes` say what had to be assumed."""

    model: nn.Module
    optimizers: list[Optimizer]
    steps: Steps | None
    in_files: bool
    notes: list[str] = field(default_factory=list)


def outline(recipe: Recipe) -> Outline:
    if recipe.module.class_path is None:
        model = build_meta_model(recipe)
        return Outline(model, [build_optimizer(model, recipe, 0)], recipe_steps(recipe, model), in_files=True)
    remedy = "speed estimate builds it without values, so its constructor must not read any."
    with blame(f"Cannot build {recipe.module.class_path} on the meta device", remedy), torch.device("meta"):
        module = instantiate("module", recipe.module)
        if late := isinstance(module, LightningModule) and is_overridden("configure_model", module):
            module.configure_model()
    if not isinstance(module, nn.Module):
        raise RecipeError(f"module.class_path must give a model, but gave a {type(module).__name__}.")
    notes: list[str] = []
    return Outline(module, _optimizers(recipe, module, notes), _steps(recipe, module, notes), late, notes)


def _optimizers(recipe: Recipe, module: nn.Module, notes: list[str]) -> list[Optimizer]:
    if isinstance(module, LightningModule) and is_overridden("configure_optimizers", module):
        with suppress(Exception):  # It may ask the Trainer for the number of steps.
            made = tree_leaves(module.configure_optimizers())
            if optimizers := [each for each in made if isinstance(each, Optimizer)]:
                return optimizers
        notes.append("configure_optimizers doesn't run without a Trainer, so AdamW is assumed.")
    return [build_optimizer(module, recipe, 0)]


def _steps(recipe: Recipe, module: nn.Module, notes: list[str]) -> Steps | None:
    try:
        source: Any = instantiate("datamodule", recipe.datamodule) if recipe.datamodule.class_path else module
        if hasattr(source, "setup"):
            source.setup("fit")
        batch = next(iter(source.train_dataloader()))
    except RecipeError:
        raise
    except Exception as error:  # The data may not be on this machine.
        notes.append(f"No batch could be read ({type(error).__name__}: {error}).")
        return steps_of(module)
    if not getattr(module, "automatic_optimization", True):
        notes.append("A training_step under manual optimization doesn't run without a Trainer.")
        return steps_of(module)
    shapes = ", ".join(str(tuple(leaf.shape)) for leaf in tree_leaves(batch) if isinstance(leaf, Tensor))
    return Steps(module, f"the data's first batch, {shapes}".rstrip(", "), partial(_train, batch))


def _train(batch: Any, module: Any) -> Any:
    if not isinstance(module, LightningModule):
        return module.loss(module(batch), batch)
    takes_index = len(inspect.signature(module.training_step).parameters) > 1
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That self.log has no Trainer.
        return module.training_step(batch, 0) if takes_index else module.training_step(batch)
