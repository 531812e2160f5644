"""`speed estimate`."""

import argparse
import sys
from typing import Any

from omegaconf import MISSING

from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.extending import find_recipe, read_values
from speed_strategy.recipe.loading import load_recipe
from speed_strategy.recipe.packages import require_package
from speed_strategy.recipe.text import printable
from speed_strategy.sizes import parse_size

_MOST_RANKS = 2**20


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "estimate",
        help="say how much memory a recipe needs",
        description="Say how much memory a recipe needs at each stage and with each kind of offload, and what fits.",
    )
    parser.add_argument("recipe", metavar="RECIPE", help="a YAML file, or the name of a built-in recipe")
    parser.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="a change to the recipe")
    parser.add_argument("--ranks", type=int, metavar="N", help="ranks in all (default: trainer.devices on each host)")
    parser.add_argument("--hosts", type=int, metavar="N", help="the hosts that they run on (default: 1)")
    parser.add_argument("--gpu-memory", metavar="SIZE", help="estimate for GPUs of this size, such as 24GiB")
    parser.add_argument("--host-memory", metavar="SIZE", help="each host's memory (default: what is free here)")
    parser.set_defaults(handler=_estimate)


def _estimate(arguments: argparse.Namespace) -> None:
    for flag, count in (("--ranks", arguments.ranks), ("--hosts", arguments.hosts)):
        if count is not None and not 1 <= count <= _MOST_RANKS:
            raise RecipeError(f"{flag} must be from 1 to {_MOST_RANKS}, but is {count}.")
    gpu, host = _size("--gpu-memory", arguments.gpu_memory), _size("--host-memory", arguments.host_memory)
    path = find_recipe(arguments.recipe)
    recipe = load_recipe(path, [*_stand_in_data(read_values(path)), *arguments.overrides])
    require_package("transformers", "`speed estimate`")

    # Importing this takes seconds, which a mistake in the recipe shouldn't wait for.
    from speed_strategy.recipe.memory_table import Target, memory_table

    target = Target(ranks=arguments.ranks, hosts=arguments.hosts, gpu_memory=gpu, host_memory=host)
    print(printable(memory_table(recipe, target), sys.stdout.encoding))


def _stand_in_data(values: dict[str, Any]) -> list[str]:
    """No text is read, so a recipe needn't name any yet."""
    data = values.get("data")
    named = isinstance(data, dict) and data.get("path") not in (None, MISSING)
    return [] if named or values.get("module") else ["data.path=unread.txt"]


def _size(flag: str, text: str | None) -> int | None:
    try:
        return None if text is None else parse_size(flag, text)
    except ValueError as error:
        raise RecipeError(str(error)) from error
