"""The GPUs, and what compiles kernels for them."""

import ctypes
import os
import sys
from collections.abc import Iterator

import torch

from speed_strategy.doctor.finding import FAIL, NOTE, OK, Finding, reason
from speed_strategy.doctor.packages import installed_version
from speed_strategy.ops.native.interface import KernelError
from speed_strategy.ops.native.source import Source

_TRIVIAL = Source("doctor.cu", 'extern "C" __global__ void set(int* x) { *x = 1; }', {})


def devices() -> Iterator[Finding]:
    built_for, driver = torch.version.cuda, _driver_version()
    if driver is not None:
        yield Finding(OK, "NVIDIA driver", f"for CUDA {driver[0]}.{driver[1]}")
    if torch.cuda.is_available():
        for index in range(torch.cuda.device_count()):
            gpu = torch.cuda.get_device_properties(index)
            detail = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
            yield Finding(OK, f"cuda:{index}", detail)
    elif driver is None and built_for is None:
        yield Finding(OK, "GPU", "none: there is no NVIDIA driver, and torch is built without CUDA")
    elif driver is None:
        fix = "if there is a GPU, install NVIDIA's driver, or start the container with --gpus=all"
        yield Finding(NOTE, "GPU", f"torch is built for CUDA {built_for}, but there is no NVIDIA driver", fix)
    elif built_for is None:
        fix = f"install a torch that is built for CUDA {driver[0]} or earlier"
        yield Finding(FAIL, "GPU", "there is an NVIDIA driver, but torch is built without CUDA", fix)
    elif driver[0] < int(built_for.split(".")[0]):
        fix = f"update the driver, or install a torch that is built for CUDA {driver[0]}"
        yield Finding(FAIL, "GPU", f"the driver is too old for torch's CUDA {built_for}", fix)
    elif (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        yield Finding(NOTE, "GPU", f"torch finds none with CUDA_VISIBLE_DEVICES={visible}", "unset it, to use them")
    else:
        yield Finding(FAIL, "GPU", "there is a driver, but torch finds no GPU", "see what `nvidia-smi` says")


def compiler() -> Iterator[Finding]:
    """Without a GPU, as on the login node of a cluster, a problem here is only a note."""
    if torch.version.cuda is None:
        return
    major, missing = torch.version.cuda.split(".")[0], FAIL if torch.cuda.is_available() else NOTE
    install = f'pip install "cuda-bindings=={major}.*"'
    if (version := installed_version("cuda-bindings")) is None:
        yield Finding(missing, "cuda-bindings", "not installed, so a GPU runs plain torch ops", install)
        return
    if version.split(".")[0] != major:
        yield Finding(missing, "cuda-bindings", f"{version}, but torch's CUDA is {torch.version.cuda}", install)
        return
    try:
        from speed_strategy.ops.native.driver import compile_cubin, nvrtc
    except (ImportError, OSError) as error:
        yield Finding(
            missing, "cuda-bindings", f"importing it fails with {reason(error)}", f"{install} --force-reinstall"
        )
        return
    yield Finding(OK, "cuda-bindings", version)
    try:
        compile_cubin(_TRIVIAL, "sm_80")
    except KernelError as error:
        package = "nvidia-cuda-nvrtc-cu12" if major == "12" else "nvidia-cuda-nvrtc"
        fix = f'pip install --force-reinstall "{package}=={torch.version.cuda}.*"'
        yield Finding(missing, "NVRTC", reason(error.__cause__ or error), fix)
    else:
        yield Finding(OK, "NVRTC", "{}.{} compiles".format(*nvrtc.nvrtcVersion()[1:]))


def _driver_version() -> tuple[int, int] | None:
    """Ask the driver through ctypes, since cuda-bindings may be missing too."""
    version = ctypes.c_int()
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    failed = driver.cuDriverGetVersion(ctypes.byref(version))
    return None if failed or not version.value else (version.value // 1000, version.value % 1000 // 10)
