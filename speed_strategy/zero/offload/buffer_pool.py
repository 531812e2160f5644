"""Allocates short-lived flat buffers, and returns freed host memory to the system.

On the CPU the buffers come from a pool of mappings. malloc would either map each large block afresh, at a page fault
every 4 KiB, or leave holes between smaller ones that come to several times the memory in use. CUDA's allocator has a
pool already.
"""

import ctypes
import mmap
import sys
import threading
import weakref

import numpy
import psutil
import torch
from torch import Tensor

# Bytes. Smaller buffers come from malloc.
_POOLED_FROM = 2**19

_free: list[mmap.mmap] = []
_taking = threading.Lock()
# In bytes: the growth that is worth the page faults after a trim, and the least resident memory since then.
_TRIMMED_EVERY = 2**26
_least_resident = 0


def empty(numel: int, dtype: torch.dtype, device: torch.device, pinned: bool = False) -> Tensor:
    """An uninitialised buffer. Its memory is reused once no tensor refers to it."""
    size = numel * dtype.itemsize
    if device.type != "cpu" or pinned or size < _POOLED_FROM:
        return torch.empty(numel, dtype=dtype, device=device, pin_memory=pinned)
    block = _take(size)
    lease = numpy.frombuffer(block, numpy.uint8, size)
    weakref.finalize(lease, _free.append, block).atexit = False
    return torch.frombuffer(lease, dtype=dtype)  # type: ignore[arg-type]


def empty_pool() -> None:
    with _taking:
        _free.clear()


def _take(size: int) -> mmap.mmap:
    with _taking:
        if fitting := [block for block in _free if size <= len(block) <= 2 * size]:
            _free.remove(block := min(fitting, key=len))
            return block
        # Giving as much back keeps the pool within what has been in use at one time.
        released = 0
        while _free and released < size:
            released += len(_free.pop(0))
    # Windows charges a copy-on-write mapping twice, and has no fork that could share another kind.
    return mmap.mmap(-1, size, access=mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY)


def trim() -> None:
    """Return the C heap's free memory to the system. Call it after freeing tensors of sizes that won't recur."""
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)


def trim_growth() -> None:
    """`trim`, if the process has grown. It is for temporaries that recur, which the graph's small blocks split."""
    global _least_resident
    resident = psutil.Process().memory_info().rss
    if resident > _least_resident + _TRIMMED_EVERY:
        trim()
        _least_resident = psutil.Process().memory_info().rss
    _least_resident = min(_least_resident, resident)
