"""`speed doctor`."""

import argparse
import sys

from speed_strategy.recipe.text import printable


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "doctor",
        help="check the installation, and say how to fix what is missing",
        description="Check versions, devices and each op's kernel. The exit status is 1 if any check fails.",
    )
    parser.set_defaults(handler=_examine)


def _examine(arguments: argparse.Namespace) -> None:
    from speed_strategy.doctor.examination import examine
    from speed_strategy.doctor.finding import FAIL

    failed = []
    for status, subject, detail, fix in examine():
        text = f"{status:5} {subject:20} {detail}" + (f"\n{'':27}Fix: {fix}" if fix else "")
        print(printable(text, sys.stdout.encoding), flush=True)
        failed += [subject] if status == FAIL else []
    print(f"\nFailed: {', '.join(failed)}." if failed else "\nNo problems found.")
    if failed:
        raise SystemExit(1)
