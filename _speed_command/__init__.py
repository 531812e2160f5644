"""Starts the `speed` command. It stands outside `speed_strategy`, whose import fails if torch's does."""

import sys
import traceback


def main() -> int:
    try:
        from speed_strategy.cli import main as cli
    except Exception as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        package = frame.f_globals["__name__"].partition(".")[0]
        print(
            f"speed: error: importing {package} fails with {type(error).__name__}: {error}\n"
            f"Run `pip check` to find packages that are missing or don't fit each other, or reinstall {package}.",
            file=sys.stderr,
        )
        return 1
    return cli.main()
