"""Runs the package's own CUDA kernels on simulated streams, through the emulator in tests/ops/emulator."""

import ctypes
import importlib.util
import os
from pathlib import Path

import torch

from .build import HERE, cached, digest
from .runtime import library, runs_kernels

_EMULATOR = HERE.parents[1] / "ops" / "emulator"


class SimulatedGpu:
    """A stand-in for `native.driver.Gpu`. An image is the content of the emulator's shared library."""

    architecture = "simulated"

    def __init__(self, device):
        self._index = device.index
        self._cache = Path(os.environ["SPEED_SIMULATOR_CACHE"], "kernels")
        self.identity = digest(*((_EMULATOR / name).read_bytes() for name in ("__init__.py", "cuda_on_cpu.h")))

    def compile(self, source):
        def make(scratch):
            emulator = _emulator()
            header = cached(self._cache / f"header-{self.identity}" / "cuda_on_cpu.h.gch", emulator.precompile_header)
            return Path(os.fsdecode(emulator.EmulatedGpu(scratch, header).compile(source)))

        return cached(self._cache / f"source-{digest(repr((self.identity, source)).encode())}.so", make).read_bytes()

    def load(self, image):
        def make(scratch):
            (scratch / "image").write_bytes(image)
            return scratch / "image"

        return ctypes.CDLL(str(cached(self._cache / f"image-{digest(image)}.so", make)))

    def function(self, module, name):
        return module[f"emulate_{name}"]

    def resident_blocks(self, function, threads):
        return 3

    def launch(self, function, blocks, threads, arguments):
        pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        sizes = (ctypes.c_size_t * (len(arguments) + 1))(*map(ctypes.sizeof, arguments))
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        name = function.__name__.encode()
        library().simulator_launch(self._index, stream, name, function, blocks, threads, pointers, sizes)


def install():
    from speed_strategy.ops.native.cuda import CudaLibrary

    if not runs_kernels():
        CudaLibrary.load = _load_nothing
        return
    open_real = CudaLibrary.open

    def open_simulated(cls, device):
        # With no device visible, the package gives its own reason.
        return cls(SimulatedGpu(device)) if torch.cuda.is_available() else open_real(device)

    CudaLibrary.open = classmethod(open_simulated)


def _load_nothing(self, name, variant, check):
    """The package launches through the real cuda-bindings, but there is no code to compile, check or cache."""
    from speed_strategy.ops.native.cuda import CudaModule

    return CudaModule(self._gpu, b"none", variant)


def _emulator():
    """tests/ isn't on a simulated program's path."""
    spec = importlib.util.spec_from_file_location("_cuda_emulator", _EMULATOR / "__init__.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
