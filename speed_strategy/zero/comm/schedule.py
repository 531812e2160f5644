"""Makes GPU ranks queue the same collectives in the same order, whatever user code does on each.

A queued collective that waits for a rank can block every CUDA call in its process, since loading a kernel or freeing
memory waits for running kernels. If the missing rank is waiting to read a shard from this process, they deadlock. Two
rules prevent that:

1. A rank queues a collective only after all ranks have agreed to it on the host, and only from the thread that
   computes.
2. A rank that reads from others, or waits long for them, first queues all that it has agreed to. That also frees a rank
   whose NCCL call blocks on the host, as it does until the ranks have connected.

Where they can, the ranks agree on a *run* of collectives at once: the reductions of a backward pass, or at stage 3 all
that a pass has asked for twice in a row. Otherwise they vote on each collective.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple

from speed_strategy._compat import current_graph_task_id
from speed_strategy.zero.comm.gloo import FIRST_TAG, FOREVER, integers
from speed_strategy.zero.comm.small_messages import Patience, SmallMessages
from speed_strategy.zero.comm.streams import AsyncWork
from speed_strategy.zero.profiling import labelled, waiting

# Message tags.
_REMINDER, _COMPARING = range(FIRST_TAG, FIRST_TAG + 2)
_STOP = -1

# What a rank may vote for. A positive number is the key of a bucket to all-gather, and the user's collectives count
# down from `_MEET`.
_REDUCE, _CANCEL, _MEET = 0, -1, -2
_KEYS = 2**31
# How many seconds a rank waits for the others' votes: usually, and after they have just been absent.
_PATIENCE, _IMPATIENCE = 2.0, 0.01
# Longer, since a reduction that is put off keeps a full bucket of gradients in memory.
_PATIENCE_TO_REDUCE = 60.0


class Votes:
    """Rounds of voting on the host, which can finish even while a rank is busy in user code.

    A round is one max all-reduce. A rank that has waited too long sends the others a reminder, over the gloo `group`.
    On each rank that has yet to vote, a background thread then casts the `absent` vote.
    """

    def __init__(self, messages: SmallMessages, group: Any) -> None:
        self._messages, self._group, self._timeout = messages, group, messages.timeout
        self._others = [(group.rank() + step) % group.size() for step in range(1, group.size())]
        self._round = 0
        self._casting = threading.Lock()
        self._thread: threading.Thread | None = None

    def start(self, absent: Callable[[], Sequence[int]]) -> None:
        # This thread sleeps until a reminder comes, and makes no CUDA call. The ranks that have voted wait for it.
        self._thread = threading.Thread(target=self._answer, args=(absent,), name="speed-strategy-votes", daemon=True)
        self._thread.start()

    @labelled("vote")
    def cast(self, values: Sequence[int], patience: float | None) -> Sequence[int]:
        """Vote, and return the round's result. After `patience` seconds, unless that is None, remind the others."""
        reminders: list[Any] = []

        def remind() -> None:
            if not reminders:
                reminders.extend(self._group.send([integers(number)], rank, _REMINDER) for rank in self._others)

        with self._casting, waiting():
            number = self._round
            outcome = self._join(values, None if patience is None else Patience(patience, remind))
        # Without the lock: the threads that are to take these may be waiting for their own.
        self._finish(reminders)
        return outcome

    def start_comparing(self, others: Sequence[int], value: int, turn: int) -> Callable[[], int]:
        """Exchange a value with some ranks, outside the rounds. Returns a function that waits for the highest."""
        theirs = {rank: integers(0) for rank in others}
        transfers = [self._group.recv([received], rank, _COMPARING + turn) for rank, received in theirs.items()]
        transfers += [self._group.send([integers(value)], rank, _COMPARING + turn) for rank in others]

        def highest() -> int:
            self._finish(transfers)
            return max([value, *map(int, theirs.values())])

        return highest

    def close(self) -> None:
        """All ranks call this together. gloo can't send to itself, so each ends the next one's thread."""
        if self._thread is not None:
            # If a failing rank has closed the connections, the thread ends with this rank's own.
            try:
                self._finish([self._group.send([integers(_STOP)], self._others[0], _REMINDER)])
            except RuntimeError:
                return
            self._thread.join(self._timeout.total_seconds())

    def _join(self, values: Sequence[int], patience: Patience | None) -> Sequence[int]:
        self._round += 1
        return self._messages.highest(values, patience)

    def _finish(self, transfers: Sequence[Any]) -> None:
        for work in transfers:
            work.wait(self._timeout)

    def _answer(self, absent: Callable[[], Sequence[int]]) -> None:
        # A broken connection means that a rank has died. The computing thread reports it at its next collective.
        with suppress(RuntimeError):
            while True:
                self._group.recv_anysource([number := integers(0)], _REMINDER).wait(FOREVER)
                if number == _STOP:
                    return
                # The rank may be casting this vote itself by now, and other reminders must not wait for that.
                while number == self._round:
                    if self._casting.acquire(timeout=_IMPATIENCE):
                        try:
                            if number == self._round:
                                self._join(absent(), None)
                        finally:
                            self._casting.release()


