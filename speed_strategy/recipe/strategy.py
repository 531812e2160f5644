"""What trainer.strategy and the speed section describe together."""

from datetime import timedelta
from typing import Any

from lightning.pytorch.strategies import DDPStrategy, Strategy, StrategyRegistry

from speed_strategy.config import unknown_name_message
from speed_strategy.deepspeed_config import configure
from speed_strategy.lightning import SpeedStrategy
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.schema import Recipe


def build_strategy(recipe: Recipe) -> Strategy:
    options, timeout = speed_options(recipe), timedelta(seconds=recipe.trainer.timeout_seconds)
    return DDPStrategy(timeout=timeout) if options is None else SpeedStrategy(**options, timeout=timeout)


def speed_options(recipe: Recipe) -> dict[str, Any] | None:
    """None for the trainer's own DDP."""
    name = recipe.trainer.strategy
    valid = ["ddp", *(known for known in StrategyRegistry if known.partition("_")[0] == "speed")]
    if name not in valid:
        raise RecipeError(unknown_name_message("trainer.strategy", name, valid))
    if name == "ddp":
        return None

    presets = StrategyRegistry[name]["init_params"]
    for key, value in recipe.speed.items():
        if name != "speed" and presets.get(key, value) != value:
            raise RecipeError(
                f"trainer.strategy={name} means {key}={presets[key]}, but speed.{key} is {value}. "
                f"Remove speed.{key}, or use trainer.strategy=speed."
            )
    try:
        configure(presets | recipe.speed)
    except (TypeError, ValueError) as error:
        raise RecipeError(f"The speed section does not fit trainer.strategy={name}: {error}") from error
    return presets | recipe.speed
