"""Which rank owns which elements of which parameter. Pure arithmetic."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

# In elements. Parameters and shares start on this boundary, so that kernels can use their widest loads, and
# no block of 8-bit moments is cut.
ALIGNMENT = 64


@dataclass(frozen=True)
class Segment:
    """The run of one parameter's elements that one rank owns."""

    in_parameter: slice
    in_share: slice
    in_buffer: slice


class Layout:
    """Parameters placed end to end in one buffer, which is cut into equal shares, one for each rank."""

    def __init__(self, sizes: Sequence[int], world_size: int) -> None:
        self.spans: list[slice] = []
        end = 0
        for size in sizes:
            self.spans.append(slice(end, end + size))
            end = _round_up(end + size, ALIGNMENT)
        self.share_size = _round_up(max(end, 1), ALIGNMENT * world_size) // world_size
        self.size = self.share_size * world_size
        self._world_size = world_size

    def share(self, rank: int) -> slice:
        return slice(rank * self.share_size, (rank + 1) * self.share_size)

    def owners(self, index: int) -> range:
        """The ranks that own part of a parameter. An empty one has an owner too, to keep its step count."""
        span = self.spans[index]
        first = min(span.start // self.share_size, self._world_size - 1)
        return range(first, max(first, (span.stop - 1) // self.share_size) + 1)

    def segment(self, index: int, rank: int) -> Segment | None:
        if rank not in self.owners(index):
            return None
        span, share = self.spans[index], self.share(rank)
        start, stop = max(span.start, share.start), min(span.stop, share.stop)
        return Segment(
            in_parameter=slice(start - span.start, stop - span.start),
            in_share=slice(start - share.start, stop - share.start),
            in_buffer=slice(start, stop),
        )


def choose_keepers(held: Sequence[Mapping[int, int]], world_size: int) -> list[int]:
    """One rank for each parameter, given how many of its elements each rank owns.

    The ranks get about the same number of elements in all. Within that, a parameter goes where most of it is already.
    """
    sizes = [sum(owners.values()) for owners in held]
    keepers, loads, fair = [0] * len(held), [0] * world_size, sum(sizes) / world_size
    for index in sorted(range(len(held)), key=lambda index: -sizes[index]):
        limit = max(fair - sizes[index], min(loads))
        with_room = [rank for rank, load in enumerate(loads) if load <= limit]
        keepers[index] = max(with_room, key=lambda rank: (held[index].get(rank, 0), -loads[rank]))
        loads[keepers[index]] += sizes[index]
    return keepers


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
