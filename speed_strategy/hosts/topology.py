"""What a process may compute with: its cores, and the limits that Linux's control groups put on its CPU time."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

# A folder's device and inode. Its path won't do: every container calls its own group "/".
Group = tuple[int, int]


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


def read_limits(root: Path = Path("/")) -> dict[Group, float]:
    """How many CPUs' worth of time each group around this process allows, of those that set a limit."""
    limits = {}
    for folder in _folders(root):
        version_1 = [read_text(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        quota, period = read_text(folder / "cpu.max").split() or version_1
        if quota.isdigit():  # No limit is "max" or -1.
            status = folder.stat()
            limits[status.st_dev, status.st_ino] = int(quota) / int(period)
    return limits


def _folders(root: Path) -> Iterator[Path]:
    """This process's groups and their ancestors, as far up as they are mounted."""
    memberships = (line.split(":", 2) for line in read_text(root / "proc/self/cgroup").splitlines())
    paths = {controller: PurePosixPath(path) for _, names, path in memberships for controller in names.split(",")}
    for line in read_text(root / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split(" ")
        path = paths.get("") if kind == "cgroup2" else paths.get("cpu") if "cpu" in options.split(",") else None
        if path is None:
            continue
        top, mounted_at = map(_unescaped, mount.split(" ")[3:5])
        if path.is_relative_to(top) and ".." not in (inner := path.relative_to(top)).parts:
            yield from (root / mounted_at.lstrip("/") / each for each in (inner, *inner.parents))


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)
