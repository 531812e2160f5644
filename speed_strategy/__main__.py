"""`python -m speed_strategy` is the `speed` command."""

import sys

from speed_strategy.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
