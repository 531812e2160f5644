"""`speed preview`."""

import argparse

from speed_strategy.recipe.config.load import find_recipe, load_recipe
from speed_strategy.recipe.converting import reporting
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.packages import require_package
from speed_strategy.recipe.text import say


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "preview",
        help="show a recipe's examples as the model will see them",
        description="Show a recipe's examples with their learnt tokens marked, and what is cut or left out.",
    )
    parser.add_argument("recipe", metavar="RECIPE", help="a YAML file, or the name of a built-in recipe")
    parser.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="a change to the recipe")
    parser.add_argument("--examples", type=int, default=3, metavar="N", help="how many to show (default: 3)")
    parser.add_argument("--start", type=int, default=1, metavar="N", help="the number of the first (default: 1)")
    parser.set_defaults(handler=_preview)


@reporting()
def _preview(arguments: argparse.Namespace) -> None:
    if arguments.examples < 0 or arguments.start < 1:
        raise RecipeError("--examples must be at least 0, and --start at least 1.")
    recipe = load_recipe(find_recipe(arguments.recipe), arguments.overrides)
    if recipe.module.class_path:
        raise RecipeError("`speed preview` shows the files of data.path, and a module of your own loads its own data.")
    require_package("transformers", "`speed preview`")

    # Importing transformers takes seconds.
    from speed_strategy.recipe.data.examples import show_examples
    from speed_strategy.recipe.data.sequences import load_sequences
    from speed_strategy.recipe.data.tokenizer import load_tokenizer
    from speed_strategy.recipe.run.language_model import silence_transformers

    silence_transformers()
    tokenizer = load_tokenizer(recipe)
    sequences = load_sequences(recipe, tokenizer)
    for example in show_examples(sequences, tokenizer, arguments.start - 1, arguments.examples):
        say(f"{example}\n")
    say("\n".join([f"Data: {sequences.describe()}", *sequences.omitted]))
