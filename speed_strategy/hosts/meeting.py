"""The rendezvous of ranks on several hosts, before they make their process group."""

import os
import secrets
import time
from datetime import timedelta

import torch.distributed as dist

from speed_strategy.hosts import environment
from speed_strategy.hosts.interfaces import choose_interface, outside_address

_POLL_SECONDS = 0.01


def meet(address: str, port: int, rank: int, world: int, timeout: timedelta) -> dist.Store:
    """A store for `init_process_group`, with nothing in it from an earlier attempt. Also chooses gloo's interface."""
    with environment.setting(MASTER_ADDR=address, MASTER_PORT=str(port)):
        store, _, _ = next(dist.rendezvous("env://", rank, world, timeout=timeout))
    store.set_timeout(timeout)
    # torchrun keeps its store over a restart, and gloo would call the addresses of ranks that are dead.
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        store = dist.PrefixStore(name_attempt(dist.PrefixStore("speed", store), rank, world, timeout), store)
    # Only the other hosts may know the address by which they reach the first.
    store.set(f"speed/first host/{rank}", f"={outside_address(address)}")
    choose_interface(store.get(f"speed/first host/{other}").decode()[1:] for other in (rank, *reversed(range(world))))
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
