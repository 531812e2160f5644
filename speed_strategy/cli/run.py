"""`speed run`."""

import argparse

from speed_strategy.cli.common import reporting
from speed_strategy.memory.choosing import NothingFits
from speed_strategy.recipe.config.load import load_recipe
from speed_strategy.recipe.errors import require_package


def main(arguments: argparse.Namespace) -> None:
    recipe = load_recipe(arguments.recipe, arguments.overrides)
    recipe.name = recipe.name or arguments.recipe.stem
    if not recipe.module.class_path:
        require_package("transformers", "`speed run`")

    # Importing a trainer takes seconds, which a mistake in the recipe shouldn't wait for.
    from speed_strategy.recipe.train import run

    # An OSError in the user's own code keeps its traceback.
    with reporting(NothingFits) if recipe.module.class_path else reporting(NothingFits, OSError):
        run(recipe)
