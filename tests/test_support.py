"""The helpers that decide which cases run, and on which ranks."""

import os
from itertools import combinations, product

import pytest
import torch.distributed as dist
from support.cases import each_once, pairwise
from support.live_ranks import on_live_ranks, once
from support.ranks import rank

AXES = {"letter": "abcd", "ranks": [1, 2, 3], "flag": [None, "set"]}


@pytest.mark.parametrize(("choose", "strength", "count"), [(each_once, 1, 4), (pairwise, 2, 12)])
def test_the_default_cases_cover_the_values_and_the_slow_ones_complete_the_product(choose, strength, count):
    _, cases = choose(**AXES).args
    quick, every = [case for case in cases if isinstance(case, list)], list(product(*AXES.values()))
    assert [tuple(getattr(case, "values", case)) for case in cases] == every
    covered, wanted = ({each for row in rows for each in combinations(row, strength)} for rows in (quick, every))
    assert (covered, len(quick)) == (wanted, count)


def test_live_ranks_keep_their_oracles_and_nothing_else():
    def run():
        found = os.getpid(), os.listdir(), os.environ.get("LEFT_BEHIND"), once(lambda: os.urandom(8))
        dist.barrier()
        os.environ["LEFT_BEHIND"] = "1"
        os.mkdir(str(rank()))
        return found

    assert on_live_ranks(2, run) == on_live_ranks(2, run)


@pytest.mark.parametrize(
    ("fail", "message"), [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: os._exit(3), "rank 1: died with status 3")]
)
def test_a_live_rank_that_fails_leaves_no_other_waiting_and_is_replaced(fail, message):
    before = on_live_ranks(2, os.getpid)
    with pytest.raises(pytest.fail.Exception, match=message) as raised:
        on_live_ranks(2, lambda: fail() if rank() else dist.barrier())
    assert "hung" not in str(raised.value)
    assert set(on_live_ranks(2, os.getpid)).isdisjoint(before)
