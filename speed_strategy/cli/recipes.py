"""`speed recipes`."""

import argparse

from speed_strategy.recipe.config.builtin import builtin_recipes
from speed_strategy.recipe.errors import one_of


def main(arguments: argparse.Namespace) -> None:
    texts = {name: path.read_text(encoding="utf-8") for name, path in builtin_recipes().items()}
    if arguments.name is None:
        width = max(map(len, texts))
        for name, text in texts.items():
            # Each file starts with a comment of one line that says what it is for.
            print(f"{name:{width}}  {text.splitlines()[0].removeprefix('# ')}")
    else:
        one_of("built-in recipe", arguments.name, texts)
        print(texts[arguments.name], end="")
