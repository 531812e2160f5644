"""How much memory a rank may use."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil
import torch

from speed_strategy.memory.footprint import Footprint
from speed_strategy.sizes import format_size

# The rest is for what no estimate sees: the allocator's holes, and the libraries' own buffers.
USABLE = 0.9

# For each version of cgroups: its folder, the files with the limit and the use, and the statistic for idle file cache.
_CGROUPS = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Bytes for each rank. None is no limit. `sharers` ranks pool their host memory, so one may use more to save."""

    device: int
    host: int | None = None
    disk: int | None = None
    on_cpu: bool = False
    sharers: int = 1

    def shortfall(self, footprint: Footprint) -> str | None:
        """What doesn't fit, if anything."""
        saving = footprint.resting + (footprint.saving - footprint.resting) // self.sharers
        needs = [
            (footprint.device, self.device, "of memory" if self.on_cpu else "on the GPU"),
            (footprint.host, self.host, "of host memory"),
            (saving, self.device if self.on_cpu else self.host, "of host memory to save a single file"),
            (footprint.disk, self.disk, "on disk"),
        ]
        short = (f"{format_size(need)} {what}" for need, has, what in needs if has is not None and need > USABLE * has)
        return next(short, None)


def free_on_gpu(device: torch.device) -> int:
    """Free bytes, including what torch's allocator has reserved and isn't using."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def free_on_host() -> int:
    return max(0, min([psutil.virtual_memory().available, *room_in_cgroups(Path("/"))]))


def free_on_disk(folder: str) -> int:
    """The folder needn't exist yet."""
    path = Path(folder).absolute()
    return shutil.disk_usage(next((each for each in (path, *path.parents) if each.exists()), path)).free


def room_in_cgroups(root: Path) -> Iterator[int]:
    """The free bytes under each limit of this process's cgroups and their parents, as containers and SLURM set."""
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text(encoding="utf-8").splitlines() if memberships.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUPS:
            continue
        mount, limit, use, cache = _CGROUPS[controller]
        own = PurePosixPath(group.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / mount / each for each in (own, *own.parents)):
            # A container sees only part of the tree, and a group without a limit says "max".
            with suppress(OSError, ValueError):
                most, used, statistics = ((folder / n).read_text(encoding="utf-8") for n in (limit, use, "memory.stat"))
                yield int(most) - int(used) + int(dict(map(str.split, statistics.splitlines())).get(cache, 0))
