"""Compiles the simulator's two libraries, into a cache that is keyed by their sources and by the build of torch."""

import hashlib
import importlib.util
import os
import re
import runpy
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).parent
# The first is preloaded in place of CUDA and NCCL. The second links to torch, and is loaded after it.
RUNTIME, ATEN = "libcuda.so.1", "libsimulated_aten.so"
_RUNTIME_SOURCES = ("streams.cpp", "runtime.cpp", "links.cpp", "nccl.cpp", "probes.cpp")
# These need no GPU, so NVIDIA's own can answer.
_LEFT_TO_NVIDIA = {"ncclGetVersion", "ncclGetErrorString", "__cudaPushCallConfiguration", "__cudaPopCallConfiguration"}


class BuildError(Exception):
    """The simulator can't be built here."""


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("SPEED_CACHE_DIR") or Path(home, "speed-strategy"), "simulator").resolve()


def cached(path: Path, make: Callable[[Path], Path]) -> Path:
    """`make` gets a scratch folder and returns the file that becomes `path`. Of processes that race, one runs it."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not path.exists():
                with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                    make(Path(scratch)).replace(path)
    return path


def digest(*contents: bytes) -> str:
    return hashlib.sha256(repr(contents).encode()).hexdigest()[:16]


def build(kernels: bool = True) -> tuple[Path, Path | None]:
    """The paths of the runtime and of the aten library, for this interpreter's torch. Only kernels need the last."""
    # Importing torch would take seconds.
    if (spec := importlib.util.find_spec("torch")) is None:
        raise BuildError("torch isn't installed.")
    torch = Path(spec.origin).parent
    version = runpy.run_path(str(torch / "version.py"))
    if not version["cuda"]:
        raise BuildError(
            f"the simulator needs a CUDA build of torch, but torch {version['__version__']} has no CUDA. "
            "Install a CUDA build, which needs no GPU."
        )

    def place(name: str, *sources: Path) -> Path:
        texts = [path.read_bytes() for path in (Path(__file__), torch / "version.py", *sorted(sources))]
        return cache_folder() / digest(*texts) / name

    names = _RUNTIME_SOURCES if kernels else (*_RUNTIME_SOURCES, "no_kernels.cpp")
    runtime = place(RUNTIME, *HERE.rglob("*.h"), *(HERE / name for name in names))
    aten = place(ATEN, HERE / "aten.cpp", HERE / "simulator.h")
    return (
        cached(runtime, lambda scratch: _build_runtime(scratch, torch, version["cuda"], names, kernels)),
        cached(aten, lambda scratch: _build_aten(scratch, torch)) if kernels else None,
    )


def _build_runtime(scratch: Path, torch: Path, cuda: str, names: tuple[str, ...], kernels: bool) -> Path:
    headers = sorted((torch.parent / "nvidia").glob("*/include/driver_types.h"))
    if not headers:
        raise BuildError(
            f"NVIDIA's headers aren't beside {torch}. Install the nvidia-cuda-runtime that torch requires."
        )
    major, minor = map(int, cuda.split(".")[:2])
    # CUDA 13 and later have a folder for each version.
    header = next((path for path in headers if path.parts[-3] == f"cu{major}"), headers[-1])
    # As one unit, the sources compile in a third of the time.
    (scratch / "all.cpp").write_text("".join(f'#include "{name}"\n' for name in names))
    flags = [f"-I{HERE}", f"-I{HERE / 'include'}", f"-I{header.parent}", f"-DRUNS_KERNELS={int(kernels)}"]
    version = f"-DTORCH_CUDA_VERSION={1000 * major + 10 * minor}"
    _compile("-O1", *flags, version, "-c", scratch / "all.cpp", "-o", scratch / "all.o")

    # Any other function that torch links to would give NVIDIA's libraries the simulator's handles. It fails instead.
    libraries = [torch / "lib" / f"lib{name}.so" for name in ("c10_cuda", "torch_cuda", "torch_python")]
    missing = _symbols("-D", "--undefined-only", *libraries) - _symbols("--defined-only", scratch / "all.o")
    lines = ['extern "C" int simulator_unsupported(const char*);']
    for name in sorted(missing - _LEFT_TO_NVIDIA):
        if not kernels and re.match(r"(__)?cuda[A-Z]|cu[A-Z]|cublas|nccl[A-Z]", name):
            lines.append(f'extern "C" int {name}() {{ return 0; }}')
        elif name.startswith(("cuda", "__cuda", "nccl")):
            lines.append(f'extern "C" int {name}() {{ return simulator_unsupported("{name}"); }}')
    (scratch / "missing.cpp").write_text("\n".join(lines))
    linking = ["-shared", f"-Wl,-soname,{RUNTIME}", "-pthread", "-ldl"]
    _compile(scratch / "all.o", scratch / "missing.cpp", *linking, "-o", scratch / RUNTIME)
    return scratch / RUNTIME


def _build_aten(scratch: Path, torch: Path) -> Path:
    # The libraries are found at run time because torch has loaded them.
    linking = ["-shared", f"-L{torch / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_cuda"]
    flags = ["-Og", "-fvisibility-inlines-hidden", "-DRUNS_KERNELS=1", "-isystem", torch / "include"]
    _compile(*flags, HERE / "aten.cpp", *linking, "-o", scratch / ATEN)
    return scratch / ATEN


def _compile(*arguments: str | Path) -> None:
    _run(*shlex.split(os.environ.get("CXX", "g++")), "-std=c++20", "-fPIC", "-DNDEBUG", *arguments)


def _symbols(*arguments: str | Path) -> set[str]:
    return {line.split()[-1].partition("@")[0] for line in _run("nm", *arguments).splitlines() if " " in line}


def _run(*command: str | Path) -> str:
    if not shutil.which(command[0]):
        raise BuildError(f"the simulator is built with {command[0]}, which isn't on the path.")
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise BuildError(f"{shlex.join(map(str, command))} failed:\n{result.stderr}")
    return result.stdout
