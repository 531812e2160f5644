"""The lock that lets user code read weights, gradients and optimizer state from its own threads."""

import threading
from collections.abc import Callable

from speed_strategy.zero.comm.schedule import Schedule


class StateLock:
    """Held by whoever fetches sharded values, and by the engine while it changes them.

    The engine takes it before the sync point that lets other ranks write to their shards, and keeps it until it has
    published its own. So whoever holds it reads shards that are all of the same step.
    """

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._condition = threading.Condition(threading.RLock())

    def __enter__(self) -> None:
        if not self.try_to_acquire():
            # The holder may be reading from a rank that waits for a collective of this one's.
            self._schedule.catch_up()
            self._condition.acquire()

    def release(self, *_: object) -> None:
        self._condition.release()

    __exit__ = release

    def try_to_acquire(self) -> bool:
        return self._condition.acquire(blocking=False)

    def wait_for(self, condition: Callable[[], bool], seconds: float) -> None:
        self._condition.wait_for(condition, seconds)

    def notify(self) -> None:
        self._condition.notify_all()
