"""Writes what torch.load reads, a block at a time. torch.save would need every tensor in memory first."""

import io
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from speed_strategy._compat import rebuild_tensor_v3
from speed_strategy.checkpoint.location import Sink
from speed_strategy.checkpoint.restricted_unpickler import Opaque, OpaqueStorage, opaque_class
from speed_strategy.zero.offload.placement import as_bytes
from speed_strategy.zero.state_dict.lazy_tensor import blocks, dense_like

# The record of a file's first tensor.
FIRST_TENSOR = "archive/data/0"
# So that torch can map a tensor in place.
_ALIGNMENT = 64


def write_torch_file(tree: Any, sink: Sink) -> None:
    """The tree's tensors must be CPU tensors or lazy tensors."""
    pickled, sink = io.BytesIO(), Sink(sink)
    pickler = _Pickler(pickled)
    pickler.dump(tree)
    with zipfile.ZipFile(sink, "w") as archive:  # type: ignore[call-overload]

        def add(name: str, size: int, parts: Iterable[Any]) -> None:
            info, large = zipfile.ZipInfo(f"archive/{name}"), size >= 2**30
            header = 30 + len(info.filename) + 4 + 20 * large
            padding = -(sink.tell() + header) % _ALIGNMENT
            info.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
            with archive.open(info, "w", force_zip64=large) as record:
                for part in parts:
                    record.write(part)

        for name, data in ("data.pkl", pickled.getvalue()), ("byteorder", b"little"), ("version", b"3\n"):
            add(name, len(data), [data])
        for number, tensor in enumerate(storage.data for storage in pickler.storages):
            add(f"data/{number}", tensor.nbytes, (as_bytes(block) for block in blocks(tensor) if block.numel()))


# The pickler in C can't be told how to write a class.
class _Pickler(pickle._Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=2)
        self._file = file
        self.storages: dict[OpaqueStorage, int] = {}

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, OpaqueStorage):
            return "storage", value.kind, str(self.storages.setdefault(value, len(self.storages))), "cpu", value.size
        return None

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.is_meta:
            return NotImplemented
        storage = OpaqueStorage(torch.UntypedStorage, value.nbytes, "", value)
        layout = tuple(value.shape), dense_like(value).stride()
        return rebuild_tensor_v3, (storage, 0, *layout, False, OrderedDict(), value.dtype)

    def save_global(self, value: Any, name: str | None = None) -> None:
        if not (isinstance(value, type) and issubclass(value, Opaque)):
            super().save_global(value, name)  # type: ignore[misc]
        elif "." in value.name:
            owner, _, member = value.name.rpartition(".")
            self.save_reduce(getattr, (opaque_class(value.module, owner), member))  # type: ignore[attr-defined]
        else:
            self._file.write(pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode())
