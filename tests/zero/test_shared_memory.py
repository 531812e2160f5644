"""Collectives between CPU ranks that share memory, on one host or on several."""

import os
import signal
import socket
import sys
import time
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
import torch
from support.cases import slow_except
from support.fitting import EVERY_STAGE, CatchesFailures, Task, assert_close, fit, oracle, outcome, speed
from support.live_ranks import on_live_ranks, once
from support.ranks import on_ranks, outcomes_on_ranks, rank
from support.saving import strategy

from speed_strategy.zero.comm import groups, shm, sockets
from speed_strategy.zero.comm.cpu_collectives import relayed_by
from speed_strategy.zero.comm.groups import ProcessGroups

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere ranks use gloo")


def connect(names, seconds=30):
    socket.gethostname = lambda: names[rank()]
    return ProcessGroups(torch.device("cpu"), len(names), timedelta(seconds=seconds))


def values_of(owner, size, dtype, turn):
    return torch.randn(size, generator=torch.Generator().manual_seed(100 * turn + owner)).to(dtype)


def check_collectives(ranks):
    """Several are under way at once, in sizes that make them take each other's places."""
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        started = []
        for turn, share in enumerate((64, 70_016, 192, 33_024, 70_016, 1088)):
            everyone = [values_of(owner, share * ranks.size, dtype, turn) for owner in range(ranks.size)]
            buffer = ranks.outgoing(share * ranks.size, dtype) if turn % 2 else torch.empty_like(everyone[0])
            total = torch.zeros(share, dtype=torch.float64)

            def finish(parts, total=total):
                total.copy_(sum(part.double() for part in parts))

            transfer = ranks.reduce_scatter(buffer.copy_(everyone[ranks.rank]), finish)
            started.append((transfer, total, sum(each.double() for each in everyone).view(ranks.size, -1)[ranks.rank]))
            del buffer, transfer
            while len(started) > (turn < 5):
                started[0][0].wait()
                torch.testing.assert_close(*started.pop(0)[1:], atol=1e-6, rtol=1e-6)
            whole = ranks.gather_shards(everyone[ranks.rank][:share])
            assert torch.equal(whole, torch.cat([each[:share] for each in everyone]))


def segments():
    links = {path: os.readlink(path) for path in Path("/proc/self/fd").iterdir() if path.exists()}
    return [path for path, target in links.items() if "speed-strategy" in target and "memfd" in target]


@pytest.mark.parametrize("names", ["aa", "aaa", "ab", "abab", "aaab", "aabbb"])
def test_collectives_give_the_sums_and_the_shards_however_the_ranks_are_spread(names):
    def run():
        ranks = connect(names)
        check_collectives(ranks)
        return ranks.hosts

    expected = [[index for index, name in enumerate(names) if name == host] for host in sorted(set(names))]
    assert on_ranks(len(names), run) == [expected] * len(names)


def test_messages_may_lie_within_across_and_beyond_what_a_reader_keeps_mapped():
    def run():
        with patch.object(shm, "_KEPT_MAPPED", 2**18):
            check_collectives(connect("aa"))

    on_ranks(2, run)


def test_each_shard_has_one_relay_on_each_host():
    hosts = [[0, 3, 4], [1], [2, 5]]
    relayed = relayed_by(hosts)
    for host in hosts:
        assert sorted(owner for relay in host for owner in relayed[relay]) == list(range(6))
        assert all(relay in relayed[relay] for relay in host)


class Counting:
    def __init__(self, group):
        self.recv, self._send, self.sent = group.recv, group.send, 0

    def send(self, tensors, *where):
        self.sent += tensors[0].nbytes
        return self._send(tensors, *where)


@pytest.mark.parametrize(("names", "buffers"), [("aaaa", 0), ("aabb", 2), ("abcd", 6)])
def test_a_shard_crosses_the_network_once_for_each_other_host(names, buffers):
    def run():
        ranks, buffer = connect(names), torch.ones(1024)
        ranks.data = Counting(ranks.data)
        ranks.reduce_scatter(buffer, lambda parts: None).wait()
        ranks.all_gather(buffer).wait()
        return ranks.data.sent

    assert sum(on_ranks(4, run)) == buffers * 4096


@pytest.mark.parametrize("setup", slow_except(EVERY_STAGE, "speed", "stage 3"))
def test_two_hosts_of_two_ranks_match_ddp(setup):
    def run():
        expected = once(lambda: outcome(fit(Task(), oracle(), max_steps=3)))
        with patch("socket.gethostname", lambda: "abab"[rank()]):
            assert_close(outcome(fit(Task(), strategy(setup), max_steps=3)), expected)

    on_live_ranks(4, run)


def test_replicas_match_ddp_where_one_group_has_a_host_to_itself_and_another_spans_two():
    def run():
        socket.gethostname = lambda: "aaab"[rank()]
        expected = outcome(fit(Task(), oracle(), max_steps=2))
        assert_close(outcome(fit(Task(), speed(shard_size=2), max_steps=2)), expected)

    on_ranks(4, run, timeout=60)


def test_training_goes_on_after_a_failed_pass_on_hosts_of_different_sizes():
    def run():
        socket.gethostname = lambda: "aaab"[rank()]
        expected = fit(CatchesFailures(None), oracle(), max_steps=3).state_dict()
        for ours in (speed(), speed(shard_size=2)):
            assert_close(fit(CatchesFailures(["first"] * 4), ours, max_steps=3).state_dict(), expected)

    on_ranks(4, run, timeout=60)


