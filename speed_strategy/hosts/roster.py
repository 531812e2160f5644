"""Which rank runs on which host."""

import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from speed_strategy.hosts.topology import format_numbers, read_text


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
