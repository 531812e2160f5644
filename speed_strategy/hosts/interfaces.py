"""Chooses the network interface that gloo listens on.

By default gloo takes the address that the host's name resolves to. On Debian and Ubuntu that is 127.0.1.1, which other
hosts can't reach.
"""

import ipaddress
import os
import socket
from collections.abc import Iterable

import psutil

_VARIABLE = "GLOO_SOCKET_IFNAME"
# This outlasts a fit, as the default process group does: a later fit makes new groups without another rendezvous.
_chosen = ""


def outside_address(name: str) -> str:
    """The address that a name resolves to on this host. Empty if there is none, or only a loopback address."""
    try:
        address = str(socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)[0][4][0])
    except (OSError, UnicodeError):
        return ""
    return "" if ipaddress.ip_address(address).is_loopback else address


def choose_interface(first_host: Iterable[str]) -> None:
    """If gloo's default won't work, choose the interface that leads to the first non-empty address of these."""
    global _chosen
    if os.environ.get(_VARIABLE) or outside_address(socket.gethostname()):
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
        choose_interface([outside_address(os.environ["MASTER_ADDR"])])


def gloo_variables() -> dict[str, str]:
    """What must be added to the environment while a gloo group is made. An interface that the user names is kept."""
    return {_VARIABLE: _chosen} if _chosen and not os.environ.get(_VARIABLE) else {}
