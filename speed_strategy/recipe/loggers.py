"""The loggers that a recipe asks for. They are Lightning's on both backends."""

import importlib.util
from pathlib import Path

from lightning.fabric.loggers import Logger, TensorBoardLogger

from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.importing import instantiate
from speed_strategy.recipe.schema import Recipe


def own_loggers(recipe: Recipe) -> list[Logger]:
    """This also finds out, before a folder is made, whether TensorBoard's can be."""
    if recipe.tensorboard and not any(importlib.util.find_spec(name) for name in ("tensorboard", "tensorboardX")):
        raise RecipeError("tensorboard=true needs TensorBoard. Install it with: pip install tensorboard")
    if recipe.logger.class_path is None:
        return []
    if not isinstance(logger := instantiate("logger", recipe.logger), Logger):
        raise RecipeError(
            f"logger.class_path gives a {type(logger).__name__}, which is no Logger of lightning.pytorch.loggers."
        )
    return [logger]


def tensorboard_logger(folder: Path, last_step: int) -> Logger:
    # Purging hides what an interrupted run logged after its last checkpoint.
    return TensorBoardLogger(folder, name="", version="tensorboard", default_hp_metric=False, purge_step=last_step + 1)
