"""The points in a step at which ranks compare notes."""

from collections.abc import Iterable
from enum import Enum
from itertools import islice

from speed_strategy.zero.collectives import Ranks


class Point(Enum):
    BACKWARD_START = "starting a backward pass"
    BACKWARD_END = "ending a backward pass"
    STEP = "stepping an optimizer"
    CHANGE = "changing which parameters it trains"
    CLOSE = "ending the run"


_POINTS = list(Point)


class Agreement:
    """Messages have one width at every point, so that ranks at different points get an error and not a hang."""

    def __init__(self, ranks: Ranks, width: int) -> None:
        self._ranks = ranks
        self._width = width

    def highest(self, point: Point, *columns: Iterable[int]) -> list[list[int]]:
        """Each column's highest values over all ranks. For flags, that is whether any rank has set them."""
        lists = [list(column) for column in columns]
        if self._ranks.world == 1:
            return lists
        code = _POINTS.index(point)
        flat = [value for column in lists for value in column]
        assert len(flat) <= self._width
        last, first, *values = self._ranks.host_max([code, -code, *flat] + [0] * (self._width - len(flat)))
        if last != -first:
            raise RuntimeError(
                f"The ranks are out of step: one is {_POINTS[-first].value} while another is {_POINTS[last].value}. "
                "Every rank must run the same number of batches, backward passes and optimizer steps."
            )
        remaining = iter(values)
        return [list(islice(remaining, len(column))) for column in lists]
