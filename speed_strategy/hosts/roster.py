"""Which rank runs on which host, and what gloo's errors mean in those terms."""

import re
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil

from speed_strategy.hosts.topology import format_numbers, read_text

_CLOSED = re.compile(r"(?:closed by peer|Read error|writev?) \[([^\]]+)\]|Socket (?:unexpectedly )?closed")
_SILENT = re.compile(r"timed out|timeout|No route to host|Network is unreachable", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Host:
    name: str
    # Machines that are made from one image may have one name.
    boot: str
    addresses: frozenset[str]

    @classmethod
    def here(cls) -> "Host":
        try:
            interfaces = list(psutil.net_if_addrs().values())
        except OSError:  # A sandbox may forbid it, and the addresses serve only to explain failures.
            interfaces = []
        return cls(
            name=socket.gethostname(),
            boot=read_text(Path("/proc/sys/kernel/random/boot_id")),
            addresses=frozenset(entry.address for entries in interfaces for entry in entries),
        )


class Roster:
    """The ranks of each host. All ranks must create it together."""

    def __init__(self, rank: int, gather: Callable[[Any], list[Any]]) -> None:
        self.rank = rank
        self.ranks: dict[Host, list[int]] = {}
        everyone: list[Host] = gather(Host.here())
        # Two ranks of one host may have seen different addresses, so only the name and boot id identify it.
        hosts = {(host.name, host.boot): host for host in everyone}
        for index, host in enumerate(everyone):
            self.ranks.setdefault(hosts[host.name, host.boot], []).append(index)
        self.here = next(host for host, ranks in self.ranks.items() if rank in ranks)
        # The ranks of this host, this one among them.
        self.neighbours = self.ranks[self.here]

    def describe(self, host: Host) -> str:
        ranks = self.ranks[host]
        return f"{host.name} (rank{'s' * (len(ranks) > 1)} {format_numbers(ranks)})"


def explain(error: BaseException | None, roster: Roster, timeout: timedelta, failed: Sequence[int] = ()) -> str | None:
    """Name the hosts and ranks behind an error of gloo, whose own messages name only source files and addresses.

    None for an error that isn't about the connection between ranks. `failed` lists ranks that reported failing.
    """
    text = str(error).partition(". This is typically caused")[0]
    if not isinstance(error, RuntimeError) or not re.search(r"gloo|pair closure|rank \d+, on this host", text):
        return None
    me, others = f"Rank {roster.rank} on {roster.here.name}", [host for host in roster.ranks if host != roster.here]
    if failed:
        return f"{me} has lost rank {failed[0]}, which has failed. Its own log says why."
    if _SILENT.search(text):
        link = f"the link to {' or '.join(map(roster.describe, others))} is down, or " if others else ""
        return (
            f"{me} has had no answer within the timeout of {timeout.total_seconds():g} s: {link}a rank is stuck. "
            "If ranks are rightly kept waiting that long, raise the timeout."
        )
    if closed := _CLOSED.search(text):
        # Hosts may have addresses in common, such as that of Docker's bridge.
        owners = [host for host in roster.ranks if closed[1] in host.addresses]
        where = f" on {roster.describe(owners[0])}" if len(owners) == 1 else ""
        return f"{me} has lost a rank{where}, which was killed or has failed. Its own log, or its launcher's, says why."
    return None
