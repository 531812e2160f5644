"""The `.bin` and `.idx` pair in which Megatron keeps tokens and DeepSpeed keeps analyses."""

import operator
import os
import struct
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch.utils.data import Dataset

_MAGIC = b"MMIDIDX\0\0"
# Magic, version, dtype code, rows, document boundaries.
_HEADER = struct.Struct("<9sQBQQ")
# DeepSpeed's present meaning of each code comes first, then those of its older releases and of Megatron.
# 64 is ours. Given Megatron's code for floats, DeepSpeed would read them as integers without a word.
_DTYPES = {
    code: [np.dtype(f"<{name}") for name in names.split()]
    for code, names in {
        1: "u1",
        2: "i1",
        3: "i2",
        4: "i4",
        5: "i8",
        6: "u2 f8",
        7: "u4 f8 f4",
        8: "u8 u2",
        9: "u4",
        10: "u8",
        64: "f8",
    }.items()
}
_CHUNK = 1 << 16
_REMEDY = "Copy it again, or make it anew."


class AmbiguousDtypeError(ValueError):
    pass


class IndexedDataset(Dataset[torch.Tensor]):
    """The rows of `path.bin` and `path.idx`, memory-mapped. A sample is one row, as an int64 or float64 tensor.

    Args:
        path: Either file, or their path without the suffix.
        dtype: Only for a file that may hold Megatron's float32 or DeepSpeed's uint32, which have one code.

    Attributes:
        flat: All rows end to end, in the stored dtype.
        lengths: The number of elements in each row.
    """

    def __init__(self, path: str | os.PathLike[str], dtype: DTypeLike | None = None) -> None:
        self.prefix = os.path.abspath(path)
        if self.prefix.endswith((".bin", ".idx")) and not os.path.exists(f"{self.prefix}.idx"):
            self.prefix = self.prefix[:-4]
        index, data = Path(f"{self.prefix}.idx"), Path(f"{self.prefix}.bin")
        code, self.lengths, self._offsets = _read_index(index)
        content = mapped(data)
        candidates = [known for known in _DTYPES[code] if dtype is None or known == np.dtype(dtype)]
        if not candidates:
            raise ValueError(f"{index} has dtype code {code}, which never means {dtype}. Leave dtype out.")
        total = int(self.lengths.sum(dtype=np.int64))
        fitting = [known for known in candidates if known.itemsize * total == len(content)]
        if not fitting:
            sizes = " or ".join(f"{size * total:,}" for size in sorted({known.itemsize for known in candidates}))
            raise ValueError(
                f"{data} has {len(content):,} bytes, but its index describes {sizes}: "
                f"it is truncated, or belongs to another index. {_REMEDY}"
            )
        self.flat: np.ndarray = content.view(fitting[0])
        self._check_offsets()
        if len(fitting) > 1 and _may_be_floats(self.flat):
            raise AmbiguousDtypeError(
                f"{data} may hold Megatron's float32 or DeepSpeed's uint32, which have one dtype code. "
                "Say which, with dtype=np.float32 or dtype=np.uint32."
            )

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> torch.Tensor:
        position = range(len(self))[operator.index(index)]
        row = self.span(position, position + 1)
        if row.dtype.kind == "f":
            return torch.from_numpy(row.astype(np.float64))
        too_large = row.dtype == np.uint64 and row.max(initial=0) >= 2**63
        return torch.from_numpy(row.astype(np.uint64 if too_large else np.int64))

    def span(self, start: int, stop: int) -> np.ndarray:
        """Rows `start` to `stop`, of which there is at least one, end to end and without a copy."""
        first, last = (int(self._offsets[row]) // self.flat.itemsize for row in (start, stop - 1))
        return self.flat[first : last + int(self.lengths[stop - 1])]

    def __getstate__(self) -> dict[str, Any]:
        # A loader's workers map the files again, and are not sent their content.
        return vars(self) | {"flat": self.flat.dtype, "lengths": None, "_offsets": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        IndexedDataset.__init__(self, self.prefix, state["flat"])

    def _check_offsets(self) -> None:
        """This also catches a `.bin` that was cut to just the size that another meaning of its code gives."""
        end = 0
        for start in range(0, len(self), _CHUNK):
            sizes = self.lengths[start : start + _CHUNK].astype(np.int64) * self.flat.itemsize
            ends = np.cumsum(sizes) + end
            if sizes.min() < 0 or not np.array_equal(ends - sizes, self._offsets[start : start + _CHUNK]):
                raise ValueError(
                    f"The offsets in {self.prefix}.idx don't fit its row lengths and the size of the .bin: "
                    f"one of the two is truncated or damaged. {_REMEDY}"
                )
            end = int(ends[-1])


def write_rows(prefix: str | os.PathLike[str], flat: np.ndarray, lengths: np.ndarray | None = None) -> None:
    """Write `flat` in its own dtype, cut into rows of `lengths`, or else of one element each."""
    if lengths is None:
        lengths = np.broadcast_to(np.int32(1), len(flat))
    elif lengths.max(initial=0) >= 2**31:
        raise ValueError(f"A row of {prefix} would have {lengths.max():,} elements. The format holds under 2**31.")
    code = next(code for code, known in _DTYPES.items() if known[0] == flat.dtype)
    chunks = [lengths[start : start + _CHUNK] for start in range(0, len(lengths), _CHUNK)]
    with open(f"{prefix}.bin", "wb") as file:
        file.write(np.ascontiguousarray(flat).data)
    with open(f"{prefix}.idx", "wb") as file:
        file.write(_HEADER.pack(_MAGIC, 1, code, len(lengths), 2))
        for chunk in chunks:
            file.write(chunk.astype("<i4").data)
        end = 0
        for chunk in chunks:
            ends = np.cumsum(chunk, dtype="<i8") + end
            file.write(((ends - chunk) * flat.itemsize).data)
            end = int(ends[-1])
        file.write(struct.pack("<qq", 0, len(lengths)))


def narrowest(values: np.ndarray, at_least: int = 0) -> np.ndarray:
    """Integers in the narrowest type that holds them and `at_least`, unsigned if they can be; floats as float64."""
    if values.dtype.kind == "f":
        return values.astype("<f8", copy=False)
    low, high = int(values.min(initial=0)), max(int(values.max(initial=0)), at_least)
    dtypes = (np.dtype(f"<{'i' if low < 0 else 'u'}{size}") for size in (1, 2, 4, 8))
    return values.astype(next(d for d in dtypes if np.iinfo(d).min <= low and high <= np.iinfo(d).max), copy=False)


def _may_be_floats(flat: np.ndarray) -> bool:
    """As an integer, every normal float32 is 2**23 or more."""
    chunks = (flat[start : start + _CHUNK] for start in range(0, len(flat), _CHUNK))
    first = next((chunk for chunk in chunks if chunk.any()), None)
    return first is not None and bool((first[first > 0] >= 1 << 23).mean() > 0.5)


def _read_index(path: Path) -> tuple[int, np.ndarray, np.ndarray]:
    content = mapped(path)
    if not _MAGIC.startswith(content[: len(_MAGIC)].tobytes()):
        raise ValueError(f"{path} is no memory-mapped index of Megatron or DeepSpeed: it doesn't start with MMIDIDX.")
    if len(content) < _HEADER.size:
        raise ValueError(f"{path} is truncated: its {len(content)} bytes end inside the header. {_REMEDY}")
    _, version, code, rows, boundaries = _HEADER.unpack_from(content.data)
    if version != 1:
        raise ValueError(f"{path} has format version {version}, and only version 1 is known. {_REMEDY}")
    if code not in _DTYPES:
        raise ValueError(f"{path} has the unknown dtype code {code}. {_REMEDY}")
    size = _HEADER.size + 12 * rows + 8 * boundaries
    # Megatron's multimodal files end with a byte for each row.
    if len(content) not in (size, size + rows):
        fault = "truncated" if len(content) < size else "damaged"
        raise ValueError(
            f"{path} is {fault}: it has {len(content):,} bytes, and {rows:,} rows take {size:,}. {_REMEDY}"
        )
    body = content[_HEADER.size :]
    return code, body[: 4 * rows].view("<i4"), body[4 * rows : 12 * rows].view("<i8")


def mapped(path: Path) -> np.ndarray:
    if not path.exists():
        raise FileNotFoundError(f"{path} doesn't exist. Rows are kept in a .bin and .idx of one name, and need both.")
    # An empty file can't be mapped. A plain array over the mapping is several times quicker to slice than a memmap.
    return np.asarray(np.memmap(path, np.uint8, "r")) if path.stat().st_size else np.empty(0, np.uint8)
