"""What a run minimises, and what its validation measures. They are plain torch, which a fused head sees through."""

from torch import nn

from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.data.batches import Traits
from speed_strategy.recipe.data.objectives.base import LOSS, Objective
from speed_strategy.recipe.data.objectives.distill import Distillation
from speed_strategy.recipe.data.objectives.dpo import DirectPreference
from speed_strategy.recipe.data.objectives.next_token import NextToken

__all__ = ["LOSS", "DirectPreference", "Distillation", "NextToken", "Objective", "build_objective"]


def build_objective(recipe: Recipe, traits: Traits, reference: nn.Module | None) -> Objective:
    options = recipe.objective
    if reference is None:
        return NextToken(traits)
    if options.name == "dpo":
        return DirectPreference(traits, reference, options, recipe.data.batch_size)
    return Distillation(traits, reference, options)
