"""How the ranks of one host share its cores. Pure arithmetic."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from speed_strategy.hosts.topology import Core

# Ranks keep within NUMA nodes if that leaves each at least this much of an even share.
_WORTH_ALIGNING = Fraction(7, 8)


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
