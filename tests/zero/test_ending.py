"""What a fit leaves on the host, where its ranks share one copy of what was sharded."""

import copy
import gc
import io
import os
import sys
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from support.fitting import Task, assert_close, fit, oracle, outcome, speed, stage_3
from support.models import MLP
from support.ranks import on_ranks, rank
from torch import nn

from speed_strategy.zero.comm.groups import ProcessGroups
from speed_strategy.zero.comm.shard_server import ShardServer
from speed_strategy.zero.offload import host_memory

linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the shared memory")


def mapped_from(tensor):
    """The name of the engine's file in memory that the tensor lies in, if any."""
    with open("/proc/self/maps") as maps:
        for span, *_, name in (line.split(maxsplit=5) for line in maps if "memfd:speed-strategy" in line):
            start, stop = (int(address, 16) for address in span.split("-"))
            if start <= tensor.data_ptr() < stop:
                return name
    return None


def left_by(task):
    weight = task.model.blocks[1].weight
    return [weight.data, weight.grad, task.trainer.optimizers[0].state[weight]["exp_avg"]]


@linux
@pytest.mark.parametrize("hosts", ["aa", "aab"])
def test_the_ranks_of_a_host_share_one_copy_that_each_may_change(hosts):
    def run():
        host_memory._SHARED_FROM, host_memory._STEP = 64, 512
        expected = outcome(fit(Task(), oracle(), max_steps=3, gradient_clip_val=0.1))
        with patch("socket.gethostname", lambda: hosts[rank()]):
            task = fit(Task(), stage_3(), max_steps=3, gradient_clip_val=0.1)
        files = [mapped_from(tensor) for tensor in left_by(task)]
        assert_close(outcome(task), expected)

        torch.save(task.model.blocks[1].weight.data, saved := io.BytesIO())
        assert saved.tell() < 2 * task.model.blocks[1].weight.nbytes
        for tensor in left_by(task) if rank() == 0 else ():
            tensor.zero_()
        dist.barrier()
        if rank() > 0:
            assert_close(outcome(task), expected)
        return files

    first, second, *alone = on_ranks(len(hosts), run)
    assert first == second and all(first)
    assert alone == [[None] * 3] * hosts.count("b")


@linux
def test_shared_memory_is_given_back_with_the_last_tensor_and_can_be_turned_off():
    def run():
        host_memory._SHARED_FROM = 64
        task = fit(Task(), speed(), max_steps=2, precision="bf16-mixed")
        assert all(map(mapped_from, left_by(task)))
        shared = copy.deepcopy(outcome(task))
        del task
        gc.collect()
        assert "memfd:speed-strategy" not in Path("/proc/self/maps").read_text()
        os.environ["SPEED_SHARED_MEMORY"] = "0"
        task = fit(Task(), speed(), max_steps=2, precision="bf16-mixed")
        assert not any(map(mapped_from, left_by(task)))
        assert_close(outcome(task), shared)

    on_ranks(2, run)


class ManySmall(MLP):
    def __init__(self, count):
        super().__init__()
        self.scales = nn.ParameterList(torch.full([3], 1 / count) for _ in range(count))

    def hidden(self, hidden):
        return super().hidden(hidden) * torch.stack(list(self.scales)).sum()


class CountsMessages(Task):
    def on_train_end(self):
        self.messages = Counter()
        for owner, name in (
            (ProcessGroups, "group_gather"),
            (ProcessGroups, "all_gather"),
            (ShardServer, "read"),
            (ShardServer, "read_shards"),
        ):
            setattr(owner, name, self.counted(name, getattr(owner, name)))

    def counted(self, name, method):
        def call(*args, **kwargs):
            self.messages[name] += 1
            return method(*args, **kwargs)

        return call


def test_ending_takes_no_more_messages_for_more_tensors():
    def run():
        few, many = (
            fit(CountsMessages(lambda n=n: ManySmall(n)), speed(bucket_size=10**6), max_steps=1).messages.copy()
            for n in (3, 300)
        )
        assert few == many and few["all_gather"]

    on_ranks(2, run)


def test_only_the_rank_that_writes_a_single_file_puts_the_weights_together(tmp_path):
    class Saves(Task):
        def on_train_end(self):
            with patch.object(ShardServer, "read_shards", autospec=True, side_effect=ShardServer.read_shards) as read:
                self.trainer.save_checkpoint(tmp_path / "last.ckpt")
            self.reads = read.call_count

    def run():
        task = fit(Saves(), speed(), max_steps=2, precision="bf16-mixed")
        assert_close(torch.load(tmp_path / "last.ckpt", weights_only=True)["state_dict"], task.state_dict(), 0)
        return task.reads

    first, second = on_ranks(2, run)
    assert first > second == 0
