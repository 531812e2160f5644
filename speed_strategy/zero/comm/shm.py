"""Passes tensors between the CPU ranks of one Linux host through shared memory.

A sender keeps its messages in an anonymous file, which disappears with the last process that holds it, however that
ends. A socket to each reader carries a header that says where a message lies, and carries back a receipt once it has
been read. Waiting is a read of that socket: it sleeps, fails at once if the other end dies, and orders the two
processes' use of the memory.
"""

import itertools
import mmap
import os
import socket
import struct
import sys
import weakref
from collections import deque
from collections.abc import Collection, Iterable
from contextlib import suppress
from datetime import timedelta

import numpy
import torch
from torch import Tensor

from speed_strategy.zero.comm.sockets import NO_SIGNAL, Ends, died, wait_for

_HEADER = struct.Struct("qq")  # A message's offset and length.
_RECEIPT = struct.Struct("q")  # A message's number.
_GAVE_UP = -1  # In place of a length.
# A reader keeps so many bytes mapped, in equal parts at the start of each sender's file, where most messages lie. That
# takes no more memory, but the pages count in the resident size of every rank that maps them.
_KEPT_MAPPED = 2**26


class GaveUp(RuntimeError):
    """The sender has given up, and won't send the awaited message."""


class Outbox:
    """This rank's outgoing messages, for one thread. Sending waits only for a reader hundreds of messages behind."""

    def __init__(self, timeout: timedelta) -> None:
        assert sys.platform == "linux"
        self._timeout = timeout
        self.file = open(os.memfd_create("speed-strategy"), "r+b", buffering=0)  # noqa: SIM115
        os.fchmod(self.file.fileno(), 0o600)
        # This only reserves addresses. A page takes memory once it is written, and messages use the lowest pages.
        self.file.truncate(os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE)
        self._memory = mmap.mmap(self.file.fileno(), 0)
        self._memory.madvise(mmap.MADV_DONTDUMP)
        self._address = numpy.frombuffer(self._memory, numpy.uint8, 1).ctypes.data
        self._taken: dict[int, int] = {}
        self._readers: dict[int, socket.socket] = {}
        self._numbers: dict[int, itertools.count] = {}
        self._unread: dict[int, dict[int, Tensor]] = {}

    def add_reader(self, rank: int, connection: socket.socket) -> None:
        self._readers[rank], self._numbers[rank], self._unread[rank] = connection, itertools.count(), {}

    def empty(self, size: int) -> Tensor:
        """A buffer that `send` won't have to copy. Its memory is reused once it has been read and is unreferenced."""
        self._collect_receipts()
        offset, length = 0, -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        for start, end in sorted(self._taken.copy().items()):
            if offset + length <= start:
                break
            offset = end
        self._taken[offset] = offset + length
        lease = numpy.frombuffer(self._memory, numpy.uint8, size, offset)
        weakref.finalize(lease, self._taken.pop, offset).atexit = False
        return torch.frombuffer(lease, dtype=torch.uint8)  # type: ignore[arg-type]

    def send(self, data: Tensor, ranks: Iterable[int]) -> None:
        """Send contiguous bytes. If they came from `empty`, they must not be written to again."""
        if not 0 <= data.data_ptr() - self._address < len(self._memory):
            data = self.empty(data.numel()).copy_(data)
        for rank in ranks:
            self._unread[rank][next(self._numbers[rank])] = data
            self._send_header(rank, _HEADER.pack(data.data_ptr() - self._address, data.numel()))

    def give_up(self, rank: int) -> None:
        """Send, in place of the next message, that no more of the present series will come."""
        next(self._numbers[rank])
        with suppress(RuntimeError):  # A dead reader is reported by whatever next needs it.
            self._send_header(rank, _HEADER.pack(0, _GAVE_UP))

    def close(self) -> None:
        """Close the outbox. Readers can still read what has been sent."""
        for connection in self._readers.values():
            connection.close()
        self._unread.clear()
        self.file.close()
        del self._memory

    def _send_header(self, rank: int, header: bytes) -> None:
        try:
            self._readers[rank].send(header, NO_SIGNAL)
        except BlockingIOError:
            wait_for(rank, self._readers[rank], self._timeout, to_send=True)
            self._send_header(rank, header)
        except OSError as error:
            raise died(rank) from error

    def _collect_receipts(self) -> None:
        for rank, unread in self._unread.items():
            with suppress(OSError):
                while unread and (receipt := self._readers[rank].recv(_RECEIPT.size)):
                    del unread[_RECEIPT.unpack(receipt)[0]]


