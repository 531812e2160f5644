"""What `speed doctor` checks: the packages, the host, the GPUs and each op's kernels."""

import ctypes
import importlib
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from datetime import timedelta
from importlib import metadata
from typing import NamedTuple

import torch
import torch.distributed as dist
from packaging.requirements import Requirement

from speed_strategy.ops import backend
from speed_strategy.ops.core.verification import verify_ops
from speed_strategy.ops.native.interface import KernelError
from speed_strategy.ops.native.source import Source
from speed_strategy.zero.comm.groups import free_without_gil

OK = "ok"
# Something optional is missing, or may come to matter.
NOTE = "note"
# Training would fail, or be slower than it should.
FAIL = "FAIL"

_ALWAYS_SHOWN = ("torch", "lightning")
_OTHER_EXTRAS = ("test", "lint", "cuda", "benchmarks")
_MODULES = {"mosaicml": "composer"}
_SHARED_MEMORY = "/dev/shm"
_ENOUGH_SHARED_MEMORY = 2**30
_TRIVIAL = Source("doctor.cu", 'extern "C" __global__ void set(int* x) { *x = 1; }', {})
_REINSTALL = "reinstall speed-strategy with pip's --no-cache-dir"
_DRIVER = "see what `nvidia-smi` says"


class Finding(NamedTuple):
    status: str
    subject: str
    detail: str
    fix: str = ""


def reason(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:400]


def _installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def versions() -> Iterator[Finding]:
    yield Finding(OK, "Python", f"{platform.python_version()} on {platform.platform()}")
    if (version := _installed_version("speed-strategy")) is None:
        yield Finding(FAIL, "speed-strategy", "imported from a folder, but not installed", "pip install .")
        return
    yield Finding(OK, "speed-strategy", version)
    for requirement in _requirements():
        if _applies(requirement):
            finding = _version(requirement, FAIL, f'pip install "{requirement.name}{requirement.specifier}"')
            if finding.status != OK or requirement.name in _ALWAYS_SHOWN:
                yield finding


def extras() -> Iterator[Finding]:
    if _installed_version("speed-strategy") is None:
        return
    for extra in metadata.metadata("speed-strategy").get_all("Provides-Extra") or ():
        for requirement in () if extra.startswith(_OTHER_EXTRAS) else _requirements():
            if _applies(requirement, extra) and not _applies(requirement) and requirement.name != "speed-strategy":
                yield _optional(requirement, extra)


def _requirements() -> list[Requirement]:
    return [Requirement(line) for line in metadata.requires("speed-strategy") or ()]


def _applies(requirement: Requirement, extra: str = "") -> bool:
    return requirement.marker is None or requirement.marker.evaluate({"extra": extra})


def _version(requirement: Requirement, otherwise: str, fix: str) -> Finding:
    if (version := _installed_version(requirement.name)) is None:
        return Finding(otherwise, requirement.name, "not installed", fix)
    if not requirement.specifier.contains(version, prereleases=True):
        return Finding(otherwise, requirement.name, f"{version}, but {requirement.specifier} is needed", fix)
    return Finding(OK, requirement.name, version)


def _optional(requirement: Requirement, extra: str) -> Finding:
    fix = f'if you need it, pip install "speed-strategy[{extra}]"'
    finding = _version(requirement, NOTE, fix + (", which holds torch at 2.7" if extra == "composer" else ""))
    if finding.status == OK:
        try:
            importlib.import_module(_MODULES.get(requirement.name, requirement.name.replace("-", "_")))
        except Exception as error:
            detail = f"{finding.detail} is installed, but importing it fails with {reason(error)}"
            return Finding(FAIL, requirement.name, detail, "run `pip check`, and reinstall what it or the error names")
    return finding


def processor() -> Iterator[Finding]:
    threads = f"torch uses {torch.get_num_threads()} of {os.cpu_count()} threads"
    yield Finding(OK, "CPU", f"{platform.machine()} with {torch.backends.cpu.get_cpu_capability()}; {threads}")


