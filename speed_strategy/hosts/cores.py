"""Gives each rank that computes on the CPU its part of the host's cores and as many threads, until the run ends."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from speed_strategy.hosts import binding, thread_count
from speed_strategy.hosts.cgroups import read_limits
from speed_strategy.hosts.division import Allowance, Division, divide
from speed_strategy.hosts.roster import Roster
from speed_strategy.hosts.topology import allowed_cpus, format_numbers, read_cores

# A start-up line lists the CPUs of no more ranks than this.
_LISTED = 4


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
            cores=cores, limits=read_limits(), can_bind=bind and binding.CAN_BIND, most_threads=thread_count.ceiling()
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
            self._undo.enter_context(binding.bound_to(frozenset(cpu for core in share for cpu in core.cpus)))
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
