"""Which network gloo listens on.

It takes the address that the host's name stands for. On Debian and Ubuntu that is 127.0.1.1, which leads nowhere.
"""

import ipaddress
import os
import socket
from collections.abc import Iterable

import psutil

VARIABLE = "GLOO_SOCKET_IFNAME"


def outside_address(name: str) -> str:
    """What a name stands for on this host. Empty if that is nothing, or a loopback address."""
    try:
        address = str(socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)[0][4][0])
    except (OSError, UnicodeError):
        return ""
    return "" if ipaddress.ip_address(address).is_loopback else address


def choose_interface(first_host: Iterable[str]) -> None:
    """Where gloo needs help, name the interface that leads to the first of these addresses that isn't empty."""
    if os.environ.get(VARIABLE) or outside_address(socket.gethostname()):
        return
    if not (address := next(filter(None, first_host), "")):
        return
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        # For a datagram socket this only looks up the route.
        source = None if probe.connect_ex((address, 1)) else probe.getsockname()[0]
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == source for entry in entries):
            os.environ[VARIABLE] = name


def choose_interface_alone() -> None:
    """For a trainer that makes its own process group: go by the first host's address, as this host knows it."""
    if "MASTER_ADDR" in os.environ:
        choose_interface([outside_address(os.environ["MASTER_ADDR"])])
