"""Builds of torch differ in what they offer."""

import pytest
import torch

from speed_strategy import SpeedStrategy, fabric
from speed_strategy.zero.layout import can_leave_its_storage


def test_aliases_are_seen_without_the_counter_of_cuda_builds(monkeypatch):
    monkeypatch.setattr("speed_strategy._compat._storage_use_count", None)
    param = torch.nn.Parameter(torch.ones(3))
    assert can_leave_its_storage(param)
    alias = param.detach()
    assert not can_leave_its_storage(param)
    del alias
    assert can_leave_its_storage(param)


@pytest.mark.parametrize("kind", [SpeedStrategy, fabric.SpeedStrategy])
def test_without_nccl_and_fork_ranks_use_gloo_and_spawn(kind, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: False)
    monkeypatch.setattr("multiprocessing.get_all_start_methods", lambda: ["spawn"])
    strategy = kind(parallel_devices=[torch.device("cuda", index) for index in range(2)], start_method="fork")
    assert (strategy._get_process_group_backend(), strategy._start_method) == ("gloo", "spawn")
