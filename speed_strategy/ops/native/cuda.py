"""CUDA kernels: compiled at first use, checked, and cached on disk."""

import contextlib
import functools
import hashlib
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from speed_strategy.ops.native.interface import Arguments, KernelError, Variant
from speed_strategy.ops.native.source import Source

if TYPE_CHECKING:
    from speed_strategy.ops.native.driver import Gpu

THREADS = 256
WARP = 32
_MAX_BLOCKS = 2**31 - 1
_DIGEST_SIZE = hashlib.sha256().digest_size


class CudaModule:
    """The kernels of one `.cu` file, in one variant, on one device."""

    def __init__(self, gpu: "Gpu", image: bytes, variant: Variant) -> None:
        self.variant = variant
        self._gpu = gpu
        # The driver may put off loading a function until its first use, so the image stays alive.
        self._image = image
        self._module = gpu.load(image)
        self._functions: dict[str, Any] = {}
        self._resident_blocks: dict[str, int] = {}

    def launch(self, name: str, *arguments: Any, blocks: int) -> None:
        self.prepare(name, *arguments, blocks=blocks)()

    def prepare(self, name: str, *arguments: Any, blocks: int) -> Callable[[], None]:
        """A launch that can be repeated. Each time it takes the current stream, and reads ctypes arguments anew."""
        if not blocks:
            return lambda: None
        if blocks > _MAX_BLOCKS:
            raise KernelError(f"{name} needs {blocks} blocks, more than a launch may have: split the input")
        return functools.partial(self._gpu.launch, self._function(name), blocks, THREADS, Arguments(arguments))

    def resident_blocks(self, name: str) -> int:
        """How many blocks of this kernel the GPU runs at once."""
        if name not in self._resident_blocks:
            self._resident_blocks[name] = self._gpu.resident_blocks(self._function(name), THREADS)
        return self._resident_blocks[name]

    def _function(self, name: str) -> Any:
        if name not in self._functions:
            self._functions[name] = self._gpu.function(self._module, name)
        return self._functions[name]


class CudaLibrary:
    """The kernels of one device."""

    def __init__(self, gpu: "Gpu") -> None:
        self._gpu = gpu
        self.description = f"native CUDA ({gpu.architecture})"

    @classmethod
    def open(cls, device: torch.device) -> "CudaLibrary":
        if torch.version.cuda is None or not torch.cuda.is_available():
            raise KernelError("the CUDA kernels need an NVIDIA GPU and a CUDA build of torch")
        try:
            from speed_strategy.ops.native.driver import Gpu
        except ImportError as error:
            major = torch.version.cuda.split(".")[0]
            raise KernelError(f'cuda-bindings is missing: run `pip install "cuda-bindings=={major}.*"`') from error
        return cls(Gpu(device))

    def load(self, name: str, variant: Variant, check: Callable[[CudaModule], None]) -> CudaModule:
        """Newly compiled code is used and cached only if `check` doesn't raise."""
        source = Source.read(name, variant)
        key = repr((source, self._gpu.identity))
        if (image := _read_cached(key)) is not None:
            return CudaModule(self._gpu, image, variant)
        image = self._gpu.compile(source)
        module = CudaModule(self._gpu, image, variant)
        check(module)
        _write_cached(key, image)
        return module


def _read_cached(key: str) -> bytes | None:
    """Losing an entry costs only a compile, so no failure to read or write one is an error."""
    try:
        content = _cache_path(key).read_bytes()
    except OSError:
        return None
    # The driver is given no length with an image, so it would read past the end of a truncated one.
    digest, image = content[:_DIGEST_SIZE], content[_DIGEST_SIZE:]
    return image if hashlib.sha256(image).digest() == digest else None


def _write_cached(key: str, image: bytes) -> None:
    # Ranks that race write the same bytes, and a rename is atomic, so there is no lock to go stale.
    path = _cache_path(key)
    temporary = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary.write_bytes(hashlib.sha256(image).digest() + image)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def _cache_path(key: str) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = os.environ.get("SPEED_CACHE_DIR") or os.path.join(home, "speed-strategy")
    return Path(folder, f"{hashlib.sha256(key.encode()).hexdigest()}.kernel")
