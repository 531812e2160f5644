"""Composer's part of docs/guides/clusters.md and docs/guides/clusters.md."""

import os
import socket
import sys
from pathlib import Path

import pytest
import torch
from composer.core import Callback
from support.composing import Task, fit, speed
from support.fitting import assert_close
from support.hosts import two_hosts
from support.ranks import on_ranks, rank

from speed_strategy.hosts import cores, thread_count
from speed_strategy.hosts.topology import Core

SCRIPT = """
import os
import torch
from composer.utils import dist
from support.composing import Task, fit, speed

algorithm = speed("stage 3")
dist.initialize_dist("cpu")
torch.save(fit(Task(), [algorithm]).state.model.state_dict(), f"{dist.get_global_rank()}.pt")
assert "GLOO_SOCKET_IFNAME" not in os.environ
"""


def test_ranks_share_the_threads_that_each_would_take():
    seen = []

    class Watching(Callback):
        def batch_end(self, state, logger):
            seen.append(torch.get_num_threads())

    def run():
        del os.environ["OMP_NUM_THREADS"]
        torch.set_num_threads(4)
        thread_count._threads_at_import, cores.read_limits, cores.CAN_BIND = 4, dict, False
        cores.read_cores = lambda _: tuple(Core(name=index, cpus=(index,)) for index in range(4))
        fit(Task(), [speed()], callbacks=Watching(), max_duration="1ba")
        return seen, torch.get_num_threads()

    assert on_ranks(2, run) == [([2], 4)] * 2


def test_node_rank_is_set_under_torchrun_only_while_the_trainer_loads_or_fits(tmp_path):
    class Watching(Callback):
        def batch_end(self, state, logger):
            assert os.environ["NODE_RANK"] == "0"

    def run():
        os.environ["GROUP_RANK"] = os.environ.pop("NODE_RANK")
        fit(Task(), [], max_duration="1ba").close()
        left_by_ddp = dict(os.environ)
        fit(Task(), [speed()], callbacks=Watching(), max_duration="1ba", save_folder=str(tmp_path)).close()
        assert dict(os.environ) == left_by_ddp
        resumed = fit(Task(), [speed()], max_duration="2ba", load_path=str(tmp_path / "latest-rank0.pt"))
        assert dict(os.environ) == left_by_ddp
        return resumed.state.timestamp.batch.value

    assert on_ranks(2, run) == [2, 2]


def test_ranks_on_two_hosts_match_ddp_on_one():
    def run():
        expected = fit(Task(), [], max_duration="3ba").state.model.state_dict()
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", NODE_RANK=str(rank()))
        socket.gethostname = lambda: "ab"[rank()]
        assert_close(fit(Task(), [speed("stage 3")], max_duration="3ba").state.model.state_dict(), expected)

    on_ranks(2, run)


@pytest.mark.slow
def test_composers_launcher_on_two_hosts_matches_ddp_on_one(tmp_path):
    with two_hosts(tmp_path) as hosts:
        Path(hosts[0].shared, "train.py").write_text(SCRIPT)
        launcher = [sys.executable, "-m", "composer", "-n", 1, "--world_size", 2, "--master_addr", hosts[0].address]
        jobs = [
            host.start(*launcher, "--master_port", 29500, "--node_rank", node, "train.py")
            for node, host in enumerate(hosts)
        ]
        assert [job.wait() for job in jobs] == [0, 0]
    expected = on_ranks(2, lambda: fit(Task(), []).state.model.state_dict())
    assert_close([torch.load(hosts[0].shared / f"{rank}.pt") for rank in range(2)], expected)
