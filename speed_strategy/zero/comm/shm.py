"""Finds the CPU ranks on one Linux host, and passes tensors between them through shared memory.

A sender keeps its messages in an anonymous file, which disappears with the last process that holds it, however that
ends. A socket to each reader carries a header that says where a message lies, and carries back a receipt once it has
been read. Waiting is a read of that socket: it sleeps, fails at once if the other end dies, and orders the two
processes' use of the memory.
"""

import itertools
import mmap
import os
import secrets
import select
import socket
import struct
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import numpy
import torch
from torch import Tensor

from speed_strategy._logging import notice
from speed_strategy.zero.comm import descriptor_limit

_HEADER = struct.Struct("qq")  # A message's offset and length.
_RECEIPT = struct.Struct("q")  # A message's number.
_GREETING = struct.Struct("16sqq")  # The listener's secret, the caller's rank, and which of its outboxes this is.
_CREDENTIALS = struct.Struct("iII")  # Process, user and group.
_GAVE_UP = -1  # In place of a length.
# User code may have made SIGPIPE fatal.
_NO_SIGNAL = socket.MSG_NOSIGNAL if sys.platform == "linux" else 0

_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _close_sockets() -> None:
    """Close the sockets in a forked child. A DataLoader worker that kept them open would hide its rank's death."""
    for connection in _sockets:
        connection.close()


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_close_sockets)


class GaveUp(RuntimeError):
    """The sender has given up, and won't send the awaited message."""


def _died(rank: int) -> RuntimeError:
    return RuntimeError(f"Connection closed by peer: rank {rank}, on this host, has died or left the run.")


def _wait_for(rank: int, connection: socket.socket, timeout: timedelta, to_send: bool) -> None:
    assert sys.platform == "linux"
    poller = select.poll()
    poller.register(connection, select.POLLOUT if to_send else select.POLLIN)
    if not poller.poll(min(timeout.total_seconds() * 1000, 2**31 - 1)):
        raise RuntimeError(f"Timed out after {timeout} waiting for rank {rank}, on this host.")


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
        connection.setblocking(False)
        _sockets.add(connection)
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
            self._readers[rank].send(header, _NO_SIGNAL)
        except BlockingIOError:
            _wait_for(rank, self._readers[rank], self._timeout, to_send=True)
            self._send_header(rank, header)
        except OSError as error:
            raise _died(rank) from error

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
        connection.setblocking(False)
        _sockets.add(connection)
        self._owed: deque[int] = deque()
        self._expected, self._arrived = itertools.count(), 0
        self._headers: dict[int, tuple[int, int]] = {}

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
        # Mapped for each message, or in time every rank's memory would count in this one's resident size.
        before = offset % mmap.PAGESIZE
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
        memory = mmap.mmap(self._file.fileno(), before + size, flags, offset=offset - before)
        lease = numpy.frombuffer(memory, numpy.uint8, size, before)
        weakref.finalize(lease, _send_receipts, self._connection, self._owed, number).atexit = False
        return torch.frombuffer(lease, dtype=torch.uint8)  # type: ignore[arg-type]

    def close(self) -> None:
        self._connection.close()
        self._file.close()

    def _next_header(self, timeout: timedelta) -> tuple[int, int]:
        _wait_for(self._rank, self._connection, timeout, to_send=False)
        try:
            header = self._connection.recv(_HEADER.size)
        except ConnectionResetError:
            # A sender that closed with receipts unread. This comes once, ahead of the headers that it had sent.
            return self._next_header(timeout)
        if not header:
            raise _died(self._rank)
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
            connection.send(_RECEIPT.pack(number), _NO_SIGNAL)
            number = owed.pop()
    except BlockingIOError:
        owed.append(number)
    except (IndexError, OSError):  # Nothing more is owed, or the sender has gone.
        pass


