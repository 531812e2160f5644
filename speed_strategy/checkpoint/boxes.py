"""Cuts a run of a tensor's elements into the rectangular chunks that torch.distributed.checkpoint stores."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Box(NamedTuple):
    """Its elements are `start` up to `stop` in the tensor's memory order."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    start: int
    stop: int


def boxes(shape: Sequence[int], strides: Sequence[int], start: int, stop: int, limit: int) -> Iterator[Box]:
    """Few boxes, of at most `limit` elements, that make up the run. The strides are dense."""
    axes = sorted((axis for axis in range(len(shape)) if shape[axis] > 1), key=lambda axis: -strides[axis])
    while start < stop:
        offsets, sizes = [0] * len(shape), [1] * len(shape)
        for axis in axes:
            offsets[axis] = start // strides[axis] % shape[axis]
        room = min(stop - start, limit)
        # The outermost axis of which whole slices begin here and fit.
        for depth, axis in enumerate(axes):
            if start % strides[axis] == 0 and strides[axis] <= room:
                sizes[axis] = min(room // strides[axis], shape[axis] - offsets[axis])
                for inner in axes[depth + 1 :]:
                    sizes[inner] = shape[inner]
                break
        yield Box(tuple(offsets), tuple(sizes), start, start + math.prod(sizes))
        start += math.prod(sizes)
