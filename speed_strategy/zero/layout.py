"""Which rank owns which elements of which parameter. Pure arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass

# In elements. Parameters and shares start on this boundary, so that kernels can use their widest loads.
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


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
