"""The CPU library that was built at install time."""

import ctypes
import enum
import importlib.metadata
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from speed_strategy._compat import EXTENSION_FILE
from speed_strategy.ops.native.interface import KernelError, Variant, c_argument, template_arguments
from speed_strategy.registry import IMPORTING_PROCESS

_ABI = 5
_LABELS = {"avx512": "AVX-512", "avx2": "AVX2", "neon": "NEON", "baseline": "baseline"}
_REBUILD = "reinstall speed-strategy with a C++17 compiler on the path and pip's --no-cache-dir"

# Fewer elements than this are done by the time that other threads have woken.
_PARALLEL_FROM = 1 << 17


class Trait(enum.Flag):
    """What bears on matrix products. csrc/cpu/library.cpp reports the first three."""

    AMD = 1
    AMX = 2
    # AVX512-BF16, in both the CPU and the library.
    BF16 = 4
    # The instruction set has the kernels of csrc/cpu/products.
    PRODUCTS = 8
    AVX512 = 16


@dataclass(frozen=True)
class CpuKernel:
    function: Any

    def __call__(self, *arguments: Any, elements: int) -> None:
        """Run the kernel without the GIL, on torch's number of threads if it has enough `elements` to work on."""
        self.prepare(*arguments, elements=elements)()

    def prepare(self, *arguments: Any, elements: int) -> Callable[[], None]:
        """A call that can be repeated. Each time it counts the threads, and reads ctypes arguments anew."""
        values, parallel = [c_argument(value) for value in arguments], elements >= _PARALLEL_FROM
        return lambda: self.function(ctypes.c_int64(torch.get_num_threads() if parallel else 1), *values)


class CpuLibrary:
    """The kernels for one instruction set: by default, the best that this CPU has."""

    def __init__(self, instruction_set: str | None = None) -> None:
        try:
            self._library = ctypes.CDLL(str(library_path()))
        except OSError as error:
            raise KernelError(f"the CPU library doesn't load ({error}): {_REBUILD}") from error
        if self._library.speed_abi() != _ABI:
            raise KernelError(f"the CPU library was built from another version of the source: {_REBUILD}")

        self._library.speed_instruction_sets.restype = ctypes.c_char_p
        self.instruction_sets: list[str] = self._library.speed_instruction_sets().decode().split()
        self.instruction_set = instruction_set or self.instruction_sets[0]
        if self.instruction_set not in self.instruction_sets:
            raise KernelError(f"this CPU has no {instruction_set}: choose from {', '.join(self.instruction_sets)}")
        self.description = f"native CPU ({_LABELS[self.instruction_set]})"
        found = Trait(self._library.speed_traits()) | Trait.PRODUCTS
        self.traits = {"avx512": found | Trait.AVX512, "avx2": found & ~Trait.BF16}.get(self.instruction_set, Trait(0))
        self.share_threads(True)

    def share_threads(self, share: bool) -> None:
        """Run all kernels on torch's OpenMP threads where that is possible, or else on the library's own pool."""
        parallel = None
        # torch's OpenMP runtime hangs in a forked child.
        if share and sys.platform == "linux" and os.getpid() == IMPORTING_PROCESS:
            # A look-up in torch's extension also searches the libraries that it depends on.
            parallel = getattr(ctypes.CDLL(EXTENSION_FILE), "GOMP_parallel", None)
        self._library.speed_share_threads(parallel)

    def load(self, name: str, variant: Variant) -> CpuKernel:
        symbol = "_".join(["speed", name, *template_arguments(variant), self.instruction_set])
        try:
            function = self._library[symbol]
        except AttributeError as error:
            raise KernelError(f"the CPU library has no {symbol}: {_REBUILD}") from error
        function.restype = None
        return CpuKernel(function)


def library_path() -> Path:
    # Ask the installation rather than look beside this file, which may be a checkout's copy that shadows it.
    try:
        distribution = importlib.metadata.distribution("speed-strategy")
    except importlib.metadata.PackageNotFoundError as error:
        raise KernelError("speed-strategy isn't installed, so it has no CPU library: run `pip install .`") from error
    suffix = ".dll" if sys.platform == "win32" else ".so"
    path = Path(str(distribution.locate_file(f"speed_strategy/ops/native/lib/speed_cpu{suffix}")))
    if not path.exists():
        raise KernelError(f"the CPU library wasn't built: {_REBUILD}")
    return path
