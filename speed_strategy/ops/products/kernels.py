"""Whose matrix products and attention suit this CPU, and how ours are called.

The choice follows from the vendor and the instructions, never from a timing, so a resumed run gives the same bits.
"""

import ctypes
import functools
import threading

import torch

from speed_strategy._compat import (
    disable_current_modes,
    is_avx512_bf16_supported,
    is_avx512_supported,
    onednn_supports_bf16,
)
from speed_strategy.ops import backend
from speed_strategy.ops.core.pages import on_huge_pages
from speed_strategy.ops.core.tensors import KERNEL_DTYPES
from speed_strategy.ops.native.cpu import CpuKernel, CpuLibrary, Trait

# Fewer multiply-adds than this don't pay for a call from Python.
LEAST_WORK = 2**19

_CPU = torch.device("cpu")
# The bytes of workspace for each thread that are kept between calls. Only attention on long sequences needs more.
_KEPT_BYTES = 6 << 20
# Fewer multiply-adds than this are done by the time that other threads have woken.
_PARALLEL_FROM = 1 << 21


def cpu_multiplies_bf16() -> bool:
    """Whether torch's bf16 products run on instructions made for them."""
    # oneDNN also accepts bf16 on AVX-512 without the instructions for it, and then emulates them.
    if is_avx512_supported() and not is_avx512_bf16_supported():
        return False
    return bool(torch.backends.mkldnn.enabled and onednn_supports_bf16())


def traits() -> Trait:
    library = backend._library(_CPU)
    return library.traits if isinstance(library, CpuLibrary) else Trait(0)


def attention_dtypes() -> tuple[torch.dtype, ...]:
    """The dtypes in which our attention takes the place of torch's."""
    found = traits()
    if Trait.PRODUCTS not in found:
        return ()
    # torch can use instructions that we don't: AMX, or those that an older compiler has left out of our library.
    outdone = (Trait.AMX in found or Trait.BF16 not in found) and cpu_multiplies_bf16()
    return tuple(dtype for dtype in KERNEL_DTYPES if not (outdone and dtype == torch.bfloat16))


def matmul_dtypes() -> tuple[torch.dtype, ...]:
    """The dtypes in which our product takes the place of torch's."""
    found = traits()
    if Trait.AMD not in found:
        return ()
    # On AMD's CPUs, torch's MKL is as fast as AVX2 allows in fp32, and no faster.
    return tuple(dtype for dtype in attention_dtypes() if dtype != torch.float32 or Trait.AVX512 in found)


@functools.cache
def _load(library: CpuLibrary, name: str) -> tuple[CpuKernel, bool]:
    return library.load(name, ()), Trait.BF16 in library.traits


class _Workspace(threading.local):
    """Workspace in csrc/cpu/products/workspace.h. Memory that stays is in the cache, and costs no page faults."""

    def __init__(self) -> None:
        self.memory: torch.Tensor | None = None
        self.struct = (ctypes.c_int64 * 3)()

    def resize(self, size: int) -> None:
        self.struct[:], self.memory = [0, 0, 0], None
        if size:
            with disable_current_modes():
                self.memory = on_huge_pages(torch.empty(size, dtype=torch.uint8, device=_CPU))
            self.struct[:2] = [self.memory.data_ptr(), size]


_workspace = _Workspace()


def run(name: str, arguments: bytes, dtype: torch.dtype, work: int) -> None:
    """Call a kernel of csrc/cpu/products, on operands of this dtype, for about `work` multiply-adds."""
    kernel, has_bf16 = _load(backend._library(_CPU), name)
    struct = _workspace.struct
    threads, pairs = torch.get_num_threads(), has_bf16 and dtype is torch.bfloat16
    values = ctypes.c_int64(threads if work >= _PARALLEL_FROM else 1), arguments, ctypes.c_int64(pairs), struct
    kernel.function(*values)
    if struct[2] > struct[1]:
        _workspace.resize(struct[2])
        kernel.function(*values)
    if struct[1] > _KEPT_BYTES * threads:
        _workspace.resize(0)


def release_workspace() -> None:
    _workspace.resize(0)
