"""The limits that Linux's control groups, and so containers, put on a process's CPU time."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from speed_strategy.hosts.topology import read_text

# A folder's device and inode. Its path won't do: every container calls its own group "/".
Group = tuple[int, int]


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
