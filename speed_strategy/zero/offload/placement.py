"""Decides whether a rank keeps its shards on its device, in host memory or in a file, and moves values there."""

import os
import shutil
import tempfile
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from speed_strategy.config import SpeedConfig
from speed_strategy.ops.optim.master_weights import FROZEN_REMAINDER, join_master, split_frozen, split_master
from speed_strategy.zero.comm.streams import beside_compute
from speed_strategy.zero.offload import buffer_pool

HOST = torch.device("cpu")
_BLOCK = 4096


@contextmanager
def explaining(folder: str | Path, needed: int) -> Iterator[None]:
    """Add the folder and the bytes that this rank needs there to an error of the file system."""
    try:
        yield
    except OSError as error:
        raise OSError(
            error.errno,
            f"This rank needs {needed:,} bytes in {folder}, but can't write them ({error.strerror or error}). "
            "Free some space, or choose another folder: by nvme_path or, in a run without that, by TMPDIR.",
        ) from error


def as_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().view(-1).view(torch.uint8).numpy().data


class Disk:
    """Allocates flat tensors in one anonymous file, which the system removes however the process ends."""

    def __init__(self, folder: str, needed: int) -> None:
        self._folder, self._needed = folder, needed
        with explaining(folder, needed):
            Path(folder).mkdir(parents=True, exist_ok=True)
            if (free := shutil.disk_usage(folder).free) < needed:
                raise OSError(f"only {free:,} are free")
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._end = 0
        self._free: dict[int, list[int]] = defaultdict(list)

    def empty(self, numel: int, dtype: torch.dtype) -> "FileTensor":
        return self._allocate(numel, dtype)[0]

    def zeros(self, numel: int, dtype: torch.dtype) -> "FileTensor":
        tensor, reused = self._allocate(numel, dtype)
        if reused:
            tensor.write(torch.zeros(numel, dtype=dtype, device="cpu"))
        return tensor

    def _allocate(self, numel: int, dtype: torch.dtype) -> tuple["FileTensor", bool]:
        size = -(-numel * dtype.itemsize // _BLOCK) * _BLOCK
        with self._lock, explaining(self._folder, max(self._needed, self._end + size)):
            reused = bool(self._free[size])
            offset = self._free[size].pop() if reused else self._grow(size)
        extent = _Extent()
        weakref.finalize(extent, self._free[size].append, offset)
        return FileTensor(self, extent, offset, numel, dtype), reused

    def transfer(self, offset: int, memory: memoryview, write: bool) -> None:
        with self._lock, explaining(self._folder, max(self._needed, self._end)):
            while memory:
                # A forked process shares the position in the file, and may read too.
                if not write and hasattr(os, "preadv"):
                    done = os.preadv(self._file.fileno(), [memory], offset)
                else:
                    self._file.seek(offset)
                    done = self._file.write(memory) if write else self._file.readinto(memory)
                if not done:
                    raise OSError("the file has been cut short")
                memory, offset = memory[done:], offset + done

    def _grow(self, size: int) -> int:
        offset = self._end
        # Taking the blocks now makes a full disk an error at the start, and not in the middle of a step.
        if size and hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self._file.fileno(), offset, size)
        else:
            self._file.truncate(offset + size)
        self._end += size
        return offset


class _Extent:
    """A stretch of the file. It is free again when the last tensor in it has gone."""


class FileTensor:
    """A flat tensor in a `Disk`'s file. Slicing it gives a view, and reads nothing."""

    def __init__(self, disk: Disk, extent: _Extent, offset: int, numel: int, dtype: torch.dtype) -> None:
        self._disk, self._extent, self._offset, self._numel, self.dtype = disk, extent, offset, numel, dtype

    def numel(self) -> int:
        return self._numel

    def __getitem__(self, span: slice) -> "FileTensor":
        start, stop, _ = span.indices(self._numel)
        return FileTensor(
            self._disk, self._extent, self._offset + start * self.dtype.itemsize, stop - start, self.dtype
        )

    def read_into(self, out: Tensor) -> None:
        assert (out.numel(), out.dtype) == (self._numel, self.dtype)
        self._disk.transfer(self._offset, as_bytes(out), write=False)

    def write(self, values: Tensor) -> None:
        assert (values.numel(), values.dtype) == (self._numel, self.dtype)
        self._disk.transfer(self._offset, as_bytes(values), write=True)


# A flat tensor, wherever it is kept. Slices of it are views.
Held = Tensor | FileTensor


