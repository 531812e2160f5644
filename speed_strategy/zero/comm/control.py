"""The control all-reduce, which checks at each sync point of a step that all ranks are at the same one."""

import marshal
from collections.abc import Iterable, Sequence
from enum import Enum
from hashlib import blake2b
from itertools import chain, islice
from typing import NoReturn

from speed_strategy.zero.comm.groups import ProcessGroups


class SyncPoint(Enum):
    EPOCH_START = "starting an epoch"
    BATCH_START = "starting a batch"
    BUFFERS = "starting a forward pass that broadcasts buffers"
    BACKWARD_START = "starting a backward pass"
    MICRO_BACKWARD_START = "starting a backward pass that more will follow"
    BACKWARD_END = "ending a backward pass"
    CLIP = "clipping gradients"
    BEFORE_STEP = "about to step an optimizer"
    STEP = "stepping an optimizer"
    LAST_PASS_DONE = "leaving training_step"
    BATCH_END = "ending a batch"
    EPOCH_END = "ending an epoch"
    CHANGE = "changing which parameters it trains"
    COLLECTIVE = "in a collective of Fabric's, such as barrier, all_reduce or save"
    CLOSE = "ending the run"


_STARTS = {SyncPoint.BACKWARD_START, SyncPoint.MICRO_BACKWARD_START}
# A rank at one of these has no backward pass left to run, and can join those of the other ranks.
_WAITING = {SyncPoint.CLIP, SyncPoint.BEFORE_STEP, SyncPoint.LAST_PASS_DONE, SyncPoint.BUFFERS, SyncPoint.COLLECTIVE}
# Room for the values of a message that don't grow with the model.
_VALUES = 8
_MARKS = {point: [int(other is point) for other in SyncPoint] for point in SyncPoint}


class UnevenPasses(Exception):
    """Some ranks are starting a backward pass, and the others have none left to run. All of them raise this."""

    def __init__(self, last: bool) -> None:
        self.last = last


def out_of_step(first: str, second: str) -> RuntimeError:
    return RuntimeError(
        f"The ranks are out of step: one is {first} while another is {second}. Every rank must clip and step the "
        "same optimizers in each batch. For a rank to skip a batch under Lightning, return None from training_step; "
        "with manual optimization, leave out only manual_backward. Under Fabric, leave out only the backward pass, "
        "and give all ranks the same number of batches."
    )


def _digest(columns: tuple[list[int], ...]) -> int:
    # Unlike its later versions, this one of marshal's formats writes equal lists alike.
    return int.from_bytes(blake2b(marshal.dumps(columns, 2), digest_size=7).digest(), "little")


class ControlAllReduce:
    """A small max all-reduce on the host.

    Every message has the same length and carries the id of its sync point, so ranks at different points raise an error
    instead of hanging. What grows with the model is the same on all ranks in an ordinary step, so the message has only
    a digest of that. If the digests differ, a second all-reduce of `width` values carries it.
    """

    def __init__(self, ranks: ProcessGroups, width: int) -> None:
        self._ranks, self._width = ranks, width

    def highest(self, point: SyncPoint, values: Iterable[int] = (), *columns: list[int]) -> list[list[int]]:
        """The highest of a few `values` over all ranks, and of each column's. For flags, that is whether any is set."""
        values = [*map(int, values)]
        if self._ranks.world == 1:
            return [values, *columns]
        assert len(values) <= _VALUES
        digest, marks, start = _digest(columns) if columns else 0, _MARKS[point], len(_MARKS)
        with self._ranks.schedule.on_host():
            agreed = self._ranks.small_max([*marks, *values, *[0] * (_VALUES - len(values)), digest, -digest])
            if agreed[:start] != marks:
                self._refuse([other for other, marked in zip(SyncPoint, agreed, strict=False) if marked])
            values = list(agreed[start : start + len(values)])
            return [values, *(columns if agreed[-2] == -agreed[-1] else self._highest_in(columns))]

    def _highest_in(self, columns: Sequence[list[int]]) -> list[list[int]]:
        message = [*chain(*columns)]
        assert len(message) <= self._width
        agreed = iter(self._ranks.host_max(message + [0] * (self._width - len(message))))
        return [list(islice(agreed, len(column))) for column in columns]

    @staticmethod
    def _refuse(points: list[SyncPoint]) -> NoReturn:
        running = [other for other in points if other not in _WAITING]
        if len(running) == 1 and running[0] in _STARTS:
            raise UnevenPasses(last=running[0] is SyncPoint.BACKWARD_START)
        if set(running) == _STARTS:
            raise RuntimeError(
                "The ranks are out of step: one is at the last micro-batch's backward pass while another is at an "
                "earlier one's, and this strategy reduces every micro-batch. Run the same micro-batches on all ranks, "
                "or pass accumulate_locally=True, which keeps full gradients."
            )
        raise out_of_step(points[0].value, points[-1].value)
