"""Starts the `speed` command. It stands outside `speed_strategy`, which can't be imported if torch or Lightning can't."""

import importlib
import sys


def main() -> int:
    for module, package in (("torch", "torch"), ("lightning", "lightning"), ("speed_strategy.recipe.cli", None)):
        try:
            imported = importlib.import_module(module)
        except Exception as error:
            print(
                f"speed: error: importing {module} fails with {type(error).__name__}: {error}\n"
                "Run `pip check` to find packages that are missing or don't fit each other, "
                f"or reinstall: pip install --force-reinstall {package or 'speed-strategy'}",
                file=sys.stderr,
            )
            return 1
    return imported.main()
