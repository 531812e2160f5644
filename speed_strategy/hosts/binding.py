"""Binds this process to some logical CPUs for a while. Only on Linux, which moves ranks between NUMA nodes."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import psutil

from speed_strategy.hosts.topology import allowed_cpus

CAN_BIND = sys.platform == "linux"
# While the process is bound: to which CPUs, and what it had before.
_bound: list[tuple[frozenset[int], frozenset[int]]] = []


@contextmanager
def bound_to(cpus: frozenset[int]) -> Iterator[None]:
    before, process = allowed_cpus(), psutil.Process()
    _move([process], before, cpus)
    _bound.append((cpus, before))
    try:
        yield
    finally:
        if os.getpid() == process.pid:
            _bound.remove((cpus, before))
            # Spawned DataLoader workers have inherited the CPUs, and may persist.
            _move([process, *process.children(recursive=True)], cpus, before)


def _move(processes: Iterable[psutil.Process], old: frozenset[int], new: frozenset[int]) -> None:
    """Change the affinity of each thread from `old` to `new`. A thread that other code has placed is left alone."""
    if sys.platform != "linux":
        return
    for process in processes:
        # Threads and processes may end meanwhile, and a sandbox may forbid the call.
        with suppress(psutil.Error):
            for thread in process.threads():
                with suppress(OSError):
                    if os.sched_getaffinity(thread.id) == old:
                        os.sched_setaffinity(thread.id, new)


def _free_forked_child() -> None:
    """DataLoader workers may run wherever a CPU is idle, and not only beside their rank's threads."""
    while _bound:
        _move([psutil.Process()], *_bound.pop())


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_free_forked_child)
