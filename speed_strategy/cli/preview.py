"""`speed preview`."""

import argparse

from speed_strategy.cli.common import reporting
from speed_strategy.recipe.config.load import load_recipe
from speed_strategy.recipe.config.techniques import selection_metrics
from speed_strategy.recipe.errors import RecipeError, require_package
from speed_strategy.recipe.text import say


@reporting(OSError)
def main(arguments: argparse.Namespace) -> None:
    if arguments.examples < 0 or arguments.start < 1:
        raise RecipeError("--examples must be at least 0, and --start at least 1.")
    recipe = load_recipe(arguments.recipe, arguments.overrides)
    if recipe.module.class_path:
        raise RecipeError("`speed preview` shows the files of data.path, and a module of your own loads its own data.")
    require_package("transformers", "`speed preview`")

    # Importing transformers takes seconds.
    from speed_strategy.recipe.data.examples import show_examples
    from speed_strategy.recipe.data.sequences import load_split
    from speed_strategy.recipe.data.tokenizer import load_tokenizer
    from speed_strategy.recipe.model.causal_lm import silence_transformers
    from speed_strategy.recipe.run.selection import select

    silence_transformers()
    tokenizer = load_tokenizer(recipe)
    split, needs_weights = load_split(recipe, tokenizer), "loss" in selection_metrics(recipe.select)
    sequences = (split if needs_weights else select(recipe, split, None)).sequences(recipe.data)
    for example in show_examples(sequences, tokenizer, arguments.start - 1, arguments.examples):
        say(f"{example}\n")
    say("\n".join([f"Data: {sequences.describe()}", *sequences.omitted]))
    if needs_weights:
        say("This is the data before the select section, whose loss needs the weights that a run loads.")