class Inbox:
    """The messages from one other rank. It is for one thread."""

    def __init__(self, rank: int, connection: socket.socket, descriptor: int, timeout: timedelta) -> None:
        self._rank, self._connection, self._timeout = rank, connection, timeout
        self._file = open(descriptor, "r+b", buffering=0)  # noqa: SIM115
        os.set_inheritable(descriptor, False)
        self._owed: deque[int] = deque()
        self._expected, self._arrived = itertools.count(), 0
        self._headers: dict[int, tuple[int, int]] = {}
        self._start: mmap.mmap | None = None

    def keep_mapped(self, size: int) -> None:
        """Mapping a message and unmapping it takes longer than reading it."""
        assert sys.platform == "linux"
        self._start = mmap.mmap(self._file.fileno(), size)
        self._start.madvise(mmap.MADV_DONTDUMP)

    def expect(self, size: int) -> "Delivery":
        """Claim the next message."""
        return Delivery(self, next(self._expected), size)

    def take(self, number: int, size: int, timeout: timedelta | None) -> Tensor:
        assert sys.platform == "linux"
        while self._arrived <= number:
            self._headers[self._arrived] = self._next_header(timeout or self._timeout)
            self._arrived += 1
        offset, length = self._headers.pop(number)
        if length == _GAVE_UP:
            raise GaveUp(f"The ranks are out of step: a backward pass has failed on rank {self._rank}, but not here.")
        if length != size:
            raise RuntimeError(f"The ranks are out of step: rank {self._rank} sent {length} bytes, not {size}.")
        memory, before = self._start, offset
        if memory is None or offset + size > len(memory):
            before, flags = offset % mmap.PAGESIZE, mmap.MAP_SHARED | mmap.MAP_POPULATE
            memory = mmap.mmap(self._file.fileno(), before + size, flags, offset=offset - before)
        lease = numpy.frombuffer(memory, numpy.uint8, size, before)
        weakref.finalize(lease, _send_receipts, self._connection, self._owed, number).atexit = False
        return torch.frombuffer(lease, dtype=torch.uint8)  # type: ignore[arg-type]

    def close(self) -> None:
        self._connection.close()
        self._file.close()
        self._start = None

    def _next_header(self, timeout: timedelta) -> tuple[int, int]:
        wait_for(self._rank, self._connection, timeout, to_send=False)
        try:
            header = self._connection.recv(_HEADER.size)
        except ConnectionResetError:
            # A sender that closed with receipts unread. This comes once, ahead of the headers that it had sent.
            return self._next_header(timeout)
        if not header:
            raise died(self._rank)
        return _HEADER.unpack(header)


class Delivery:
    """A message on its way. After `wait`, `data` is the sender's own memory: read it, and let go of it."""

    data: Tensor

    def __init__(self, inbox: Inbox, number: int, size: int) -> None:
        self._inbox, self._number, self._size = inbox, number, size

    def wait(self, timeout: timedelta | None = None) -> None:
        if not hasattr(self, "data"):
            self.data = self._inbox.take(self._number, self._size, timeout)


def _send_receipts(connection: socket.socket, owed: deque[int], number: int) -> None:
    """Send the receipts that are owed, from any thread.

    It must not block, since a sender reads receipts only when it sends. What doesn't fit in the socket stays owed.
    """
    try:
        while True:
            connection.send(_RECEIPT.pack(number), NO_SIGNAL)
            number = owed.pop()
    except BlockingIOError:
        owed.append(number)
    except (IndexError, OSError):  # Nothing more is owed, or the sender has gone.
        pass


class Links(Ends):
    """This rank's mailboxes for one purpose. Alone on its host, it has none."""

    def __init__(self, timeout: timedelta) -> None:
        super().__init__(timeout)
        self.outbox: Outbox | None = None
        self.inboxes: dict[int, Inbox] = {}

    @property
    def callers(self) -> Collection[int]:
        return self.inboxes

    def call(self, rank: int, connection: socket.socket) -> list[int]:
        self.outbox = self.outbox or Outbox(self.timeout)
        self.outbox.add_reader(rank, connection)
        return [self.outbox.file.fileno()]

    def answer(self, rank: int, connection: socket.socket, descriptors: list[int]) -> None:
        if descriptors:
            self.inboxes[rank] = Inbox(rank, connection, descriptors[0], self.timeout)

    def keep_only(self, ranks: list[int]) -> None:
        for rank in self.inboxes.keys() - ranks:
            self.inboxes.pop(rank).close()
        for inbox in self.inboxes.values():
            inbox.keep_mapped(_KEPT_MAPPED // len(self.inboxes))
        if self.outbox is not None and not self.inboxes:
            self.outbox.close()
            self.outbox = None
        super().keep_only(ranks)
