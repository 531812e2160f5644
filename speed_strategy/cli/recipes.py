"""`speed recipes`."""

import argparse

from speed_strategy.config import unknown_name_message
from speed_strategy.recipe.config.load import builtin_recipes
from speed_strategy.recipe.errors import RecipeError


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "recipes", help="list the built-in recipes", description="List the built-in recipes, or print one."
    )
    parser.add_argument("name", metavar="NAME", nargs="?", help="print this recipe's file")
    parser.set_defaults(handler=_show)


def _show(arguments: argparse.Namespace) -> None:
    texts = {name: path.read_text(encoding="utf-8") for name, path in builtin_recipes().items()}
    if arguments.name is None:
        width = max(map(len, texts))
        for name, text in texts.items():
            # Each file starts with a comment of one line that says what it is for.
            print(f"{name:{width}}  {text.splitlines()[0].removeprefix('# ')}")
    elif arguments.name in texts:
        print(texts[arguments.name], end="")
    else:
        raise RecipeError(unknown_name_message("built-in recipe", arguments.name, texts))
