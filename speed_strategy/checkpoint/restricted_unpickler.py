"""Reads pickles and torch.save files without importing or calling anything that they name. Tensors are lazy."""

import copyreg
import io
import pickle
import struct
import zipfile
from collections import Counter, OrderedDict
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

import torch
from torch import Tensor

from speed_strategy._compat import dtype_to_storage_type_map
from speed_strategy.checkpoint.errors import parsing
from speed_strategy.checkpoint.integrity import open_archive, require_intact
from speed_strategy.checkpoint.location import Location
from speed_strategy.zero.state_dict.lazy_tensor import LazyTensor, dense_like, flat

_PLAIN = {
    "collections.OrderedDict": OrderedDict,
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    **{f"{module}.{kind.__name__}": kind for module in ("builtins", "__builtin__") for kind in (set, complex)},
    **{f"torch.{name}": value for name, value in vars(torch).items() if isinstance(value, torch.dtype)},
}
_STORAGES = {f"torch.{name}": dtype for dtype, name in dtype_to_storage_type_map().items()}
_WITH_TYPE = "torch._tensor._rebuild_from_type_v2"
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")


class Opaque:
    """Stands for an object of a class that isn't imported, or a function's result. It is saved as it was read."""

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


@dataclass(eq=False)
class OpaqueStorage:
    """A stored storage. It is saved again only if it backs something other than a plain tensor."""

    kind: Any
    size: int
    record: str
    data: Tensor


def opaque_class(module: str, name: str, **members: Any) -> type[Opaque]:
    return type("Opaque", (Opaque,), {"module": module, "name": name, **members})


def unwrapped(value: Any) -> Any:
    """The tensor in a stored `Parameter`, or in a tensor with attributes. Anything else as it is."""
    if isinstance(value, Opaque) and _full_name(value) in _PARAMETERS:
        return unwrapped(value.args[0])
    if isinstance(value, Opaque) and _full_name(value) == _WITH_TYPE and _full_name(value.args[1]) == "torch.Tensor":
        return value.args[0](*value.args[2])
    return value


def _full_name(value: Any) -> str:
    return f"{value.module}.{value.name}"


def load_pickle(location: Location) -> Any:
    with parsing(location), location.open() as file:
        return _Unpickler(file).load()


def load_torch_file(location: Location) -> Any:
    """Load a file with lazy tensors. Their partial reads can't be verified, so the file's checksums come first."""
    require_intact(location)
    with parsing(location), location.open() as file, open_archive(file) as archive:
        records = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        return _TensorUnpickler(io.BytesIO(archive.read(records["data.pkl"])), location, records).load()


def _from_bytes(data: bytes, dtype: torch.dtype) -> Tensor:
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
            case "builtins.getattr" | "__builtin__.getattr":
                return lambda owner, member: _member(opaque_class(module, name), owner, member)
        return opaque_class(module, name)


def _member(get: type[Opaque], owner: Any, name: str) -> Any:
    """This is how a nested class is pickled."""
    nested = isinstance(owner, type) and issubclass(owner, Opaque)
    return opaque_class(owner.module, f"{owner.name}.{name}") if nested else get(owner, name)


class _TensorUnpickler(_Unpickler):
    def __init__(self, file: IO[bytes], location: Location, records: dict[str, zipfile.ZipInfo]) -> None:
        super().__init__(file)
        self._location, self._records = location, records
        self._tensors: dict[tuple[Any, ...], LazyTensor] = {}
        self._storages: dict[str, OpaqueStorage] = {}

    def persistent_load(self, identifier: Any) -> OpaqueStorage:
        _, kind, key, _, size = identifier
        if (name := f"data/{key}") not in self._storages:
            data = self._tensor(name, torch.uint8, 0, (self._records[name].file_size,), (1,))
            self._storages[name] = OpaqueStorage(kind, size, name, data)
        return self._storages[name]

    def find_class(self, module: str, name: str) -> Any:
        def rebuild(cls: Any, storage: OpaqueStorage, offset: int, shape: Any, strides: Any, *rest: Any) -> Any:
            dtype, *marks = rest[2:] if name.endswith("v3") else (_STORAGES[_full_name(storage.kind)], *rest[2:])
            if any(marks):  # It is conjugated or negated.
                return Opaque.__new__(cls, storage, offset, shape, strides, *rest)
            return self._tensor(storage.record, dtype, offset, shape, strides)

        match f"{module}.{name}":
            case "torch._utils._rebuild_tensor_v2" | "torch._utils._rebuild_tensor_v3":
                return opaque_class(module, name, __new__=rebuild)
            case "torch._utils._rebuild_meta_tensor_no_storage":
                return lambda dtype, shape, strides, _: torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        return super().find_class(module, name)

    def _tensor(self, name: str, dtype: torch.dtype, offset: int, shape: Any, strides: Any) -> LazyTensor:
        """Tied weights become one object."""
        key = name, dtype, offset, tuple(shape), tuple(strides)
        if key not in self._tensors:
            stored, record = torch.empty_strided(shape, strides, dtype=dtype, device="meta"), self._records[name]
            if offset < 0 or offset * dtype.itemsize + stored.untyped_storage().nbytes() > record.file_size:
                raise ValueError(f"a tensor of shape {tuple(shape)} doesn't fit in its record {name}")
            if record.compress_type != zipfile.ZIP_STORED:
                raise ValueError("it has been compressed, which torch.save doesn't do")
            self._tensors[key] = LazyTensor(dense_like(stored), partial(_read, self._location, record, offset, stored))
        return self._tensors[key]


def _read(location: Location, record: zipfile.ZipInfo, offset: int, stored: Tensor, start: int, stop: int) -> Tensor:
    width = stored.itemsize
    with parsing(location):
        # A record's header has 30 bytes, the last four of which give the lengths of two more fields.
        begin = record.header_offset + 30 + sum(struct.unpack("<HH", location.read(record.header_offset + 26, 4)))
        begin += offset * width
        if dense_like(stored).stride() == stored.stride():
            return _from_bytes(location.read(begin + start * width, (stop - start) * width), stored.dtype)
        extent = _from_bytes(location.read(begin, stored.untyped_storage().nbytes()), stored.dtype)
        return flat(extent.as_strided(stored.shape, stored.stride()))[start:stop]
