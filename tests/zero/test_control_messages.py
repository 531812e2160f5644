"""The small all-reduces on the host: over sockets within a host, and over gloo between hosts and in their place."""

import os
import signal
import socket
import sys
import threading
import time
from contextlib import closing, contextmanager
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import numpy
import psutil
import pytest
import torch
from support.cases import slow_except
from support.live_ranks import on_live_ranks
from support.ranks import on_ranks, outcomes_on_ranks, rank

from speed_strategy.zero.comm import groups, sockets
from speed_strategy.zero.comm.control import ControlAllReduce, SyncPoint, UnevenPasses
from speed_strategy.zero.comm.groups import ProcessGroups

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere ranks use gloo")
LAYOUTS = slow_except(["aaa", "aab", "abc", "aba", "abb"], "aaa", "aab", "abc")


def connect(names, seconds=30, as_gpus=False):
    with (
        patch.object(socket, "gethostname", lambda: names[rank()]),
        patch.object(groups, "_POINT_TO_POINT", () if as_gpus else groups._POINT_TO_POINT),
    ):
        return ProcessGroups(torch.device("cpu"), len(names), timedelta(seconds=seconds))


def numbers(owner, turn, count):
    return torch.randint(-(2**62), 2**62, (count,), generator=torch.Generator().manual_seed(100 * turn + owner))


def check_all_reduces(ranks):
    for turn, count in enumerate((1, 25, 100, 25)):
        everyone = torch.stack([numbers(owner * (turn < 3), turn, count) for owner in range(ranks.world)])
        assert list(ranks.small_max(everyone[rank()].tolist())) == everyone.amax(0).tolist()
    # Each order of adding these gives another sum.
    terms = torch.tensor([1.0, 2.0**53, 1.0], dtype=torch.float64)[: ranks.world]
    totals = ranks.host_gather(ranks.sum(terms[rank()]).item())
    assert totals == [totals[0]] * ranks.world and totals[0] == pytest.approx(2.0**53, abs=2)
    for special in (torch.inf, torch.nan):
        total = ranks.sum(torch.tensor(special if rank() else 1.0, dtype=torch.float64))
        torch.testing.assert_close(total.item(), special, equal_nan=True)


@pytest.mark.parametrize("names", LAYOUTS)
def test_all_ranks_get_the_highest_values_and_one_sum_however_they_are_spread(names):
    def run():
        with closing(connect(names)) as ranks:
            check_all_reduces(ranks)

    on_live_ranks(3, run)


@pytest.mark.parametrize("without", ["Linux", "sockets", "a descriptor to spare"])
def test_ranks_use_gloo_if_one_has_no_unix_sockets(without):
    def run():
        obstacle = {
            "Linux": patch.object(sockets, "sys", type("Other", (), {"platform": "win32"})),
            "sockets": patch.dict(os.environ, SPEED_SHARED_MEMORY="0"),
            "a descriptor to spare": patch.object(socket, "send_fds", create=True, side_effect=OSError(24, "Too many")),
        }[without]
        with obstacle if rank() == 1 else patch.dict(os.environ):
            ranks = connect("aaa")
        with closing(ranks):
            check_all_reduces(ranks)
            return ranks._small[0].on_one_host

    assert on_live_ranks(3, run) == [False] * 3


@contextmanager
def counting_long_messages(names, width):
    with closing(connect(names)) as ranks, patch.object(ranks, "host_max", wraps=ranks.host_max) as long:
        yield ControlAllReduce(ranks, width), long


@pytest.mark.parametrize("names", ["aaa", "aab"])
def test_columns_of_any_length_are_sent_only_if_they_differ(names):
    def run():
        same, size = [True, False] * 50_000, 100_003
        with counting_long_messages(names, size) as (control, long):
            values = [rank(), -rank(), numpy.bool_(rank() == 1)]
            assert control.highest(SyncPoint.STEP, values, same, [], [5, 0, 7]) == [[2, 0, 1], same, [], [5, 0, 7]]
            assert not long.called
            mine = [*same[:-1], rank() == 2]
            assert control.highest(SyncPoint.STEP, [], mine, [5, 0, 7]) == [[], [*same[:-1], True], [5, 0, 7]]
            assert control.highest(SyncPoint.STEP, [], [rank(), -rank()], [3]) == [[], [2, 0], [3]]
            return long.call_count

    assert on_live_ranks(3, run) == [2] * 3


@pytest.mark.parametrize("names", ["aaa", "aab"])
def test_ranks_at_different_points_all_raise_and_can_go_on(names):
    def run():
        with counting_long_messages(names, 8) as (control, long):
            with pytest.raises(RuntimeError, match="one is stepping an optimizer while another is ending a batch"):
                control.highest(SyncPoint.BATCH_END if rank() == 1 else SyncPoint.STEP, [], [rank()])
            with pytest.raises(UnevenPasses):
                control.highest(SyncPoint.BACKWARD_START if rank() else SyncPoint.CLIP, [], *[[1]] * rank())
            assert not long.called
            return control.highest(SyncPoint.STEP, [rank()])

    assert on_live_ranks(3, run) == [[[2]]] * 3


