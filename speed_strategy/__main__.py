"""`python -m speed_strategy` is the `speed` command."""

import sys

from speed_strategy.recipe.cli import main

if __name__ == "__main__":
    sys.exit(main())
