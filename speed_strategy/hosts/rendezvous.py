"""Lets ranks on several hosts find each other: the store that they meet in, and the interface that gloo listens on.

By default gloo takes the address that the host's name resolves to. On Debian and Ubuntu that is 127.0.1.1, which other
hosts can't reach.
"""

import ipaddress
import os
import secrets
import socket
import time
from collections.abc import Iterable
from datetime import timedelta

import psutil
import torch.distributed as dist

from speed_strategy.hosts import environment

_VARIABLE = "GLOO_SOCKET_IFNAME"
# This outlasts a fit, as the default process group does: a later fit makes new groups without another rendezvous.
_chosen = ""
_POLL_SECONDS = 0.01


def _outside_address(name: str) -> str:
    """The address that a name resolves to on this host. Empty if there is none, or only a loopback address."""
    try:
        address = str(socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)[0][4][0])
    except (OSError, UnicodeError):
        return ""
    return "" if ipaddress.ip_address(address).is_loopback else address


def _choose_interface(first_host: Iterable[str]) -> None:
    """If gloo's default won't work, choose the interface that leads to the first non-empty address of these."""
    global _chosen
    if os.environ.get(_VARIABLE) or _outside_address(socket.gethostname()):
        return
    if not (address := next(filter(None, first_host), "")):
        return
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        # For a datagram socket this only looks up the route.
        source = None if probe.connect_ex((address, 1)) else probe.getsockname()[0]
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == source for entry in entries):
            _chosen = name


def choose_interface_alone() -> None:
    """Choose by `MASTER_ADDR`, without asking other hosts. It is for a trainer that makes its own process group."""
    if "MASTER_ADDR" in os.environ:
        _choose_interface([_outside_address(os.environ["MASTER_ADDR"])])


def gloo_variables() -> dict[str, str]:
    """What must be added to the environment while a gloo group is made. An interface that the user names is kept."""
    return {_VARIABLE: _chosen} if _chosen and not os.environ.get(_VARIABLE) else {}


def meet(address: str, port: int, rank: int, world: int, timeout: timedelta) -> dist.Store:
    """A store for `init_process_group`, with nothing in it from an earlier attempt. Also chooses gloo's interface."""
    with environment.setting(MASTER_ADDR=address, MASTER_PORT=str(port)):
        store, _, _ = next(dist.rendezvous("env://", rank, world, timeout=timeout))
    store.set_timeout(timeout)
    # torchrun keeps its store over a restart, and gloo would call the addresses of ranks that are dead.
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        store = dist.PrefixStore(name_attempt(dist.PrefixStore("speed", store), rank, world, timeout), store)
    # Only the other hosts may know the address by which they reach the first.
    store.set(f"speed/first host/{rank}", f"={_outside_address(address)}")
    _choose_interface(store.get(f"speed/first host/{other}").decode()[1:] for other in (rank, *reversed(range(world))))
    return store


def name_attempt(store: dist.Store, rank: int, world: int, timeout: timedelta) -> str:
    """A new name that all ranks agree on, whatever earlier attempts have left in the store.

    torchrun's count of restarts won't do: it goes up only on hosts whose own ranks have failed.
    """
    if rank > 0:
        name = store.get(f"answer/{store.add('tickets', 1)}").decode()
        store.add(name, 1)
        return name
    name, deadline = secrets.token_hex(8), time.monotonic() + timeout.total_seconds()
    while (arrived := store.add(name, 0) + 1) < world:
        if time.monotonic() > deadline:
            raise dist.DistStoreError(
                f"Only {arrived} of {world} ranks have started within the timeout of {timeout.total_seconds():g} s. "
                "The other hosts' logs may say why."
            )
        for _ in range(store.add("tickets", 0) - store.add("answered", 0)):
            store.set(f"answer/{store.add('answered', 1)}", name)
        time.sleep(_POLL_SECONDS)
    return name
