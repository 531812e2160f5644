from datetime import timedelta

import psutil
import torch
from support.ranks import on_ranks

from speed_strategy.zero.comm.groups import ProcessGroups


def test_groups_that_close_right_after_a_collective_neither_hang_nor_leave_threads():
    def run():
        before = psutil.Process().num_threads()
        for _ in range(80):
            ranks = ProcessGroups(torch.device("cpu"), 2, timedelta(seconds=20))
            ranks.host_max([1])
            ranks.close()
        return psutil.Process().num_threads() - before

    assert on_ranks(2, run, timeout=60) == [0, 0]
