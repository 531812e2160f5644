"""Ranks on two hosts, started without a launcher."""

import logging
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.pytorch.callbacks import ModelCheckpoint
from support.cases import slow
from support.fitting import Task, assert_close, fit, oracle, speed, stage_3
from support.hosts import on_hosts, outcomes_on_hosts
from support.models import MLP
from support.ranks import on_ranks

from speed_strategy import CheckpointError
from speed_strategy.hosts.rendezvous import name_attempt
from speed_strategy.runtime.report import describe

TIMEOUT = timedelta(seconds=6)


class Placed(Task):
    """It is made before there is a process group, so it has rank 0's weights."""

    def on_train_start(self):
        self.seen = describe(self.trainer.strategy.runtime.engine, "", False)
        self.interface = os.environ["GLOO_SOCKET_IFNAME"]
        torch.distributed.barrier(torch.distributed.new_group(backend="gloo"))


def fit_on_two(task, strategy, **options):
    return fit(task, strategy, num_nodes=2, devices=int(os.environ["LOCAL_WORLD_SIZE"]), **{"max_steps": 3} | options)


@pytest.mark.parametrize(
    ("ranks_each", "route"),
    [
        (1, "gloo, on 2 hosts"),
        (2, "shared memory on each of 2 hosts, and gloo between them"),
    ],
)
def test_two_hosts_match_ddp_on_one(hosts, ranks_each, route):
    def run():
        strategies = speed("speed_stage_1"), speed(), stage_3(), stage_3(shard_size=ranks_each)
        tasks = [fit_on_two(Placed(), strategy, gradient_clip_val=0.5) for strategy in strategies]
        assert tasks[1].seen[-1] == f"ranks talk through {route}"
        assert [task.interface for task in tasks] == ["cable"] * 4
        assert "GLOO_SOCKET_IFNAME" not in os.environ
        return [task.state_dict() for task in tasks]

    expected = on_ranks(2 * ranks_each, lambda: fit(Task(), oracle(), max_steps=3, gradient_clip_val=0.5).state_dict())
    for actual in on_hosts(hosts, ranks_each, run):
        assert_close(actual, [expected[0]] * 4)


def test_fabric_matches_ddp_on_one_host(hosts):
    def train(**options):
        fabric = Fabric(accelerator="cpu", **options)
        fabric.launch()
        torch.manual_seed(0)
        model, optimizer = fabric.setup(bare := MLP(), torch.optim.SGD(bare.parameters(), lr=0.1))
        for step in range(3):
            fabric.backward(model(*bare.batch(torch.Generator().manual_seed(2 * step + fabric.global_rank))))
            optimizer.step()
            optimizer.zero_grad()
        fabric.strategy.teardown()
        assert "GLOO_SOCKET_IFNAME" not in os.environ
        return bare.state_dict()

    expected = on_ranks(2, lambda: train(devices=2, strategy="ddp"))
    assert_close(on_hosts(hosts, 1, lambda: train(devices=1, num_nodes=2, strategy="speed")), expected)


def test_an_interface_that_the_user_names_is_kept(hosts):
    def run():
        os.environ["GLOO_SOCKET_IFNAME"] = "cable,cable"
        fit_on_two(Task(), speed(), max_steps=1)
        return os.environ["GLOO_SOCKET_IFNAME"]

    assert on_hosts(hosts, 1, run) == ["cable,cable"] * 2


@pytest.mark.parametrize(
    ("strategy", "fault"),
    [(stage_3, "cut"), (stage_3, "kill"), slow(speed, "kill")],
)
def test_a_fault_ends_every_rank_within_the_timeout_and_is_named(hosts, strategy, fault):
    when, timeout = hosts[0].shared / "when", TIMEOUT if fault == "cut" else timedelta(minutes=10)

    class Failing(Task):
        def on_before_backward(self, loss):
            if self.global_step == 2 and self.global_rank == 3:
                when.write_text(str(time.time()))
                hosts[1].unplug() if fault == "cut" else os.kill(os.getpid(), signal.SIGKILL)

    def run():
        messages, handler = [], logging.Handler()
        handler.emit = lambda record: messages.append(record.getMessage())
        logging.getLogger("speed_strategy").addHandler(handler)
        # The short timeout is not for ranks that are slow to start.
        fit_on_two(Task(), speed(), max_steps=1)
        with pytest.raises(RuntimeError) as error:
            fit_on_two(Failing(), strategy(timeout=timeout))
        return time.time() - float(when.read_text()), "\n".join([*messages, str(error.value)])

    outcomes = outcomes_on_hosts(hosts, 2, run, timeout=60)
    assert [ok for ok, _ in outcomes] == [True, True, True, fault == "cut"], outcomes
    seconds, messages = zip(*(value for ok, value in outcomes if ok), strict=True)
    # Before it ends, a rank gives the others 5 s to hand over their shares. A death needs no timeout at all.
    assert max(seconds) < timeout.total_seconds() + 10
    if fault == "cut":
        assert "the link to host-b (ranks 2-3) is down" in messages[0] + messages[1]
        assert "the link to host-a (ranks 0-1) is down" in messages[2] + messages[3]
    else:
        assert "has lost a rank on host-b (ranks 2-3)" in messages[0] + messages[1]


def test_hosts_without_a_shared_folder_save_a_file_and_refuse_the_rest(hosts):
    local = hosts[0].local

    def run():
        def train(strategy, **options):
            saving = ModelCheckpoint(local, save_top_k=0, save_last=True, every_n_train_steps=2)
            return fit_on_two(Task(), strategy, enable_checkpointing=True, callbacks=[saving], **options)

        task = train(stage_3(), max_steps=2)
        with pytest.raises(
            CheckpointError, match=r"resume from .*last.ckpt, but these have none: 1\. .* all hosts share"
        ):
            train(speed(), ckpt_path="last")
        with pytest.raises((CheckpointError, FileNotFoundError), match=r"not found: .*last.ckpt"):
            train(speed(), ckpt_path=local / "last.ckpt")
        with pytest.raises(CheckpointError, match="don't share that folder"):
            train(speed(checkpoint="sharded"))
        if dist.get_rank() == 0:
            saved = torch.load(local / "last.ckpt")
            assert_close(saved["state_dict"], task.state_dict(), 0)
            torch.save(saved | {"global_step": 1}, hosts[0].shared / "older.ckpt")
        dist.barrier()
        with pytest.raises(CheckpointError, match=r"at step 2 for rank 0, but .* at step 1 for rank 1"):
            train(speed(), ckpt_path=hosts[0].shared / "older.ckpt" if dist.get_rank() else local / "last.ckpt")

    on_hosts(hosts, 1, run)
    assert hosts[0].files_in(local) == ["last.ckpt"]


def test_each_attempt_gets_a_new_name_whatever_the_last_has_left():
    store, names = dist.HashStore(), set()
    for _ in range(3):
        with ThreadPoolExecutor(3) as pool:
            (name,) = set(pool.map(lambda rank: name_attempt(store, rank, 3, timedelta(seconds=60)), (2, 0, 1)))
        names.add(name)
        # An attempt in which one rank died after it took its ticket, and another before.
        store.add("tickets", 1)
        with pytest.raises(dist.DistStoreError, match="Only 1 of 3 ranks have started"):
            name_attempt(store, 0, 3, timedelta(seconds=0.02))
    assert len(names) == 3