class _Vote(NamedTuple):
    """One rank's vote, or a round's result, which has the highest of each field."""

    absent: int = 0
    # Whether the engine is waiting for the other ranks.
    meeting: int = 0
    # How many collectives the rank has queued: the user's, and those of this schedule.
    users: int = 0
    issued: int = 0
    cancels: int = 0
    # The all-gather that is wanted. Earlier requests of a pass are higher, so a rank that is behind catches up.
    gather: int = 0
    # Each with its negation, which shows whether all ranks have said the same.
    want: int = 0
    negated_want: int = 0
    run: int = 0
    negated_run: int = 0

    @property
    def unanimous(self) -> bool:
        return not self.absent and self.want == -self.negated_want


def in_backward() -> bool:
    return current_graph_task_id() != -1


class Schedule:
    """Decides when each collective is queued. Without `votes`, as on CPUs and on one rank, that is at once."""

    def __init__(self, votes: Votes | None, timeout: timedelta) -> None:
        self.votes, self._timeout = votes, timeout
        # The fetcher and the reducer set these. They start the all-gather with a given key, and the pass's next
        # reduction.
        self.start_gather: Callable[[int], AsyncWork] | None = None
        self.start_reduction: Callable[[], None] | None = None
        self._learns = False
        self.thread = threading.get_ident()
        self._agreed: deque[int] = deque()
        self._issued = self._users = self.sync_points = 0
        self._meeting = self._others_wait = False
        self._impatient: set[bool] = set()
        # The collectives that this rank has asked for in this run, and how the run began. For each beginning, `_runs`
        # has the last run, and whether it was the same as the one before.
        self._wanted: list[int] = []
        self._beginning: Any = None
        self._runs: dict[Any, tuple[list[int], bool]] = {}

    def start(self) -> None:
        if self.votes is not None:
            self.votes.start(self._absent)

    def close(self) -> None:
        votes, self.votes, self.start_gather = self.votes, None, None
        if votes is not None:
            votes.close()

    @property
    def computing(self) -> bool:
        """Whether this is the thread that trains, or autograd's."""
        return threading.get_ident() == self.thread or in_backward()

    # The engine's collectives

    def gather(self, key: int) -> AsyncWork | None:
        """Start an all-gather. Returns None if a rank is absent, and the shards must be read from their owners."""
        return self._issue(key) if self.computing else None

    def reduce(self) -> bool:
        """Start the next reduction. Returns False if it must be put off."""
        return self._issue(_REDUCE) is not None

    def agree_to_reduce(self, count: int) -> None:
        """Note that the ranks have agreed on a pass's buckets. Unless it also all-gathers, it needs no more votes."""
        if self.votes is not None and self.start_gather is None:
            self._agreed.extend([_REDUCE] * count)

    def catch_up(self) -> None:
        """Queue all that is agreed. A bucket that is reduced too early is sent again at the end of its pass."""
        while self._agreed and self.computing:
            self._start_next().wait()

    def unblock_others(self) -> None:
        """Call this again and again while waiting long for ranks that may be waiting for a collective of the engine's.

        CPU ranks agree on nothing ahead, but one waits for its reductions, also of a bucket that isn't ready here.
        """
        if self.votes is not None:
            self.catch_up()
        elif self.start_reduction is not None:
            self.start_reduction()

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Surround a training pass. Runs are agreed ahead only inside one, since only there is their end known."""
        self.end_run()
        before, self._learns = self._learns, True
        try:
            yield
        except BaseException:
            self.abandon_run()
            raise
        finally:
            self._learns = before
        self.end_run()

    def abandon_run(self) -> None:
        """End the run after a failure, which may be another rank's death."""
        with suppress(RuntimeError):
            self.end_run()
        with suppress(RuntimeError):
            if self._others_wait:
                self.catch_up()
        self._agreed.clear()

    def note_failure(self) -> None:
        """Note that another rank has failed but is alive. It has queued all that is agreed, and won't vote again."""
        self._others_wait = True

    def end_run(self) -> None:
        if self._beginning is not None:
            last, _ = self._runs.get(self._beginning, ([], False))
            self._runs[self._beginning] = self._wanted, self._wanted == last
        self._wanted, self._beginning = [], None
        if self._agreed:
            self._vote(_CANCEL, _PATIENCE)

    def forget_runs(self) -> None:
        """Forget the learnt runs, whose keys mean nothing once the buckets are planned again."""
        self._runs.clear()
        self._wanted, self._beginning = [], None

    def meet(self) -> None:
        """Wait until all ranks are about to queue the same collective, and gather for the others meanwhile."""
        while self.votes is not None:
            if self._vote(_MEET, _PATIENCE if self._agreed else None).unanimous:
                return

    @contextmanager
    def on_host(self) -> Iterator[None]:
        """Surround a collective on the host, at a point in the step where no run may go on."""
        self.sync_points += 1
        self.end_run()
        if self.start_gather is not None:
            self.meet()
        self._meeting = True
        try:
            yield
        finally:
            self._meeting = False

    # The user's collectives

    def meet_for_user(self) -> None:
        """Like `meet`, before a user's collective.

        On a GPU a collective doesn't block, so ranks may queue it at different points of the step.
        """
        patience, deadline = _PATIENCE, time.monotonic() + self._timeout.total_seconds()
        while self.votes is not None and time.monotonic() < deadline:
            outcome = self._vote(_MEET - 1 - self._users, patience)
            if outcome.unanimous or outcome.users > self._users or (outcome.meeting and not outcome.gather):
                break
            patience = min(2 * patience, _PATIENCE_TO_REDUCE) if outcome.absent else patience
        self._users += 1

    def meet_some_for_user(self, others: Sequence[int]) -> None:
        """Wait for the other ranks of a smaller group, and then queue as much as any of them has."""
        assert self.votes is not None
        # A thread does the waiting, since gloo closes its connections if a wait for a message times out. This thread
        # waits for that one, and meanwhile queues what the late ranks may need.
        with ThreadPoolExecutor(1) as thread:
            arrive = self.votes.start_comparing(others, 0, turn=0)
            arrived = thread.submit(arrive) if self._agreed else None
            late = arrived is not None and not wait([arrived], _PATIENCE).done
            count = self._issued + late * len(self._agreed)
            highest = self.votes.start_comparing(others, count, turn=1)
            self._issue_until(count)
            arrive() if arrived is None else arrived.result()
        self._issue_until(highest())

    # Voting

    def _issue(self, want: int) -> AsyncWork | None:
        if self.votes is None:
            return self._start(want)
        run, reduces = self._expect(want), want == _REDUCE
        while want not in self._agreed:
            patience = _IMPATIENCE if reduces in self._impatient else _PATIENCE_TO_REDUCE if reduces else _PATIENCE
            outcome = self._vote(want, patience, run)
            if outcome.absent:
                self._impatient.add(reduces)
            if outcome.absent or not (outcome.gather or outcome.unanimous):
                return None
        while self._agreed[0] != want:
            self._start_next().wait()
        return self._start_next()

    def _expect(self, want: int) -> list[int]:
        """The run that this request begins, if that has been the same twice in a row."""
        self._wanted.append(want)
        if len(self._wanted) > 1 or not self._learns:
            return []
        self._beginning = in_backward(), self.start_reduction is not None, want
        run, repeated = self._runs.get(self._beginning, ([], False))
        return run if repeated else []

    def _vote(self, want: int, patience: float | None, run: Sequence[int] = ()) -> _Vote:
        """Vote, and act on the result as every rank does. If `want` is agreed to, it is left in `_agreed`."""
        assert self.votes is not None
        gather = (_KEYS - len(self._wanted)) * _KEYS + want if want > 0 else 0
        digest = hash(tuple(run)) % 2**62 if run else 0
        mine = _Vote(0, want == _MEET, self._users, self._issued, want == _CANCEL, gather, want, -want, digest, -digest)
        outcome = _Vote(*self.votes.cast(mine, patience))
        if outcome.absent:
            self.catch_up()
            return outcome
        self._impatient.clear()
        self._issue_until(outcome.issued)
        if outcome.cancels:
            self._agreed.clear()
        if run and outcome.run == -outcome.negated_run:
            self._agreed.extend(run)
        elif outcome.gather or (outcome.unanimous and want == _REDUCE):
            self._agreed.appendleft(outcome.gather % _KEYS if outcome.gather else _REDUCE)
            if self._agreed[0] != want:
                self._start_next().wait()
        return outcome

    def _absent(self) -> _Vote:
        # Two ranks that had both stopped waiting might never meet again.
        self._impatient.clear()
        return _Vote(absent=True, meeting=self._meeting, users=self._users)

    def _issue_until(self, count: int) -> None:
        while self._issued < count:
            self._start_next().wait()

    def _start_next(self) -> AsyncWork:
        """Start the next agreed collective. If that fails, as when out of memory, it stays owed to the others."""
        work = self._start(self._agreed[0])
        self._agreed.popleft()
        self._issued += 1
        return work

    def _start(self, collective: int) -> AsyncWork:
        if collective != _REDUCE:
            assert self.start_gather is not None
            return self.start_gather(collective)
        assert self.start_reduction is not None
        self.start_reduction()
        return AsyncWork()