@dataclass
class Links:
    """This rank's mailboxes for one purpose. Alone on its host, it has none."""

    outbox: Outbox | None = None
    inboxes: dict[int, Inbox] = field(default_factory=dict)
    _restore_limit: Callable[[], object] = lambda: None

    def allow_descriptors(self, count: int) -> None:
        """Raise the limit on open files until the last mailbox is closed, or this object is collected."""
        descriptor_limit.claim(count)
        self._restore_limit = weakref.finalize(self, descriptor_limit.release)

    def keep_only(self, ranks: list[int]) -> None:
        for rank in self.inboxes.keys() - ranks:
            self.inboxes.pop(rank).close()
        if self.outbox is not None and not self.inboxes:
            self.outbox.close()
            self.outbox = None
        if not self.inboxes:
            self._restore_limit()

    def close(self) -> None:
        self.keep_only([])


def link(
    rank: int, size: int, links: list[Links], gather: Callable[[Any], list[Any]], timeout: timedelta
) -> list[list[int]]:
    """Fill in `links`, and return the ranks of each host. All ranks call this, and `gather` collects from them.

    Where any rank of a host fails to reach another, each counts as a host of its own, and so uses gloo.
    """
    with ExitStack() as stack:
        listener, secret = None, secrets.token_bytes(16)
        if sys.platform == "linux" and os.environ.get("SPEED_SHARED_MEMORY") != "0":
            with _or_gloo():
                # The limit also counts descriptors in transit between all of a user's processes, so 24 ranks would
                # pass the usual 1024.
                for each in links:
                    each.allow_descriptors(len(links) * size**2 + 16 * size + 512)
                listener = stack.enter_context(_listen(size * len(links)))
        cards = gather((socket.gethostname(), listener.getsockname(), secret) if listener else None)
        others = [other for other, card in enumerate(cards) if card and listener and other != rank]
        named_alike = [other for other in others if cards[other][0] == cards[rank][0]]
        called = set()
        with _or_gloo():
            called = {other for other in named_alike if _call(rank, other, cards[other], links, timeout)}
        gather(None)
        if listener is not None:
            with _or_gloo():
                _answer(listener, secret, links, timeout)
    reached = gather(sorted({rank} | called.intersection(*(each.inboxes for each in links))))
    hosts = [own if all(reached[other] == own for other in own) else [index] for index, own in enumerate(reached)]
    for each in links:
        each.keep_only(hosts[rank])
    return [host for index, host in enumerate(hosts) if host[0] == index]


@contextmanager
def _or_gloo() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        notice(f"Shared memory is not available ({error}), so this host's ranks use gloo, which is slower.", once="shm")


if sys.platform == "linux":

    def _listen(callers: int) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        # An abstract address: it is no file, and only this network namespace sees it.
        listener.bind(f"\0speed-strategy-{secrets.token_hex(16)}")
        listener.listen(callers)
        listener.setblocking(False)
        return listener

    def _call(rank: int, other: int, card: tuple[str, bytes, bytes], links: list[Links], timeout: timedelta) -> bool:
        _, address, secret = card
        for index, each in enumerate(links):
            with ExitStack() as unless_kept:
                connection = unless_kept.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
                connection.setblocking(False)
                # Two hosts may have one name.
                if connection.connect_ex(address) or not _same_user(connection):
                    return False
                each.outbox = each.outbox or Outbox(timeout)
                socket.send_fds(connection, [_GREETING.pack(secret, rank, index)], [each.outbox.file.fileno()])
                each.outbox.add_reader(other, connection)
                unless_kept.pop_all()
        return True

    def _answer(listener: socket.socket, secret: bytes, links: list[Links], timeout: timedelta) -> None:
        """Every rank has made its calls by now, so nothing here waits."""
        with suppress(BlockingIOError):
            while True:
                with ExitStack() as unless_kept:
                    connection = unless_kept.enter_context(listener.accept()[0])
                    connection.setblocking(False)
                    if not _same_user(connection):
                        continue
                    greeting, descriptors, _, _ = socket.recv_fds(connection, _GREETING.size, 1)
                    if descriptors and greeting.startswith(secret):
                        _, caller, index = _GREETING.unpack(greeting)
                        links[index].inboxes[caller] = Inbox(caller, connection, descriptors[0], timeout)
                        unless_kept.pop_all()

    def _same_user(connection: socket.socket) -> bool:
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        return _CREDENTIALS.unpack(credentials)[1] == os.geteuid()
