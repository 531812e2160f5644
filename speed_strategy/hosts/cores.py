"""Gives each rank that computes on the CPU its part of the host's cores and as many threads, until the run ends."""

import math
import os
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import psutil
import torch

from speed_strategy.hosts import thread_count
from speed_strategy.hosts.roster import Roster
from speed_strategy.hosts.topology import Core, allowed_cpus, format_numbers, read_cores, read_limits

CAN_BIND = sys.platform == "linux"
# While the process is bound: to which CPUs, and what it had before.
_bound: list[tuple[frozenset[int], frozenset[int]]] = []
# Ranks keep within NUMA nodes if that leaves each at least this much of an even share.
_WORTH_ALIGNING = Fraction(7, 8)
# A start-up line lists the CPUs of no more ranks than this.
_LISTED = 4


@contextmanager
def _bound_to(cpus: frozenset[int]) -> Iterator[None]:
    """Bind this process to some logical CPUs. Only Linux needs it, since it moves ranks between NUMA nodes."""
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


@dataclass(frozen=True, kw_only=True)
class Allowance:
    """What one rank may use."""

    cores: tuple[Core, ...]
    # CPUs' worth of time, by the control group that sets the limit.
    limits: Mapping[Any, float] = field(default_factory=dict)
    can_bind: bool = True
    most_threads: int | None = None


@dataclass(frozen=True, kw_only=True)
class Division:
    # The same for every rank, since each step waits for the slowest.
    threads: int
    # Each rank's cores, or None where the ranks stay as they are.
    shares: list[Sequence[Core]] | None
    # Whether it is a control group that allows no more threads.
    limited: bool


def divide(ranks: Sequence[Allowance]) -> Division:
    """Assign every core to a rank, however few the threads, so that two jobs on a host don't crowd its first cores."""
    cores = ranks[0].cores
    # A launcher has placed ranks whose cores differ. A rank bound to efficiency cores would hold up the others.
    binds = all(rank.can_bind and rank.cores == cores for rank in ranks) and len({core.kind for core in cores}) == 1
    shares = None
    if binds and 1 < len(ranks) <= len(cores):
        shares = _split(cores, len(ranks), least=math.ceil(len(cores) // len(ranks) * _WORTH_ALIGNING))
        by_cores = min(map(len, shares))
    else:
        users = Counter(core.name for rank in ranks for core in rank.cores)
        by_cores = min(int(sum(Fraction(1, users[core.name]) for core in rank.cores)) for rank in ranks)
    by_cores = min([by_cores, *(rank.most_threads for rank in ranks if rank.most_threads)])
    members: Counter[Hashable] = Counter(group for rank in ranks for group in rank.limits)
    by_time = [int(cpus / members[group]) for rank in ranks for group, cpus in rank.limits.items()]
    threads = min([by_cores, *by_time])
    return Division(threads=max(threads, 1), shares=shares, limited=threads < by_cores)


def _split(cores: Sequence[Core], count: int, least: int) -> list[Sequence[Core]]:
    """Split the cores into `count` ranges of at least `least`, at the borders of NUMA nodes where possible."""
    total = len(cores)
    cuts = [
        (min(cut // before, (total - cut) // (count - before)), cut, before)
        for cut in range(1, total)
        if cores[cut - 1].node != cores[cut].node
        for before in range(1, count)
    ]
    smallest, cut, before = max(cuts, default=(0, 0, 0))
    if smallest >= least:
        return _split(cores[:cut], before, least) + _split(cores[cut:], count - before, least)
    return [cores[total * index // count : total * (index + 1) // count] for index in range(count)]


@dataclass(frozen=True)
class _Rank:
    allowance: Allowance
    chosen: bool


class Cores:
    """All ranks must create it together. If the user has set any rank's thread count, its host is left alone."""

    def __init__(self, roster: Roster, gather: Callable[[Any], list[Any]], bind: bool = True) -> None:
        self._undo = ExitStack()
        cores, neighbours = read_cores(allowed_cpus()), roster.neighbours
        allowance = Allowance(
            cores=cores, limits=read_limits(), can_bind=bind and CAN_BIND, most_threads=thread_count.ceiling()
        )
        everyone = gather(_Rank(allowance, thread_count.is_chosen(cores, len(neighbours))))
        ranks = [everyone[rank] for rank in neighbours]
        before = torch.get_num_threads()
        if any(rank.chosen for rank in ranks):
            self.description = f"{_threads(before)}, as you have set"
            return
        division = divide([rank.allowance for rank in ranks])
        self.description = _describe(division, [rank.allowance for rank in ranks])
        if division.shares is not None:
            share = division.shares[neighbours.index(roster.rank)]
            self._undo.enter_context(_bound_to(frozenset(cpu for core in share for cpu in core.cpus)))
        if division.threads != before:
            torch.set_num_threads(division.threads)
            self._undo.callback(_put_back, division.threads, before)

    def release(self) -> None:
        self._undo.close()


def _put_back(ours: int, before: int) -> None:
    if torch.get_num_threads() == ours:
        torch.set_num_threads(before)


def _describe(division: Division, ranks: Sequence[Allowance]) -> str:
    text = _threads(division.threads) + (", the most within the cgroup's CPU limit" if division.limited else "")
    if division.shares is None:
        placed = len({rank.cores for rank in ranks}) > 1
        count = len({core.name for rank in ranks for core in rank.cores})
        return f"{text}, on {'the CPUs that the launcher gave it' if placed else _counted(count, 'core')}"
    cpus = [format_numbers(cpu for core in share for cpu in core.cpus) for share in division.shares]
    listed = cpus if len(cpus) <= _LISTED else [*cpus[: _LISTED - 2], "...", cpus[-1]]
    nodes = len({core.node for core in ranks[0].cores})
    return f"{text}, bound to CPUs {' | '.join(listed)}" + (f" of {nodes} NUMA nodes" if nodes > 1 else "")


def _threads(count: int) -> str:
    return f"{_counted(count, 'thread')} per rank"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
