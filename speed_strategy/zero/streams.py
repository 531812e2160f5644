"""The engine's CUDA streams, besides the user's and NCCL's."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@functools.cache
def side_stream(device: torch.device, purpose: str) -> torch.cuda.Stream:
    """torch hands out streams from a small pool in turn, so a new one may be the very one that NCCL is waiting on.

    NCCL draws from the pool of ordinary priority, and each purpose draws just once from the other.
    """
    return torch.cuda.Stream(device, priority=-1)


@contextmanager
def beside_compute(device: torch.device, purpose: str) -> Iterator[list[torch.cuda.Event]]:
    """The block's work follows what the current stream has been given, and overlaps what it is given next.

    Afterwards the list has an event for the end of that work, unless the device is a CPU.
    """
    ended: list[torch.cuda.Event] = []
    if device.type != "cuda":
        yield ended
        return
    stream = side_stream(device, purpose)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        yield ended
    ended.append(stream.record_event())


def use_device(device: torch.device) -> None:
    """A new thread starts on GPU 0, and would open a context there."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