@on_linux
def test_a_rank_that_clips_alone_is_an_error_on_all():
    def run():
        ranks = connect("aa")
        with pytest.raises(RuntimeError, match="only one is summing a gradient's norm"):
            ranks.sum(torch.ones((), dtype=torch.float64)) if rank() else ranks.small_max([0] * 25)

    on_ranks(2, run, timeout=60)


@on_linux
@pytest.mark.parametrize(("names", "dead"), [("aaa", 1), ("aab", 0), ("aab", 2)])
def test_a_killed_rank_is_an_error_at_once_though_its_worker_lives_on(names, dead):
    def run():
        ranks = connect(names, seconds=600)
        ranks.small_max([0])
        ranks.host_max([0])
        if rank() == dead:
            # gloo's connections stay open in a fork, so only a host's own sockets are put to this test.
            if names == "aaa" and os.fork() == 0:
                while Path("store").exists() and not (Path("0").exists() and Path("2").exists()):
                    time.sleep(0.05)
                os._exit(0)
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RuntimeError, match=r"Connection (closed|reset) by peer"):
            ranks.small_max([0])
        # None may leave before the others have their error, which must not need that.
        Path(f"raised {rank()}").touch()
        while len([*Path().glob("raised *")]) < 2:
            time.sleep(0.05)

    expected = [(False, "died with status -9") if index == dead else (True, None) for index in range(3)]
    assert outcomes_on_ranks(3, run, timeout=60) == expected


@on_linux
def test_a_fork_that_ends_leaves_the_connections_open_and_close_leaves_none():
    def run():
        before = psutil.Process().num_fds()
        with closing(connect("aa", as_gpus=True)) as ranks:
            if (child := os.fork()) == 0:
                try:
                    ranks._small[0].close()
                finally:
                    os._exit(0)
            os.waitpid(child, 0)
            check_all_reduces(ranks)
        return psutil.Process().num_fds() - before

    assert max(on_ranks(2, run, timeout=60)) <= 0


@on_linux
def test_a_wait_sleeps_and_times_out_and_the_late_rank_then_gets_no_stale_values():
    def run():
        ranks = connect("aa")
        if rank() == 0:
            ranks._small[0].timeout = timedelta(seconds=1)
            before = time.thread_time()
            with pytest.raises(RuntimeError, match="Timed out after 0:00:01 waiting for rank 1, on this host"):
                ranks.small_max([5])
            assert time.thread_time() - before < 0.5
        ranks.host_max([0])
        with pytest.raises(RuntimeError, match="has died or left the run"):
            ranks.small_max([0])

    on_ranks(2, run, timeout=60)


@on_linux
def test_a_signal_whose_handler_returns_does_not_end_a_wait():
    def run():
        with closing(connect("aaa")) as ranks:
            before = signal.signal(signal.SIGALRM, lambda *_: None)
            signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
            time.sleep(0.1 * rank())
            highest = list(ranks.small_max([rank()]))
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, before)
        return highest

    assert on_live_ranks(3, run) == [[2]] * 3


@on_linux
def test_a_rank_can_be_cut_off_while_another_thread_waits():
    class Slow(dict):
        """Gives the woken thread time to close the remaining connections itself."""

        def pop(self, *arguments):
            time.sleep(0.1 * (threading.current_thread() is threading.main_thread()))
            return super().pop(*arguments)

    def run():
        ranks, errors = connect("aaa"), []

        def wait():
            try:
                messages.highest([0])
            except Exception as error:
                errors.append(type(error))

        if rank() == 0:
            messages = ranks._small[0]
            messages._incoming = Slow(messages._incoming)
            (thread := threading.Thread(target=wait)).start()
            time.sleep(0.1)
            messages.close()
            thread.join()
        ranks.host_max([0])
        return errors

    assert on_ranks(3, run, timeout=60) == [[RuntimeError], [], []]


@pytest.mark.parametrize("names", LAYOUTS)
def test_threads_vote_for_busy_ranks(names):
    def run():
        with closing(connect(names, as_gpus=True)) as ranks:
            votes, outcomes = ranks.schedule.votes, []
            votes.start(lambda: [1, 0])
            for voter in range(3):
                if rank() == voter:
                    outcomes += votes.cast([0, 7], 0.05)
                ranks.host_max([0])
            return outcomes, list(votes.cast([0, rank()], None))

    assert on_live_ranks(3, run) == [([1, 7], [0, 2])] * 3


def test_a_reminder_is_taken_though_the_rank_has_since_begun_to_vote():
    class Unfair:
        """The voting thread always loses the race for it."""

        def __init__(self, votes):
            self._lock, self._votes = threading.Lock(), votes
            self.release = self._lock.release

        def acquire(self, **options):
            while threading.current_thread() is not threading.main_thread() and self._votes._round < 3:
                time.sleep(0.01)
            return self._lock.acquire(**options)

        __enter__ = acquire

        def __exit__(self, *_):
            self.release()

    def run():
        with closing(connect("aa", seconds=10, as_gpus=True)) as ranks:
            votes, outcomes = ranks.schedule.votes, []
            votes._casting = Unfair(votes)
            votes.start(lambda: [9])
            for pause in (0.2, 0.2, 0):
                time.sleep(pause * rank())
                outcomes += votes.cast([rank()], None if rank() else 0.01)
            return outcomes

    assert on_ranks(2, run, timeout=60) == [[1, 1, 1]] * 2
