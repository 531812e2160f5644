"""Lets a test see and steer the simulated GPU of its own process. Only `active` works without the simulator."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from .runtime import is_loaded, library


@dataclass(frozen=True)
class Wait:
    """A call in which the host waits for the device, whether or not the work was already done.

    Attributes:
        kind: "stream", "event", "copy" for a blocking copy such as `item()`, or "device". The last includes cudaFree
            and, under lazy loading, a kernel's first launch.
        drains: Whether it waits for all that was queued on the default stream, directly or through a stream that has
            waited for that one. The device is then left with nothing to compute.
    """

    kind: str
    drains: bool


@dataclass(frozen=True)
class Collective:
    """An NCCL call. Some versions of torch make an all-to-all from a "send" and a "recv" for each rank.

    Attributes:
        name: "all_gather", "reduce_scatter", "all_reduce", "reduce", "broadcast", "all_to_all", "send" or "recv".
        communicator: An id that is the same on all its ranks.
        bytes: The size of the whole tensor: an all-gather's output, or a reduce-scatter's input.
        peer: The other rank of a send or a recv within the communicator, and otherwise None.
        thread: The caller, as `threading.get_native_id` gives it.
    """

    name: str
    communicator: int
    bytes: int
    peer: int | None
    thread: int


@dataclass(frozen=True)
class Copy:
    """A copy between the host and the device."""

    bytes: int
    to_device: bool
    pinned: bool


class Log:
    """What all threads have done, in order. It can be read during the recording and after it."""

    def __init__(self) -> None:
        self._start = library().simulator_log_length()
        self._end: int | None = None

    @property
    def waits(self) -> list[Wait]:
        return [Wait(*fields) for fields in self._entries("waits")]

    @property
    def collectives(self) -> list[Collective]:
        return [
            Collective(name, communicator, size, None if peer < 0 else peer, thread)
            for name, communicator, size, peer, thread in self._entries("collectives")
        ]

    @property
    def copies(self) -> list[Copy]:
        return [Copy(*fields) for fields in self._entries("copies")]

    def _entries(self, wanted: str) -> list[list]:
        end = library().simulator_log_length() if self._end is None else self._end
        entries = (json.loads(library().simulator_log_entry(index)) for index in range(self._start, end))
        return [fields for name, *fields in entries if name == wanted]


def active() -> bool:
    """Whether this process runs under the simulator."""
    return is_loaded()


def launches() -> int:
    """How many kernels, copies and collectives this process has queued."""
    return library().simulator_launches()


@contextmanager
def recording() -> Iterator[Log]:
    log = Log()
    library().simulator_record(True)
    try:
        yield log
    finally:
        library().simulator_record(False)
        log._end = library().simulator_log_length()


@contextmanager
def lazy_loading(enabled: bool) -> Iterator[None]:
    """A kernel that is first launched while this is off counts as loaded from then on."""
    before = library().simulator_swap_lazy_loading(enabled)
    try:
        yield
    finally:
        library().simulator_swap_lazy_loading(before)


def load_kernel() -> None:
    """Act as the first launch of a new kernel on the current device. Without lazy loading, that waits for nothing."""
    library().simulator_load_kernel(torch.cuda.current_device())


@contextmanager
def stalled(stream: torch.cuda.Stream) -> Iterator[None]:
    """Hold back all work that is queued on the stream from now on, until the block ends.

    Under lazy loading, a new kernel within the block would wait for that work for ever. So turn lazy loading off.
    """
    gate = library().simulator_stall_stream(stream.device.index, stream.cuda_stream)
    try:
        yield
    finally:
        library().simulator_release(gate)


@contextmanager
def stalled_collectives() -> Iterator[None]:
    """Hold back every NCCL call that is made in the block, and so the rest of its stream, until the block ends."""
    gate = library().simulator_stall_collectives()
    try:
        yield
    finally:
        library().simulator_release(gate)
