"""Side streams that overlap compute, and handles for waiting on asynchronous work.

Besides the user's streams and NCCL's, each device has three side streams:

- "to device" copies offloaded shards and updated weights to the GPU. It overlaps the unit in use, or the CPU's
  optimizer step. The compute stream waits for it before it uses the result.
- "to host" copies gradients and weights off the GPU. It overlaps backward, or the CPU's optimizer step. The host waits
  for its events before it reads the copy.
- "answering" copies shards to the host for other ranks. It overlaps anything, and only the shard server's thread waits
  for it.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from speed_strategy._compat import cuda_current_raw_stream, cuda_current_stream
from speed_strategy.zero.profiling import waiting

# What `cuda_current_stream` gives.
StreamId = tuple[int, int, int]


@functools.cache
def side_stream(device: torch.device, purpose: str) -> torch.cuda.Stream:
    """The device's one stream for this purpose.

    torch hands out streams from a small pool in turn, so a new one may be the very one that NCCL is waiting on. NCCL
    draws from the pool of ordinary priority, so each purpose draws from the high-priority pool, and only once.
    """
    return torch.cuda.Stream(device, priority=-1)


def current_stream(device: torch.device) -> torch.cuda.Stream:
    """As `torch.cuda.current_stream`, which takes ten times as long."""
    return stream_with(cuda_current_stream(-1 if device.index is None else device.index))


@functools.cache
def stream_with(ids: StreamId) -> torch.cuda.Stream:
    return torch.cuda.Stream(stream_id=ids[0], device_index=ids[1], device_type=ids[2])


@contextmanager
def beside_compute(device: torch.device, purpose: str) -> Iterator[list[torch.cuda.Event]]:
    """Run the block on a side stream, after the current stream's work so far and overlapping its later work.

    Afterwards the yielded list has an event for the end of the block's work, unless the device is a CPU.
    """
    ended: list[torch.cuda.Event] = []
    if device.type != "cuda":
        yield ended
        return
    stream = side_stream(device, purpose)
    stream.wait_stream(current_stream(device))
    with torch.cuda.stream(stream):
        yield ended
    ended.append(stream.record_event())


def use_device(device: torch.device) -> None:
    """Set a new thread's device. It starts on GPU 0, and would open a context there."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


@dataclass
class AsyncWork:
    """A handle for communication under way. `then` runs when the `transfers` have ended, and may start more."""

    transfers: list[Any] = field(default_factory=list)
    then: Callable[[], "AsyncWork | None"] = lambda: None

    def advance(self) -> "AsyncWork | None":
        """Wait for this stage, and return the next one if there is one."""
        if self.transfers:
            with waiting():
                for work in self.transfers:
                    work.wait()
        return self.then()

    def wait(self) -> None:
        if (following := self.advance()) is not None:
            following.wait()

    def followed_by(self, last: Callable[[], None]) -> "AsyncWork":
        def then() -> AsyncWork | None:
            if (following := self.then()) is not None:
                return following.followed_by(last)
            last()
            return None

        return AsyncWork(self.transfers, then)


class Arrival:
    """A tensor that a transfer is filling. Each stream waits for that when it first uses the tensor, and no sooner."""

    def __init__(self, tensor: Tensor, work: AsyncWork) -> None:
        self.tensor, self._work = tensor, work
        self._index = tensor.get_device() if tensor.is_cuda else None
        self._streams: set[int | None] = set()

    def get(self) -> Tensor:
        stream = None if self._index is None else cuda_current_raw_stream(self._index)
        if stream not in self._streams:
            self._work.wait()
            if stream is not None:
                self.tensor.record_stream(current_stream(self.tensor.device))
            self._streams.add(stream)
        return self.tensor
