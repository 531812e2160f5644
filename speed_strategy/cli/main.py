"""The `speed` command."""

import argparse
import signal
import sys
from collections.abc import Sequence

from speed_strategy.checkpoint.errors import CheckpointError
from speed_strategy.cli import analyze, doctor, estimate, export, generate, import_deepspeed, preview, recipes, run
from speed_strategy.memory.choosing import NothingFits
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.text import printable

# Each module's `add_parser` adds a subcommand, and sets `handler` to the function that takes the parsed arguments.
_COMMANDS = (run, preview, generate, recipes, estimate, analyze, export, import_deepspeed, doctor)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status. Further ranks are started from `sys.argv`, not from `argv`."""
    arguments = _parser().parse_args(argv)
    try:
        arguments.handler(arguments)
    except (RecipeError, NothingFits, CheckpointError) as error:
        print(printable(f"speed: error: {error}", sys.stderr.encoding), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="speed", description="Train from a YAML recipe, analyse a dataset, or convert a checkpoint."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for command in _COMMANDS:
        command.add_parser(commands)
    return parser
