"""Finds the ranks that are on one Linux host, and connects each of them to each other by Unix sockets."""

import os
import secrets
import select
import socket
import struct
import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any

from speed_strategy._logging import notice
from speed_strategy.zero.comm import descriptor_limit

_GREETING = struct.Struct("16sqq")  # The listener's secret, the caller's rank, and which of its `Ends` this is.
_CREDENTIALS = struct.Struct("iII")  # Process, user and group.
# User code may have made SIGPIPE fatal.
NO_SIGNAL = socket.MSG_NOSIGNAL if sys.platform == "linux" else 0

_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _close_sockets() -> None:
    """Close the sockets in a forked child. A DataLoader worker that kept them open would hide its rank's death."""
    for connection in _sockets:
        connection.close()


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_close_sockets)


def died(rank: int) -> RuntimeError:
    return RuntimeError(f"Connection closed by peer: rank {rank}, on this host, has died or left the run.")


def is_ready(connection: socket.socket, seconds: float, to_send: bool = False) -> bool:
    """Sleep until the socket can be used or its other end has closed, but no longer than this."""
    assert sys.platform == "linux"
    poller = select.poll()
    poller.register(connection, select.POLLOUT if to_send else select.POLLIN)
    return bool(poller.poll(min(seconds * 1000, 2**31 - 1)))


def wait_for(rank: int, connection: socket.socket, timeout: timedelta, to_send: bool) -> None:
    if not is_ready(connection, timeout.total_seconds(), to_send):
        raise RuntimeError(f"Timed out after {timeout} waiting for rank {rank}, on this host.")


class Ends(ABC):
    """This rank's ends of the connections for one purpose. With each rank it has two: one that each has called."""

    def __init__(self, timeout: timedelta) -> None:
        self.timeout = timeout
        self._restore_limit: Callable[[], object] = lambda: None

    @property
    @abstractmethod
    def callers(self) -> Collection[int]:
        """The ranks that this one has answered."""

    @abstractmethod
    def call(self, rank: int, connection: socket.socket) -> list[int]:
        """Keep a connection that this rank has made. Returns the file descriptors to pass to the other end."""

    @abstractmethod
    def answer(self, rank: int, connection: socket.socket, descriptors: list[int]) -> None:
        """Keep a connection that another rank has made."""

    def allow_descriptors(self, count: int) -> None:
        """Raise the limit on open files until the last connection is closed, or this object is collected."""
        descriptor_limit.claim(count)
        self._restore_limit = weakref.finalize(self, descriptor_limit.release)

    def keep_only(self, ranks: list[int]) -> None:
        """A subclass first closes its connections with all other ranks."""
        if not self.callers:
            self._restore_limit()

    def close(self) -> None:
        self.keep_only([])


def link(rank: int, size: int, ends: Sequence[Ends], gather: Callable[[Any], list[Any]]) -> list[list[int]]:
    """Connect `ends`, and return the ranks of each host. All ranks call this, and `gather` collects from them.

    Where any rank of a host fails to reach another, each counts as a host of its own, and so uses gloo.
    """
    with ExitStack() as stack:
        listener, secret = None, secrets.token_bytes(16)
        if sys.platform == "linux" and os.environ.get("SPEED_SHARED_MEMORY") != "0":
            with _or_gloo():
                # The limit also counts descriptors in transit between all of a user's processes, so 24 ranks would
                # pass the usual 1024.
                for each in ends:
                    each.allow_descriptors(len(ends) * size**2 + 24 * size + 512)
                listener = stack.enter_context(_listen(size * len(ends)))
        cards = gather((socket.gethostname(), listener.getsockname(), secret) if listener else None)
        others = [other for other, card in enumerate(cards) if card and listener and other != rank]
        named_alike = [other for other in others if cards[other][0] == cards[rank][0]]
        called = set()
        with _or_gloo():
            called = {other for other in named_alike if _call(rank, other, cards[other], ends)}
        gather(None)
        if listener is not None:
            with _or_gloo():
                _answer(listener, secret, ends)
    reached = gather(sorted({rank} | called.intersection(*(each.callers for each in ends))))
    hosts = [own if all(reached[other] == own for other in own) else [index] for index, own in enumerate(reached)]
    for each in ends:
        each.keep_only(hosts[rank])
    return [host for index, host in enumerate(hosts) if host[0] == index]


@contextmanager
def _or_gloo() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        notice(
            f"This host's ranks can't share memory or sockets ({error}), so they use gloo, which is slower.",
            once="shm",
        )


if sys.platform == "linux":

    def _listen(callers: int) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        # An abstract address: it is no file, and only this network namespace sees it.
        listener.bind(f"\0speed-strategy-{secrets.token_hex(16)}")
        listener.listen(callers)
        listener.setblocking(False)
        return listener

    def _call(rank: int, other: int, card: tuple[str, bytes, bytes], ends: Sequence[Ends]) -> bool:
        _, address, secret = card
        for index, each in enumerate(ends):
            with ExitStack() as unless_kept:
                connection = unless_kept.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
                connection.setblocking(False)
                # Two hosts may have one name.
                if connection.connect_ex(address) or not _same_user(connection):
                    return False
                _sockets.add(connection)
                socket.send_fds(connection, [_GREETING.pack(secret, rank, index)], each.call(other, connection))
                unless_kept.pop_all()
        return True

    def _answer(listener: socket.socket, secret: bytes, ends: Sequence[Ends]) -> None:
        """Every rank has made its calls by now, so nothing here waits."""
        with suppress(BlockingIOError):
            while True:
                with ExitStack() as unless_kept:
                    connection = unless_kept.enter_context(listener.accept()[0])
                    connection.setblocking(False)
                    if not _same_user(connection):
                        continue
                    greeting, descriptors, _, _ = socket.recv_fds(connection, _GREETING.size, 1)
                    if greeting.startswith(secret):
                        _, caller, index = _GREETING.unpack(greeting)
                        ends[index].answer(caller, connection, descriptors)
                        if caller in ends[index].callers:
                            _sockets.add(connection)
                            unless_kept.pop_all()

    def _same_user(connection: socket.socket) -> bool:
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        return _CREDENTIALS.unpack(credentials)[1] == os.geteuid()
