"""Flat tensors that live in a file, and are read and written in pieces."""

import os
import shutil
import tempfile
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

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
    """One nameless file: no other run can collide with it, and the system removes it however the process ends."""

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

    def zeros(self, numel: int, dtype: torch.dtype) -> "FileTensor":
        size = -(-numel * dtype.itemsize // _BLOCK) * _BLOCK
        with self._lock, explaining(self._folder, max(self._needed, self._end + size)):
            reused = bool(self._free[size])
            offset = self._free[size].pop() if reused else self._grow(size)
        extent = _Extent()
        weakref.finalize(extent, self._free[size].append, offset)
        tensor = FileTensor(self, extent, offset, numel, dtype)
        if reused:
            tensor.write(torch.zeros(numel, dtype=dtype, device="cpu"))
        return tensor

    def transfer(self, offset: int, memory: memoryview, write: bool) -> None:
        with self._lock, explaining(self._folder, max(self._needed, self._end)):
            self._file.seek(offset)
            while memory:
                done = self._file.write(memory) if write else self._file.readinto(memory)
                if not done:
                    raise OSError("the file has been cut short")
                memory = memory[done:]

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
