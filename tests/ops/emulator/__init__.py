"""A stand-in for `native.driver.Gpu` that runs the real CUDA source on CPU tensors."""

import ctypes
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from speed_strategy.ops.native.interface import KernelError

HERE = Path(__file__).parent
# A GPU faults on a misaligned access, where a CPU would let it pass.
_FLAGS = ("-ffp-contract=off", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error")


def build_library(source: Path, library: Path, *flags: str) -> None:
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    if sys.platform == "win32" or not shutil.which(compiler[0]):
        # The simulated GPU uses this module in programs that have no pytest.
        import pytest

        pytest.skip("needs a POSIX C++ compiler")
    command = [*compiler, "-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", *flags, source, "-o", library]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise KernelError(f"{source.name} doesn't compile: {result.stderr}")


def precompile_header(folder: Path) -> Path:
    """Reading this header would be half of each kernel's compile. GCC uses the result in its place."""
    if not (result := folder / "cuda_on_cpu.h.gch").exists():
        build_library(HERE / "cuda_on_cpu.h", result, *_FLAGS, "-x", "c++-header")
    return result


class EmulatedGpu:
    architecture = identity = "emulated"

    def __init__(self, folder: Path, header: Path | None = None):
        self.folder, self.header = folder, header
        self.compiles = 0
        self.launches = []
        self.blocks_at_once = 3
        self.only_last_block = False

    def compile(self, source):
        """The image is the path of a shared library."""
        self.compiles += 1
        folder = self.folder / hashlib.sha256(repr(source).encode()).hexdigest()[:16]
        library = folder / "kernels.so"
        if not library.exists():
            included = [source.headers[name] for name in re.findall(r'#include "(.*)"', source.text)]
            text = "\n".join([source.text, *included])
            kernels = re.findall(r"__global__ void (?:__launch_bounds__\(.*?\))?\s*(\w+)\(", text)
            main = "\n".join([source.text, *(f"EMULATE({kernel})" for kernel in kernels)])
            for name, text in {**source.headers, "main.cpp": main}.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_text(text)
            header = self.header or precompile_header(self.folder)
            includes = [f"-I{header.parent}", f"-I{folder}", f"-I{HERE}", "-include", "cuda_on_cpu.h"]
            build_library(folder / "main.cpp", library, *includes, *_FLAGS)
        return os.fsencode(library)

    def load(self, image):
        return ctypes.CDLL(os.fsdecode(image))

    def function(self, module, name):
        function = module[f"emulate_{name}"]
        function.restype = ctypes.c_char_p
        return function

    def resident_blocks(self, function, threads):
        return self.blocks_at_once

    def launch(self, function, blocks, threads, arguments):
        self.launches.append(function.__name__.removeprefix("emulate_"))
        pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        sizes = (ctypes.c_size_t * (len(arguments) + 1))(*map(ctypes.sizeof, arguments))
        if error := function(blocks - 1 if self.only_last_block else 0, blocks, threads, pointers, sizes):
            raise KernelError(error.decode())
