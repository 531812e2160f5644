"""Finds the CPU ranks that can share memory, and gives each its mailboxes to the others."""

import os
import secrets
import socket
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from speed_strategy.zero.mailboxes import Inbox, Outbox
from speed_strategy.zero.notices import notice

_GREETING = struct.Struct("16sqq")  # The listener's secret, the caller's rank, and which of its outboxes this is.
_CREDENTIALS = struct.Struct("iII")  # Process, user and group.


@dataclass
class Links:
    """This rank's mailboxes for one purpose. Alone on its host, it has none."""

    outbox: Outbox | None = None
    inboxes: dict[int, Inbox] = field(default_factory=dict)

    def keep_only(self, ranks: list[int]) -> None:
        for rank in self.inboxes.keys() - ranks:
            self.inboxes.pop(rank).close()
        if self.outbox is not None and not self.inboxes:
            self.outbox.close()
            self.outbox = None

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
                _allow_descriptors(size, len(links))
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
    import resource

    def _allow_descriptors(ranks: int, links: int) -> None:
        """The limit also counts those in transit between all of a user's processes: 24 ranks pass the usual 1024."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(max(soft, links * ranks**2 + 16 * ranks + 512), hard), hard))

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
