"""Keeps full weights in memory-mapped temporary files, for models that no rank has the memory for.

They are ordinary CPU tensors, so any code can initialise or read them, but the system can page them out.
"""

import ctypes
import mmap
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from speed_strategy._compat import tree_leaves
from speed_strategy.config import SpeedConfig
from speed_strategy.ops.core.stand_ins import METADATA
from speed_strategy.zero.offload.placement import HOST, as_bytes, explaining


class MmapWeights:
    def __init__(self, config: SpeedConfig) -> None:
        self._folder = config.nvme_path or tempfile.gettempdir()
        self._smallest = config.min_sharded_size
        self._written = 0

    def write(self, values: Tensor) -> str:
        """The path of a new file that holds a dense tensor."""
        self._written += values.nbytes
        with explaining(self._folder, self._written):
            Path(self._folder).mkdir(parents=True, exist_ok=True)
            handle, path = tempfile.mkstemp(prefix="speed-", dir=self._folder)
            try:
                with open(handle, "wb") as file:
                    file.write(as_bytes(values.as_strided((values.numel(),), (1,)).to(HOST)))
            except BaseException:
                remove(path)
                raise
        return path

    def spill(self, values: Tensor) -> Tensor:
        """A copy of a dense tensor, in a file that no other process can see."""
        path = self.write(values)
        try:
            spilled = map_file(path, values, shared=True)
        finally:
            remove(path)
        vars(spilled.untyped_storage())["_speed_spilled"] = True
        return spilled

    def spill_if_large(self, values: Tensor) -> Tensor:
        return self.spill(values) if values.numel() >= self._smallest else values

    @contextmanager
    def building(self) -> Iterator[None]:
        """Each large parameter that a module gets moves to a file, and leaves memory again after each op on it."""

        def move(module: nn.Module, name: str, param: nn.Parameter) -> None:
            plain = type(param) is nn.Parameter and param.layout == torch.strided and not param.is_meta
            if plain and param.numel() >= self._smallest and not param.is_complex() and not _is_spilled(param):
                dense = torch.empty_like(param, device="meta").stride() == param.stride()
                if dense and param.nbytes == param.untyped_storage().nbytes():
                    param.data = self.spill(param.data)

        hook = nn.modules.module.register_module_parameter_registration_hook(move)
        try:
            with PagingOut():
                yield
        finally:
            hook.remove()


def map_file(path: str, like: Tensor, shared: bool) -> Tensor:
    """Writes to a mapping that isn't `shared` stay in this process."""
    if sys.platform == "win32":
        flat = _map_temporary(path, like, shared)
    else:
        flat = torch.from_file(path, shared=shared, size=like.numel(), dtype=like.dtype, device=HOST)
    vars(flat.untyped_storage())["_speed_mapped"] = True
    return flat.as_strided(like.shape, like.stride()).data


if sys.platform == "win32":

    def _map_temporary(path: str, like: Tensor, shared: bool) -> Tensor:
        """Windows can't remove a mapped file, but removes one opened like this with its last mapping."""
        if not like.numel():
            return torch.empty(0, dtype=like.dtype, device=HOST)
        with open(os.open(path, os.O_RDWR | os.O_TEMPORARY), "r+b") as file:
            mapping = mmap.mmap(file.fileno(), like.nbytes, access=mmap.ACCESS_WRITE if shared else mmap.ACCESS_COPY)
        return torch.frombuffer(mapping, dtype=like.dtype)


def is_mapped(tensor: Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), "_speed_mapped")


def remove(path: str) -> None:
    # On Windows a file that has been mapped goes by itself.
    with suppress(PermissionError, FileNotFoundError):
        os.unlink(path)


def page_out(tensor: Tensor) -> None:
    """Take a spilled tensor's pages out of this process's memory. Their contents stay in the file."""
    if _is_spilled(tensor):
        storage = tensor.untyped_storage()
        address, size = ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes())
        if sys.platform == "win32":
            # On pages that aren't locked, this takes them out of the working set.
            ctypes.windll.kernel32.VirtualUnlock(address, size)
        else:
            ctypes.CDLL(None).madvise(address, size, mmap.MADV_DONTNEED)


def _is_spilled(value: Any) -> bool:
    plain = type(value) in (Tensor, nn.Parameter) and value.is_cpu and value.layout == torch.strided
    return plain and hasattr(value.untyped_storage(), "_speed_spilled")


class PagingOut(TorchFunctionMode):
    """Weights in files leave memory again after each op on them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for value in () if func in METADATA else tree_leaves((args, kwargs)):
            page_out(value)
        return result