@dataclass(frozen=True)
class Memory:
    device: torch.device
    pinned: bool = False

    def zeros(self, numel: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(numel, dtype=dtype, device=self.device, pin_memory=self.pinned)


Place = Memory | Disk


def offloads(config: SpeedConfig, device: torch.device) -> bool:
    """Whether the offload options move anything. A CPU rank's memory is the host's already."""
    return config.nvme_path is not None or device.type != "cpu"


class Placement:
    """`state` holds optimizer state and master remainders, and `shards` holds sharded weights and gradients."""

    def __init__(self, config: SpeedConfig, device: torch.device, bytes_offloaded: int) -> None:
        self.offloads_state = bool(config.offload_optimizer) and offloads(config, device)
        self.offloads_shards = bool(config.offload_parameters) and offloads(config, device)
        disk = Disk(config.nvme_path, bytes_offloaded) if config.nvme_path and self.offloads_state else None
        # Only the CPU reads the state, and torch rounds each pinned allocation up to a power of two.
        self.state: Place = (disk or Memory(HOST)) if self.offloads_state else Memory(device)
        self.shards: Place = (disk or Memory(HOST, pinned=True)) if self.offloads_shards else Memory(device)
        self.stores = Stores()


class Stores:
    """Writes shards from a GPU to the host while the GPU computes on. One write is under way at a time."""

    def __init__(self) -> None:
        self._pending: tuple[torch.cuda.Event, Held, Tensor, Tensor] | None = None

    def start(self, held: Held, values: Tensor) -> None:
        self.finish()
        if not values.is_cuda or is_on(held, values.device):
            store(held, values)
            return
        staged = (
            held if isinstance(held, Tensor) else buffer_pool.empty(values.numel(), values.dtype, HOST, pinned=True)
        )
        with beside_compute(values.device, "to host") as copied:
            staged.copy_(values, non_blocking=True)
        # `values` is kept so that its memory isn't used again before the copy has run.
        self._pending = copied[0], held, staged, values

    def finish(self) -> None:
        if self._pending is not None:
            (copied, held, staged, _), self._pending = self._pending, None
            copied.synchronize()
            store(held, staged)


def is_on(held: Held, device: torch.device) -> bool:
    return isinstance(held, Tensor) and held.device == device


def load(held: Held, device: torch.device) -> Tensor:
    """The tensor itself if it is on that device, or else a copy."""
    if isinstance(held, Tensor):
        return held.to(device)
    values = buffer_pool.empty(held.numel(), held.dtype, HOST, pinned=device.type == "cuda")
    held.read_into(values)
    return values.to(device)


def load_into(out: Tensor, held: Held) -> None:
    if isinstance(held, FileTensor) and out.is_cpu:
        held.read_into(out)
    else:
        out.copy_(held if isinstance(held, Tensor) else load(held, HOST))


def start_loading(out: Tensor, held: Held) -> None:
    """As `load_into`, without waiting for a GPU. The host must not write to `held` before the copy has run."""
    if isinstance(held, FileTensor):
        held.read_into(staged := buffer_pool.empty(held.numel(), held.dtype, HOST, pinned=out.is_cuda))
        held = staged
    out.copy_(held, non_blocking=True)


def store(held: Held, values: Tensor) -> None:
    """Copy `values` into `held`, unless they are the same tensor, as they are when `load` made no copy."""
    if isinstance(held, FileTensor):
        held.write(values.to(HOST))
    elif values is not held:
        held.copy_(values)


def load_master(device: torch.device, weight: Held, remainder: Held | None = None) -> Tensor:
    """A weight's exact values. As with `load`, a weight that isn't split may be returned itself."""
    values = load(weight, device)
    return values if remainder is None else join_master(values, load(remainder, device))


def store_master(weight: Held, remainder: Held | None, values: Tensor) -> None:
    """Store exact values in a weight, or in its 16-bit half and the master remainder if it is split."""
    if remainder is not None and remainder.dtype == FROZEN_REMAINDER:
        values, rest = split_frozen(values, weight.dtype)
        # Pages of zeros that are never written take no memory.
        if rest.any() or load(remainder, HOST).any():
            store(remainder, rest)
    elif remainder is not None:
        values, rest = split_master(values, weight.dtype)
        store(remainder, rest)
    store(weight, values)


def put(place: Place, values: Tensor) -> Held:
    held = place.zeros(values.numel(), values.dtype)
    store(held, values)
    return held
