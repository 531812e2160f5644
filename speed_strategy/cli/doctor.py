"""`speed doctor`."""

import argparse

from speed_strategy.doctor.checks import FAIL
from speed_strategy.doctor.examination import examine
from speed_strategy.recipe.text import say


def main(arguments: argparse.Namespace) -> None:
    failed = []
    for status, subject, detail, fix in examine():
        say(f"{status:5} {subject:20} {detail}" + (f"\n{'':27}Fix: {fix}" if fix else ""))
        failed += [subject] if status == FAIL else []
    print(f"\nFailed: {', '.join(failed)}." if failed else "\nNo problems found.")
    if failed:
        raise SystemExit(1)
