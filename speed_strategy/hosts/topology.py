"""The cores that a process may run on."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True, order=True, kw_only=True)
class Core:
    """A physical core. They sort so that the cores of a NUMA node, and in it those of a socket, are neighbours."""

    node: int = 0
    socket: int = 0
    # Its lowest logical CPU, which names it alike for processes that may use different ones.
    name: int
    # Those of its logical CPUs that the process may use.
    cpus: tuple[int, ...]
    # Differs between performance and efficiency cores.
    kind: str = ""


def allowed_cpus() -> frozenset[int]:
    process = psutil.Process()
    return frozenset(process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(os.cpu_count() or 1))


def read_cores(allowed: frozenset[int], root: Path = Path("/")) -> tuple[Core, ...]:
    """The cores that have any of these logical CPUs."""
    devices = root / "sys/devices"
    nodes = {
        cpu: int(folder.name.removeprefix("node"))
        for folder in devices.glob("system/node/node[0-9]*")
        for cpu in parse_cpus(read_text(folder / "cpulist"))
    }
    atoms = parse_cpus(read_text(devices / "cpu_atom/cpus"))
    cores: list[Core] = []
    left = set(allowed)
    while left:
        cpu = min(left)
        folder = devices / f"system/cpu/cpu{cpu}"
        siblings = parse_cpus(read_text(folder / "topology/thread_siblings_list")) or _likely_siblings(cpu)
        cpus = tuple(sorted(left & siblings | {cpu}))
        left.difference_update(cpus)
        socket = int(read_text(folder / "topology/physical_package_id") or 0)
        kind = "atom" if cpu in atoms else read_text(folder / "cpu_capacity")
        cores.append(Core(node=nodes.get(cpu, 0), socket=socket, name=min(siblings), cpus=cpus, kind=kind))
    return tuple(sorted(cores))


def _likely_siblings(cpu: int) -> set[int]:
    """Without Linux's files only the counts are known. Windows and macOS number a core's logical CPUs in a row."""
    logical = psutil.cpu_count() or 1
    physical = psutil.cpu_count(logical=False) or logical
    return {other for other in range(logical) if other * physical // logical == cpu * physical // logical} | {cpu}


def read_text(path: Path) -> str:
    """Empty for a file that this system lacks or hides."""
    with suppress(OSError):
        return os.fsdecode(path.read_bytes()).strip()
    return ""


def parse_cpus(text: str) -> set[int]:
    """Linux's notation: `0-3,8`."""
    ranges = [part.split("-") for part in text.split(",") if part]
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}


def format_numbers(numbers: Iterable[int]) -> str:
    given = set(numbers)
    starts, ends = (sorted(number for number in given if number + step not in given) for step in (-1, 1))
    return ",".join(str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True))
