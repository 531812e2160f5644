"""`speed eval`."""

import argparse

from speed_strategy.cli.common import DTYPES, reporting
from speed_strategy.cli.trained import choose_device, open_trained
from speed_strategy.recipe.text import say


@reporting(OSError)
def main(arguments: argparse.Namespace) -> None:
    device, trained = choose_device(arguments.device), open_trained(arguments)

    from speed_strategy.recipe.run.evaluation import evaluate

    say("\n".join(evaluate(trained, arguments.overrides, DTYPES[arguments.dtype], device)))
