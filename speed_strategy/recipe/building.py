"""The model that a recipe trains: whole, spread over the ranks, or without any values."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from speed_strategy.recipe.model import build_config, build_model, from_config, read_pretrained_config
from speed_strategy.recipe.schema import Recipe
from speed_strategy.recipe.tokenizer import load_tokenizer


def build_training_model(
    recipe: Recipe, config: PreTrainedConfig, speed: Mapping[str, Any] | None, is_first: bool
) -> PreTrainedModel:
    """`speed` is the engine's options, or None under DDP."""
    return build_model(recipe.model, config)


def build_meta_model(recipe: Recipe) -> PreTrainedModel:
    """The model on the meta device. It reads neither weights nor data."""
    config = build_config(recipe, read_pretrained_config(recipe.model), load_tokenizer(recipe))
    with torch.device("meta"):
        return from_config(config).train()
