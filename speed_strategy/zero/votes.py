"""Rounds of voting on the host, which can end without the help of a rank that is busy with other things."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from speed_strategy.zero.labels import labelled
from speed_strategy.zero.waits import FOREVER, waiting

# gloo numbers its own messages from zero.
_REMINDER, _COMPARING = range(2**30, 2**30 + 2)
_STOP = -1


class Votes:
    """A round is one all-reduce over a gloo group, which gives the highest of each value.

    A rank that loses patience reminds the others. On each that has yet to vote, a thread casts the `absent` vote. That
    thread sleeps until then, and makes no CUDA call.
    """

    def __init__(self, group: Any, timeout: timedelta) -> None:
        self._group, self._timeout = group, timeout
        self._others = [(group.rank() + step) % group.size() for step in range(1, group.size())]
        self._round = 0
        self._casting = threading.Lock()
        self._thread: threading.Thread | None = None

    def start(self, absent: Callable[[], Sequence[int]]) -> None:
        self._thread = threading.Thread(target=self._answer, args=(absent,), name="speed-strategy-votes", daemon=True)
        self._thread.start()

    @labelled("vote")
    def cast(self, values: Sequence[int], patience: float | None) -> list[int]:
        """`patience` is in seconds. With None, the round ends when all ranks have come, or another loses patience."""
        outcome = _integers(*values)
        with self._casting:
            number, work = self._round, self._join(outcome)
        with waiting():
            if patience is not None:
                with suppress(RuntimeError):  # A time-out leaves the work running. Any other error comes again below.
                    work.wait(timedelta(seconds=patience))
                if not work.is_completed():
                    self._finish([self._group.send([_integers(number)], rank, _REMINDER) for rank in self._others])
            work.wait()
        return outcome.tolist()

    def start_comparing(self, others: Sequence[int], value: int, turn: int) -> Callable[[], int]:
        """Exchange a value with some of the others, outside the rounds. The result waits, and gives the highest."""
        theirs = {rank: _integers(0) for rank in others}
        works = [self._group.recv([received], rank, _COMPARING + turn) for rank, received in theirs.items()]
        works += [self._group.send([_integers(value)], rank, _COMPARING + turn) for rank in others]

        def highest() -> int:
            self._finish(works)
            return max([value, *map(int, theirs.values())])

        return highest

    def close(self) -> None:
        """All ranks call this together. gloo can't send to itself, so each ends the next one's thread."""
        if self._thread is not None:
            # If a failing rank has closed the connections, the thread ends with this rank's own.
            try:
                self._finish([self._group.send([_integers(_STOP)], self._others[0], _REMINDER)])
            except RuntimeError:
                return
            self._thread.join(self._timeout.total_seconds())

    def _join(self, values: Tensor) -> Any:
        self._round += 1
        return self._group.allreduce([values], dist.ReduceOp.MAX)

    def _finish(self, works: Sequence[Any]) -> None:
        for work in works:
            work.wait(self._timeout)

    def _answer(self, absent: Callable[[], Sequence[int]]) -> None:
        # A broken connection means that a rank has died. The computing thread reports it at its next collective.
        with suppress(RuntimeError):
            while True:
                self._group.recv_anysource([number := _integers(0)], _REMINDER).wait(FOREVER)
                if number == _STOP:
                    return
                with self._casting:
                    works = [self._join(_integers(*absent()))] if number == self._round else []
                self._finish(works)


def _integers(*values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu")
