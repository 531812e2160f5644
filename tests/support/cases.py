"""Chooses the cases of a test that run by default. The others are marked slow, and `.ci/run --full` runs them."""

import os
from collections import Counter
from itertools import combinations, product

import pytest


def slow(*values, **options):
    """A case for `parametrize` that is a further variation of the others."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def slow_except(values, *quick):
    assert all(value in values for value in quick)
    return [value if value in quick else slow(value) for value in values]


def each_once(**axes):
    """Parametrizes over the product of the axes. By default, each value of each axis is in at least one case."""
    return _covering(1, axes)


def pairwise(**axes):
    """Parametrizes over the product of the axes. By default, any two values of two axes meet in at least one case."""
    return _covering(2, axes)


def draws(count, every):
    """Seeds, of which one in `every` runs by default. SPEED_DRAWS=1000 runs the first thousand instead."""
    if "SPEED_DRAWS" in os.environ:
        return range(int(os.environ["SPEED_DRAWS"]))
    return slow_except(range(count), *range(0, count, every))


def _covering(strength, axes):
    values = [list(axis) for axis in axes.values()]
    cases = list(product(*(range(len(axis)) for axis in values)))
    covers = {case: set(combinations(enumerate(case), strength)) for case in cases}
    missing, uses, quick = set().union(*covers.values()), Counter(), set()
    while missing:
        # Of the cases that cover the most, the first whose values have been used least.
        best = max(cases, key=lambda case: (len(covers[case] & missing), -sum(uses[each] for each in enumerate(case))))
        missing -= covers[best]
        uses.update(enumerate(best))
        quick.add(best)
    rows = {case: [axis[index] for axis, index in zip(values, case, strict=True)] for case in cases}
    return pytest.mark.parametrize(list(axes), [row if case in quick else slow(*row) for case, row in rows.items()])