def shared_memory() -> Iterator[Finding]:
    if not os.path.isdir(_SHARED_MEMORY):
        return
    free = shutil.disk_usage(_SHARED_MEMORY).free
    detail = f"{free // 2**20:,} MiB free"
    if free >= _ENOUGH_SHARED_MEMORY:
        yield Finding(OK, _SHARED_MEMORY, detail)
    else:
        fix = "start the container with --shm-size=8g, or run `mount -o remount,size=8G /dev/shm`"
        yield Finding(NOTE, _SHARED_MEMORY, f"{detail}, which DataLoader workers and NCCL may run out of", fix)


def collectives() -> Iterator[Finding]:
    if not (dist.is_available() and dist.is_gloo_available()):
        yield Finding(
            FAIL, "gloo", "this torch lacks it, so only one rank can train", "install one of torch's own wheels"
        )
        return
    try:
        _reduce_alone()
    except RuntimeError as error:
        fix = "set GLOO_SOCKET_IFNAME to a network interface of this host, or unset it"
        yield Finding(FAIL, "gloo", f"a process group doesn't start: {reason(error)}", fix)
    else:
        yield Finding(OK, "gloo", "a group of one rank starts and reduces")
    if dist.is_nccl_available():
        yield Finding(OK, "NCCL", ".".join(map(str, torch.cuda.nccl.version())))
    elif torch.cuda.device_count() > 1:
        yield Finding(NOTE, "NCCL", "this torch lacks it, so GPUs use gloo, which is slower", "use Linux, or WSL 2")


def _reduce_alone() -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        store = dist.FileStore(os.path.join(folder, "store"), 1)
        dist.init_process_group("gloo", store=store, rank=0, world_size=1, timeout=timedelta(seconds=30))
        try:
            free_without_gil(dist.group.WORLD)
            dist.all_reduce(torch.ones(1))
        finally:
            dist.destroy_process_group()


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
        yield Finding(FAIL, "GPU", "there is a driver, but torch finds no GPU", _DRIVER)


def compiler() -> Iterator[Finding]:
    """Without a GPU, as on the login node of a cluster, a problem here is only a note."""
    if torch.version.cuda is None:
        return
    major, missing = torch.version.cuda.split(".")[0], FAIL if torch.cuda.is_available() else NOTE
    install = f'pip install "cuda-bindings=={major}.*"'
    if (version := _installed_version("cuda-bindings")) is None:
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


def on_cpu() -> Iterator[Finding]:
    return _verify(torch.device("cpu"), None)


def on_gpus() -> Iterator[Finding]:
    """One GPU of each model, and one variant of each op, since each takes a compile."""
    indices = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    for index in sorted({torch.cuda.get_device_name(index): index for index in reversed(indices)}.values()):
        yield from _verify(torch.device("cuda", index), 1)


def _verify(device: torch.device, most_variants: int | None) -> Iterator[Finding]:
    if isinstance(library := backend._library(device), str):
        # A reason ends with its remedy.
        cause, colon, fix = library.rpartition(": ")
        yield Finding(FAIL, f"ops on {device}", f"plain torch, which is slower: {cause or fix}", fix if colon else "")
        return
    for verdict in verify_ops(device, most_variants=most_variants):
        if verdict.problem is None:
            variants = f"{verdict.checked} variant{'s' * (verdict.checked != 1)}"
            yield Finding(OK, verdict.op, f"{library.description}, matches plain torch in {variants}")
        else:
            yield Finding(FAIL, verdict.op, f"on {device}, {verdict.problem}", _REINSTALL)


# Each check, with the advice to give if it raises, crashes or hangs.
CHECKS: dict[str, tuple[Callable[[], Iterator[Finding]], str]] = {
    "versions": (versions, "run `pip check`"),
    "extras": (extras, "run `pip check`"),
    "CPU": (processor, "reinstall torch"),
    "shared memory": (shared_memory, "check the mount"),
    "collectives": (collectives, "set GLOO_SOCKET_IFNAME to a network interface of this host"),
    "GPU": (devices, _DRIVER),
    "CUDA compiler": (compiler, "reinstall cuda-bindings and torch"),
    "ops on cpu": (on_cpu, _REINSTALL),
    "ops on cuda": (on_gpus, _DRIVER),
}
