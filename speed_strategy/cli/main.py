"""The `speed` command."""

import importlib
import signal
import sys
import traceback
from collections.abc import Sequence

from speed_strategy.cli.arguments import build_parser
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.text import say


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status. Further ranks are started from `sys.argv`, not from `argv`."""
    try:
        arguments = build_parser().parse_args(argv)
        # Most commands import torch, which takes seconds, so only the chosen one is imported.
        importlib.import_module(f"speed_strategy.cli.{arguments.command.replace('-', '_')}").main(arguments)
    except RecipeError as error:
        say(f"speed: error: {error}", sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        if (package := _broken_package(error)) is None:
            raise
        say(
            f"speed: error: importing {package} fails with {type(error).__name__}: {error}\n"
            f"Run `pip check` to find packages that are missing or don't fit each other, or reinstall {package}.",
            sys.stderr,
        )
        return 1
    return 0


def _broken_package(error: Exception) -> str | None:
    """The package that raised `error` while one of our modules was imported. None for the user's own modules."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    importing = [frame.f_globals["__name__"] for frame in frames if frame.f_code.co_name == "<module>"]
    if not importing or not importing[0].startswith("speed_strategy."):
        return None
    missing = error.name if isinstance(error, ModuleNotFoundError) else None
    return (missing or frames[-1].f_globals["__name__"]).partition(".")[0]
