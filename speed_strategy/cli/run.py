"""`speed run`."""

import argparse
from contextlib import nullcontext

from speed_strategy.recipe.config.load import builtin_recipes, find_recipe, load_recipe
from speed_strategy.recipe.converting import reporting
from speed_strategy.recipe.packages import require_package


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("run", help="train a recipe", description="Train a recipe, in a folder under ./runs.")
    parser.add_argument("recipe", metavar="RECIPE", help=f"a YAML file, or one of: {', '.join(builtin_recipes())}")
    parser.add_argument(
        "overrides", metavar="key=value", nargs="*", default=[], help="a change to the recipe: trainer.max_steps=20"
    )
    parser.set_defaults(handler=_run)


def _run(arguments: argparse.Namespace) -> None:
    path = find_recipe(arguments.recipe)
    recipe = load_recipe(path, arguments.overrides)
    require_package("transformers", "`speed run`")

    # Importing this takes seconds, which a mistake in the recipe shouldn't wait for.
    from speed_strategy.recipe.run.train import run

    recipe.name = recipe.name or path.stem
    # An error in the user's own code keeps its traceback.
    with nullcontext() if recipe.module.class_path else reporting():
        run(recipe)
