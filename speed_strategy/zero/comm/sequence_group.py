"""The ranks that split each sequence between them: how they agree to run a pass together, and what they exchange."""

import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from enum import Enum, IntEnum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from speed_strategy._compat import backend_collectives
from speed_strategy.zero.comm.groups import ProcessGroups
from speed_strategy.zero.comm.schedule import Votes
from speed_strategy.zero.comm.small_messages import SmallMessages
from speed_strategy.zero.profiling import labelled, waiting


class Pass(IntEnum):
    """Of two that meet, the higher waits on, and the lower goes ahead alone."""

    WITHOUT_GRADIENTS = auto()
    FORWARD = auto()
    BACKWARD = auto()


class Meeting(Enum):
    TOGETHER = auto()
    OTHER_INPUTS = auto()
    ALONE = auto()


# How many seconds a rank waits for one that may only be late. A backward pass can't go ahead alone.
_PATIENCE = {Pass.WITHOUT_GRADIENTS: 10.0, Pass.FORWARD: 60.0}
# The seconds between two looks at the others, and those after which one of them may be waiting for this rank.
_GLANCE, _LONG = 0.05, 2.0


class _Vote(NamedTuple):
    """One rank's vote, or a round's result, which has the highest of each field."""

    absent: int = 0
    # How many sync points the rank has entered. One that is ahead can't come, since it is waiting there for this one.
    sync_points: int = 0
    negated_sync_points: int = -(2**62)
    kind: int = 0
    negated_kind: int = 0
    digest: int = 0
    negated_digest: int = 0


class SequenceGroup:
    """`size` ranks in a row, of which this one is number `rank`. All ranks make theirs at once, and `ranks` ends it."""

    def __init__(self, ranks: ProcessGroups, size: int) -> None:
        self.size, self.rank, self._ranks = size, ranks.world_rank % size, ranks
        members = [list(range(first, first + size)) for first in range(0, ranks.world, size)]
        self._others = [rank for rank in members[ranks.world_rank // size] if rank != ranks.world_rank]
        self._collectives: Any = backend_collectives(ranks.new_group(members, None), ranks.device)
        voters = ranks.new_group(members, "gloo")
        # A pass has few votes, so they all go over gloo, as if each rank had a host to itself.
        self._messages = SmallMessages(self.rank, ranks.timeout)
        self._messages.use([[rank] for rank in range(size)], voters)
        self._votes: Any = Votes(self._messages, voters)
        self._votes.start(lambda: _Vote(absent=True, sync_points=ranks.schedule.sync_points))
        # Until the next sync point, a rank that has waited in vain doesn't wait again, as in a loop of its own.
        self._gave_up_at = -1
        ranks.closing.callback(self._close)

    def _close(self) -> None:
        self._votes.close()
        self._messages.close()
        self._votes = self._collectives = None

    @property
    def is_usable(self) -> bool:
        """Whether the run goes on, and this is the thread that may issue collectives."""
        return self._votes is not None and self._ranks.schedule.computing

    def meet(self, kind: Pass, digest: int) -> Meeting:
        """Learn whether the others are about to run the same pass, on the inputs that have this digest."""
        points, start = self._ranks.schedule.sync_points, time.monotonic()
        hurries = self._gave_up_at == points and kind is not Pass.BACKWARD
        patience = 0 if hurries else _PATIENCE.get(kind, self._ranks.timeout.total_seconds())
        mine = _Vote(False, points, -points, kind, -kind, digest, -digest)
        # A rank may go ahead alone at any time, since ranks go together only after a round in which all have voted.
        while True:
            outcome, waited = _Vote(*self._votes.cast(mine, _GLANCE)), time.monotonic() - start
            if not outcome.absent and outcome.kind == -outcome.negated_kind:
                self._gave_up_at = -1
                return Meeting.TOGETHER if outcome.digest == -outcome.negated_digest else Meeting.OTHER_INPUTS
            if outcome.kind > kind or outcome.sync_points > -outcome.negated_sync_points:
                return Meeting.ALONE
            if outcome.absent and waited >= patience:
                self._gave_up_at = points
                return Meeting.ALONE
            if waited > _LONG:
                self._ranks.schedule.unblock_others()

    @labelled("all_to_all")
    def all_to_all(self, tensor: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Send each rank some of the rows in turn, and return those from each. The ranks must have met for the pass."""
        if self._votes is None:
            raise RuntimeError("sequence_parallel has split this forward pass, so its backward can't follow the run.")
        schedule = self._ranks.schedule
        rows = tensor.contiguous().view(len(tensor), -1).view(torch.uint8)
        result = tensor.new_empty(sum(received), *tensor.shape[1:])
        # To the schedule it is one of the user's collectives, since the model decides when it comes.
        if schedule.votes is not None:
            schedule.meet_for_user() if self.size == self._ranks.world else schedule.meet_some_for_user(self._others)
        target = result.view(len(result), -1).view(torch.uint8)
        work = self._collectives.all_to_all(target, rows, list(received), list(sent))
        with waiting():
            patience = _LONG
            while tensor.is_cpu and not work.is_completed():
                with suppress(RuntimeError):  # A time-out leaves the work running. Any other error comes again below.
                    work.wait(timedelta(seconds=patience))
                if not work.is_completed():
                    schedule.unblock_others()
                    patience = _GLANCE
            work.wait()
        return result
