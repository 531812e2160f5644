"""All-reduces of a few numbers on the host, of which a step has several.

Within a host they go over Unix sockets, from the calling thread. gloo takes ten times as long, since each of its
all-reduces is handed to two other threads and passes around a ring. It serves between hosts, with one rank for each.
"""

import socket
from array import array
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from speed_strategy.zero.comm.gloo import integers
from speed_strategy.zero.comm.sockets import NO_SIGNAL, Ends, died, is_ready, wait_for

_LONGEST = 1024  # Bytes.


class Patience(NamedTuple):
    """`run_out` is called whenever a wait has lasted this long. The wait then goes on."""

    seconds: float
    run_out: Callable[[], None]


class SmallMessages(Ends):
    """One series of all-reduces over the world, for one thread at a time. `link` it, and then call `use`."""

    def __init__(self, rank: int, timeout: timedelta) -> None:
        super().__init__(timeout)
        self._rank = rank
        self._outgoing: dict[int, socket.socket] = {}
        self._incoming: dict[int, socket.socket] = {}
        self._host, self._near = [rank], list[int]()
        self._between_hosts: Any = None
        self.on_one_host = True

    def use(self, hosts: Sequence[list[int]], between_hosts: Any) -> None:
        """`between_hosts` is a gloo group of each host's first rank, on those ranks, if there are several hosts."""
        self._host = next(host for host in hosts if self._rank in host)
        self._near = [rank for rank in self._host if rank != self._rank]
        self._between_hosts, self.on_one_host = between_hosts, len(hosts) == 1

    def highest(self, values: Sequence[int], patience: Patience | None = None) -> Sequence[int]:
        """The highest of each over the ranks."""
        mine = array("q", values).tobytes()
        theirs = self._exchange(mine, self._near, self._near, patience)
        if theirs.count(mine) < len(theirs):
            values = [*map(max, values, *(array("q", message) for message in theirs))]
        if self.on_one_host:
            return values
        if self._rank != self._host[0]:
            return array("q", *self._exchange(mine, [], self._host[:1], patience)).tolist()
        try:
            values = self._highest_of_hosts(values, patience)
        except BaseException:
            self.keep_only([])  # This host's other ranks are waiting for the result.
            raise
        self._exchange(array("q", values).tobytes(), self._near, [], None)
        return values

    def total(self, value: float) -> float:
        """The sum over the ranks of this host, which all add in the same order."""
        theirs = self._exchange(array("d", [value]).tobytes(), self._near, self._near, None)
        values = array("d", b"".join(theirs))
        values.insert(self._host.index(self._rank), value)
        return sum(values)

    @property
    def callers(self) -> Collection[int]:
        return self._incoming

    def call(self, rank: int, connection: socket.socket) -> list[int]:
        self._outgoing[rank] = connection
        return []

    def answer(self, rank: int, connection: socket.socket, descriptors: list[int]) -> None:
        self._incoming[rank] = connection

    def keep_only(self, ranks: list[int]) -> None:
        for connections in self._outgoing, self._incoming:
            for rank in {*connections}.difference(ranks):
                # Closing alone wouldn't wake a thread that waits on it. Once woken, that thread closes the rest too.
                if (connection := connections.pop(rank, None)) is not None:
                    with connection, suppress(OSError):
                        connection.shutdown(socket.SHUT_RDWR)
        super().keep_only(ranks)

    def close(self) -> None:
        self._between_hosts = None
        super().close()

    def _exchange(self, message: bytes, readers: list[int], senders: list[int], patience: Patience | None) -> list:
        """Send the message, and receive one of the same length from each sender."""
        received, rank = [], self._rank
        try:
            # No rank gets more than a message ahead of another, so there is room.
            for rank in readers:
                self._outgoing[rank].send(message, NO_SIGNAL)
            for rank in senders:
                received.append(self._receive(rank, len(message), patience))
        except BaseException as error:
            # As gloo does after a time-out. A later call would take this one's messages for its own.
            self.keep_only([])
            if isinstance(error, OSError | KeyError | ValueError):  # The last two if this end has been closed.
                raise died(rank) from error
            raise
        return received

    def _receive(self, rank: int, length: int, patience: Patience | None) -> bytes:
        connection = self._incoming[rank]
        if patience is None or not is_ready(connection, patience.seconds):
            if patience is not None:
                patience.run_out()
            wait_for(rank, connection, self.timeout, to_send=False)
        if not (message := connection.recv(_LONGEST)):
            raise died(rank)
        if len(message) != length:
            raise RuntimeError(
                f"The ranks are out of step: of rank {rank} and this one, only one is summing a gradient's norm. "
                "Every rank must clip and step the same optimizers in each batch."
            )
        return message

    def _highest_of_hosts(self, values: Sequence[int], patience: Patience | None) -> list[int]:
        if (group := self._between_hosts) is None:
            raise RuntimeError("The run has ended, and its connections are closed.")
        work = group.allreduce([outcome := integers(*values)], dist.ReduceOp.MAX)
        if patience is not None:
            with suppress(RuntimeError):  # A time-out leaves the work running. Any other error comes again below.
                work.wait(timedelta(seconds=patience.seconds))
            if not work.is_completed():
                patience.run_out()
        work.wait()
        return outcome.tolist()