def test_a_pass_that_fails_on_one_rank_alone_is_an_error_on_all():
    class FailsAlone(CatchesFailures):
        def training_step(self, batch, index):
            return super().training_step(batch, index if rank() else 0)

    def run():
        with pytest.raises(RuntimeError, match="out of step"):
            fit(FailsAlone(["head"] * 3), speed())

    on_ranks(3, run, timeout=60)


def test_ranks_share_memory_though_that_takes_more_descriptors_than_their_soft_limit():
    def run():
        import resource

        def link(*args):
            hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 3, hard))
            return sockets.link(*args)

        groups.link = link
        return connect("aa").hosts

    assert on_ranks(2, run) == [[[0, 1]]] * 2


def descriptor_limit(soft=None):
    import resource

    if soft is not None:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def test_the_descriptor_limit_is_put_back_when_the_last_links_close():
    def run():
        descriptor_limit(300)
        first, second = connect("aa"), connect("aa")
        raised = descriptor_limit()
        first.close()
        assert descriptor_limit() == raised > 300
        second.close()
        assert descriptor_limit() == 300

        on_two_hosts = connect("ab")
        assert descriptor_limit() == 300
        on_two_hosts.close()

    on_ranks(2, run)


def test_a_descriptor_limit_that_user_code_sets_while_links_are_open_is_kept():
    def run():
        descriptor_limit(300)
        ranks = connect("aa")
        descriptor_limit(900)
        ranks.close()
        assert descriptor_limit() == 900

        descriptor_limit(300)
        first = connect("aa")
        descriptor_limit(400)
        second = connect("aa")
        assert descriptor_limit() > 400
        first.close()
        second.close()
        assert descriptor_limit() == 400

    on_ranks(2, run)


def test_a_rank_that_gets_far_ahead_of_its_reader_waits_for_it():
    def run():
        ranks, values = connect("aa"), torch.arange(2000.0) * (rank() == 0)
        time.sleep(0.3 * rank())
        for value in values.split(1):
            ranks.pass_around({0: [value], 1: []}).wait()
        ranks.host_max([0])
        return values.tolist()

    assert on_ranks(2, run, timeout=60) == [list(range(2000))] * 2


def test_letting_go_of_many_messages_does_not_wait_for_their_sender():
    def run():
        ranks, read = connect("aa", seconds=600), []
        for _ in range(600):
            read.append(ranks.pass_around({0: [torch.ones(1)], 1: [torch.ones(1)]}))
            read[-1].wait()
        read.clear()
        for _ in range(5):
            ranks.host_max([0])
            ranks.gather_shards(torch.ones(64))
        return len(ranks._messages.outbox._taken)

    assert max(on_ranks(2, run, timeout=60)) <= 2


def no_room():
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))


def turned_off():
    os.environ["SPEED_SHARED_MEMORY"] = "0"


def another_user():
    os.geteuid = lambda: 54321


@pytest.mark.parametrize("obstacle", [no_room, turned_off, another_user])
def test_ranks_fall_back_to_gloo_if_one_cannot_share(obstacle):
    def run():
        if rank() == 1:
            obstacle()
        ranks = connect("aa")
        check_collectives(ranks)
        return ranks.hosts, segments()

    assert on_ranks(2, run) == [([[0], [1]], [])] * 2


def test_segments_are_private_have_no_name_do_not_grow_and_end_with_the_group():
    def run():
        before = psutil.Process().num_fds()
        ranks, largest = connect("aa"), 0
        for _ in range(200):
            ranks.reduce_scatter(ranks.outgoing(2**16, torch.float32).fill_(1), lambda parts: None).wait()
        assert segments()
        assert not any(os.get_inheritable(int(path.name)) for path in segments())
        for status in map(os.stat, segments()):
            assert (status.st_mode & 0o777, status.st_nlink) == (0o600, 0)
            largest = max(largest, status.st_blocks * 512)
        ranks.close()
        return largest, segments(), psutil.Process().num_fds() - before

    for largest, left, opened in on_ranks(2, run):
        assert 2**18 <= largest <= 3 * 2**18
        assert not left and opened <= 0


def test_a_killed_rank_is_an_error_at_once_though_its_worker_lives_on():
    def run():
        ranks = connect("aa", seconds=600)
        if rank() == 1:
            if os.fork() == 0:
                # Like a DataLoader's worker, it outlives its rank: here, until the other has written its result.
                while Path("store").exists() and not Path("0").exists():
                    time.sleep(0.05)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RuntimeError, match="rank 1, on this host, has died"):
            ranks.gather_shards(torch.ones(64))

    assert outcomes_on_ranks(2, run, timeout=60) == [(True, None), (False, "died with status -9")]


def test_waiting_for_a_silent_rank_sleeps_and_times_out():
    def run():
        ranks = connect("aa")
        if rank() == 0:
            ranks._messages.inboxes[1]._timeout = timedelta(seconds=1)
            before = time.thread_time()
            with pytest.raises(RuntimeError, match="Timed out after 0:00:01 waiting for rank 1"):
                ranks.gather_shards(torch.ones(64))
            assert time.thread_time() - before < 0.5
        ranks.host_max([0])

    on_ranks(2, run)


def test_what_a_rank_sent_before_it_closed_still_arrives():
    def run():
        ranks = connect("aa")
        ranks.gather_shards(torch.ones(64))
        whole = torch.full((128,), float(rank()))
        transfer = ranks.all_gather(whole)
        if rank() == 1:
            transfer.wait()
        torch.distributed.barrier()
        if rank() == 1:
            ranks._messages.close()
        torch.distributed.barrier()
        if rank() == 0:
            transfer.wait()
        return whole.tolist()

    assert on_ranks(2, run) == [[0.0] * 64 + [1.0] * 64] * 2
