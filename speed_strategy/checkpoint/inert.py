"""Reads pickles and torch.save files without importing or calling anything that they name, and tensors on demand."""

import copyreg
import io
import pickle
import struct
import zipfile
from collections import Counter, OrderedDict
from functools import partial
from typing import IO, Any

import torch
from torch import Tensor

from speed_strategy.checkpoint.errors import parsing
from speed_strategy.checkpoint.location import Location
from speed_strategy.zero.deferred import Deferred, dense_like, flat

_PLAIN = {
    "collections.OrderedDict": OrderedDict,
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    **{f"{module}.{kind.__name__}": kind for module in ("builtins", "__builtin__") for kind in (set, complex)},
    **{f"torch.{name}": value for name, value in vars(torch).items() if isinstance(value, torch.dtype)},
}
_STORAGES = {f"torch.{name}": dtype for dtype, name in torch.storage._dtype_to_storage_type_map().items()}
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")


class Opaque:
    """Stands for an object of another's class, or for a function's result. It is written back as it was read."""

    module = name = ""
    args: tuple[Any, ...]
    state: Any = None
    called = False

    def __new__(cls, *args: Any) -> "Opaque":
        self = super().__new__(cls)
        vars(self).update(args=args, elements=[], entries=[])
        return self

    def __init__(self, *args: Any) -> None:
        self.called = True

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        vars(self)["entries"].append((key, value))

    def append(self, value: Any) -> None:
        vars(self)["elements"].append(value)

    def __reduce__(self) -> Any:
        make = (type(self), self.args) if self.called else (copyreg.__newobj__, (type(self), *self.args))  # type: ignore[attr-defined]
        return *make, self.state, iter(vars(self)["elements"]), iter(vars(self)["entries"])

    def __repr__(self) -> str:
        return f"an object of {self.module}.{self.name}"


def fields(value: Any) -> dict[str, Any]:
    """The attributes of a stored object, or the items of a stored mapping."""
    if not isinstance(value, Opaque):
        return dict(value)
    given = [part for part in (*value.args, value.state) if isinstance(part, dict)]
    return {key: item for part in given for key, item in part.items()} | dict(vars(value)["entries"])


def unwrapped(value: Any) -> Any:
    """The tensor in a stored `Parameter`. Anything else as it is."""
    return value.args[0] if isinstance(value, Opaque) and f"{value.module}.{value.name}" in _PARAMETERS else value


def load_pickle(location: Location) -> Any:
    with parsing(location), location.open() as file:
        return _Unpickler(file).load()


def load_torch_file(location: Location) -> Any:
    """Its tensors are `Deferred`."""
    with parsing(location), location.open() as file, zipfile.ZipFile(file) as archive:
        records = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        return _TensorUnpickler(io.BytesIO(archive.read(records["data.pkl"])), location, records).load()


def from_bytes(data: bytes, dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=dtype)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Functions and Python classes are made anew, since a pickle can set their attributes.
        match f"{module}.{name}":
            case plain if plain in _PLAIN:
                return _PLAIN[plain]
            case "collections.Counter":
                return lambda counts=(): Counter(counts)
            case "_codecs.encode":
                return lambda text, _: str.encode(text, "latin1")
        return type("Opaque", (Opaque,), {"module": module, "name": name})


class _TensorUnpickler(_Unpickler):
    def __init__(self, file: IO[bytes], location: Location, records: dict[str, zipfile.ZipInfo]) -> None:
        super().__init__(file)
        self._location, self._records = location, records
        self._tensors: dict[tuple[Any, ...], Deferred] = {}

    def persistent_load(self, identifier: Any) -> tuple[str, torch.dtype]:
        _, kind, key, _, _ = identifier
        return f"data/{key}", _STORAGES.get(f"{kind.module}.{kind.name}", torch.uint8)

    def find_class(self, module: str, name: str) -> Any:
        match f"{module}.{name}":
            case "torch._utils._rebuild_tensor_v2":
                return lambda storage, at, shape, strides, *_: self._tensor(storage[0], storage[1], at, shape, strides)
            case "torch._utils._rebuild_tensor_v3":
                return lambda storage, at, shape, strides, *rest: self._tensor(storage[0], rest[2], at, shape, strides)
            case "torch._utils._rebuild_meta_tensor_no_storage":
                return lambda dtype, shape, strides, _: torch.empty_strided(shape, strides, dtype=dtype, device="meta")
            case "torch._tensor._rebuild_from_type_v2":
                return lambda rebuild, _, args, __: rebuild(*args)
        return super().find_class(module, name)

    def _tensor(self, name: str, dtype: torch.dtype, offset: int, shape: Any, strides: Any) -> Deferred:
        """Tied weights become one object."""
        key = name, dtype, offset, tuple(shape), tuple(strides)
        if key not in self._tensors:
            stored, record = torch.empty_strided(shape, strides, dtype=dtype, device="meta"), self._records[name]
            if offset < 0 or offset * dtype.itemsize + stored.untyped_storage().nbytes() > record.file_size:
                raise ValueError(f"a tensor of shape {tuple(shape)} doesn't fit in its record {name}")
            if record.compress_type != zipfile.ZIP_STORED:
                raise ValueError("it has been compressed, which torch.save doesn't do")
            self._tensors[key] = Deferred(dense_like(stored), partial(_read, self._location, record, offset, stored))
        return self._tensors[key]


def _read(location: Location, record: zipfile.ZipInfo, offset: int, stored: Tensor, start: int, stop: int) -> Tensor:
    width = stored.itemsize
    with parsing(location):
        # A record's header has 30 bytes, the last four of which give the lengths of two more fields.
        begin = record.header_offset + 30 + sum(struct.unpack("<HH", location.read(record.header_offset + 26, 4)))
        begin += offset * width
        if dense_like(stored).stride() == stored.stride():
            return from_bytes(location.read(begin + start * width, (stop - start) * width), stored.dtype)
        extent = from_bytes(location.read(begin, stored.untyped_storage().nbytes()), stored.dtype)
        return flat(extent.as_strided(stored.shape, stored.stride()))[start:stop]
