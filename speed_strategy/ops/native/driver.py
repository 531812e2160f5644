"""Every call to NVRTC and the CUDA driver. Importing this module needs cuda-bindings."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from cuda.bindings import driver, nvrtc

from speed_strategy._compat import cuda_current_raw_stream
from speed_strategy.ops.native.interface import Arguments, KernelError
from speed_strategy.ops.native.source import Source

# Multiply-adds are fused only where the source says so, which lets the optimizer round as it does on a CPU. Without the
# last option, NVRTC 12 takes a generic lambda for host code.
_OPTIONS = ("--std=c++17", "--fmad=false", "--device-as-default-execution-space")


def compile_cubin(source: Source, architecture: str, extra_options: Sequence[str] = ()) -> tuple[bytes, str]:
    """Return machine code and the compiler's log. Needs no GPU.

    PTX would need a driver at least as new as NVRTC; machine code runs on any of the same major version.
    """
    names = [name.encode() for name in source.headers]
    headers = [text.encode() for text in source.headers.values()]
    options = [option.encode() for option in (f"--gpu-architecture={architecture}", *_OPTIONS, *extra_options)]
    program = _call(
        nvrtc.nvrtcCreateProgram, source.text.encode(), source.file_name.encode(), len(names), headers, names
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program).decode(errors="replace")
        log = log.rstrip("\0\n")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise KernelError(f"NVRTC can't compile {source.file_name} for {architecture}: {log or status.name}")
        return _read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN, program), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Gpu:
    """Compiles for one device, and loads and launches code on it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        major, minor = torch.cuda.get_device_capability(device)
        self.architecture = f"sm_{major}{minor}"
        version = _call(nvrtc.nvrtcVersion)
        if major * 10 + minor not in _call(nvrtc.nvrtcGetSupportedArchs):
            raise KernelError(
                f"NVRTC {version[0]}.{version[1]} doesn't know {self.architecture}: install a torch built for this GPU"
            )
        # All, besides its source, that a compiled and checked kernel depends on.
        self.identity = repr((torch.cuda.get_device_name(device), self.architecture, version, _OPTIONS))

        _call(driver.cuInit, 0)
        handle = _call(driver.cuDeviceGet, device.index)
        count = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
        self._multiprocessors = _call(driver.cuDeviceGetAttribute, count, handle)
        # The primary context is the one that torch's memory and streams belong to.
        self._context = _call(driver.cuDevicePrimaryCtxRetain, handle)
        self._context_address = int(self._context)

    def compile(self, source: Source) -> bytes:
        return compile_cubin(source, self.architecture)[0]

    def load(self, image: bytes) -> Any:
        with self._current():
            return _call(driver.cuModuleLoadData, image)

    def function(self, module: Any, name: str) -> Any:
        with self._current():
            return _call(driver.cuModuleGetFunction, module, name.encode())

    def resident_blocks(self, function: Any, threads: int) -> int:
        with self._current():
            each = _call(driver.cuOccupancyMaxActiveBlocksPerMultiprocessor, function, threads, 0)
        return max(each, 1) * self._multiprocessors

    def launch(self, function: Any, blocks: int, threads: int, arguments: Arguments) -> None:
        """Queue a kernel on torch's current stream. The driver has copied the `arguments` on return."""
        # `_current`, `_call` and torch.cuda.current_stream would each cost about as much as the launch itself.
        if int(driver.cuCtxGetCurrent()[1] or 0) != self._context_address:
            with self._current():
                return self.launch(function, blocks, threads, arguments)
        stream = driver.CUstream(cuda_current_raw_stream(self.device.index))
        (status,) = driver.cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, arguments.address, 0)
        if int(status):
            raise KernelError(f"cuLaunchKernel failed with {status.name}")

    @contextmanager
    def _current(self) -> Iterator[None]:
        # The calling thread may have another device's context, or none yet.
        _call(driver.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()


def _call(function: Any, *arguments: Any) -> Any:
    """cuda-bindings returns a status and then the results. Raise on the first, and return the rest."""
    try:
        status, *results = function(*arguments)
    except RuntimeError as error:
        raise KernelError(
            f"cuda-bindings can't call {function.__name__} ({error}): "
            f"check that its major version is that of torch's CUDA, {torch.version.cuda}"
        ) from error
    if int(status):
        raise KernelError(f"{function.__name__} failed with {status.name}")
    return results[0] if len(results) == 1 else results


def _read(get_size: Any, get_content: Any, program: Any) -> bytes:
    content = bytearray(_call(get_size, program))
    _call(get_content, program, content)
    return bytes(content)
