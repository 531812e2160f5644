"""Ends a run in which a rank has raised an exception or has died.

A failing rank stays alive, since the others need its shards. It tells them that it has failed. If they don't fail too,
it closes the connections on which they would wait for it, so that they raise. Only the shard server's group is left
open.
"""

import logging
import sys
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from speed_strategy._compat import world
from speed_strategy.zero.comm.gloo import close_connections
from speed_strategy.zero.comm.groups import ProcessGroups, is_ours
from speed_strategy.zero.comm.shard_server import ShardServer

# In seconds. Ranks that fail within `_GRACE` of each other count as failing together. `_PATIENCE` is how long a failed
# rank waits for the rest.
_GRACE, _PATIENCE = 3.0, 60.0
_POLL = 0.25
# The messages that a failing rank sends, in this order. It repeats each until the others have sent it too.
_FAILED, _IMPATIENT, _READY, _LEAVING = range(4)
# Flags in the value of `_READY`.
_CUT_OFF, _TORN = 1, 2

_log = logging.getLogger("speed_strategy")


@dataclass(frozen=True)
class Failure:
    # Whether all ranks have failed at one position, with their connections intact. Only then may they run collectives.
    together: bool
    dead: frozenset[int]
    # Whether some rank was in the middle of an update, so that the shards may be of different steps.
    torn: bool

    @property
    def is_intact(self) -> bool:
        return not self.dead and not self.torn


class RollCall:
    """Finds out, through the shard server's messages, which other ranks have failed or died."""

    def __init__(self, ranks: ProcessGroups, shard_server: ShardServer) -> None:
        self._ranks, self._shard_server = ranks, shard_server
        self._others = set(range(ranks.world)) - {ranks.world_rank}
        self._present: set[int] = set()
        self._position = 0
        self._earlier: list[int] | None = None
        self._waiting_at: tuple[Any, int, float] | None = None
        shard_server.on_message[_FAILED] = ranks.schedule.note_failure
        shard_server.on_message[_IMPATIENT] = self._leave_a_hopeless_collective

    @property
    def failed_first(self) -> list[int]:
        """The ranks that failed before this one. Empty if a rank has died, since its death is then the cause."""
        earlier = sorted(self._shard_server.heard[_FAILED].copy()) if self._earlier is None else self._earlier
        return [] if self._shard_server.dead else earlier

    def announce(self, position: int) -> None:
        """Tell the other ranks that this one has failed. Only their server threads take part."""
        self._position = position
        self._earlier = self.failed_first
        # Without a shorter timeout, an unreachable host would be waited for in full a second time.
        self._shard_server.timeout = min(self._shard_server.timeout, timedelta(seconds=_PATIENCE))
        self._shard_server.publish(for_good=True)
        self._shard_server.tell(self._others, _FAILED, position)

    def take(self, torn: bool) -> Failure:
        """After `announce`, wait for the other ranks to fail too, and force them to if they don't."""
        shard_server, cut_off = self._shard_server, False
        if shard_server.dead or self._wait(self._others, _FAILED, _FAILED, self._position, _GRACE) or shard_server.dead:
            if not shard_server.heard[_FAILED] and not shard_server.dead:
                # A launcher may end this process before Python prints the error.
                _log.error(
                    "speed: Rank %d has failed, and is stopping the others.", self._ranks.world_rank, exc_info=True
                )
            cut_off = True
            self._ranks.cut_off()
            self._wait(self._others, _FAILED, _IMPATIENT, 0, shard_server.timeout.total_seconds())
        self._present = self._others & shard_server.heard[_FAILED].keys()
        flags = _CUT_OFF * cut_off + _TORN * torn
        shard_server.tell(self._others, _READY, flags)
        late = self._wait(self._present, _READY, _READY, flags, self._ranks.timeout.total_seconds())
        for theirs in shard_server.heard[_READY].copy().values():
            flags |= theirs
        positions = {self._position, *shard_server.heard[_FAILED].copy().values()}
        together = not (flags & _CUT_OFF or late or shard_server.dead) and len(positions) == 1
        return Failure(together, frozenset(shard_server.dead), bool(flags & _TORN))

    def leave(self) -> bool:
        """Wait until the others have taken what they need. Returns whether all ranks have come."""
        self._shard_server.tell(self._others, _LEAVING, 0)
        late = self._wait(self._present, _LEAVING, _LEAVING, 0, self._ranks.timeout.total_seconds())
        return not late and self._others <= self._shard_server.heard[_LEAVING].keys()

    def _wait(self, ranks: set[int], awaited: int, message: int, value: int, seconds: float) -> set[int]:
        """Wait for `awaited` from `ranks`, and return the live ones that haven't sent it.

        Meanwhile `message` is sent again and again, since a send that fails shows that a rank has died.
        """
        shard_server, start = self._shard_server, time.monotonic()
        while missing := ranks - shard_server.dead - shard_server.heard[awaited].copy().keys():
            # A rank that is reading shards may be saving them, in a handler of its own.
            if time.monotonic() > max(start, shard_server.last_served if message == _IMPATIENT else 0) + seconds:
                break
            if not shard_server.news.wait(_POLL):
                shard_server.tell(missing, message, value)
            shard_server.news.clear()
        return missing

    def _leave_a_hopeless_collective(self) -> None:
        """Close the user's process groups if this rank is stuck in one. This runs on the shard server's thread."""
        frame, now = sys._current_frames().get(self._ranks.schedule.thread), time.monotonic()
        if frame is None or not frame.f_globals.get("__name__", "").startswith("torch.distributed"):
            self._waiting_at = None
        elif self._waiting_at is None or self._waiting_at[:2] != (frame, frame.f_lasti):
            self._waiting_at = frame, frame.f_lasti, now
        elif now - self._waiting_at[2] > _GRACE / 2:
            self._waiting_at = None
            for group in [*world.pg_map]:
                if not is_ours(group):
                    close_connections(group)
