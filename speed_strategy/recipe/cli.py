"""The `speed` command."""

import argparse
import importlib.util
import sys
from collections.abc import Sequence

from speed_strategy.recipe.documents import read_documents
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.loading import builtin_recipes, find_recipe, load_recipe
from speed_strategy.recipe.text import printable


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status. Further ranks are started from `sys.argv`, not from `argv`."""
    arguments = _parser().parse_args(argv)
    try:
        _run(arguments.recipe, arguments.overrides)
    except RecipeError as error:
        print(printable(f"speed: error: {error}", sys.stderr.encoding), file=sys.stderr)
        return 2
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="speed", description="Train a model from a YAML recipe.")
    run = parser.add_subparsers(dest="command", required=True).add_parser(
        "run", help="train a recipe", description="Train a recipe and leave a checkpoint under ./runs."
    )
    run.add_argument("recipe", metavar="RECIPE", help=f"a YAML file, or one of: {', '.join(builtin_recipes())}")
    run.add_argument(
        "overrides", metavar="key=value", nargs="*", default=[], help="a change to the recipe: trainer.max_steps=20"
    )
    return parser


def _run(name: str, overrides: Sequence[str]) -> None:
    path = find_recipe(name)
    recipe = load_recipe(path, overrides)
    documents = read_documents(recipe.data)
    if importlib.util.find_spec("transformers") is None:
        raise RecipeError("`speed run` needs transformers. Install it with: pip install 'transformers>=5'")

    # Importing this takes seconds, which a mistake in the recipe or the data shouldn't wait for.
    from speed_strategy.recipe.runner import run

    run(recipe, documents, path.stem)
