"""Many tensors in one kernel call. csrc/common/table.h reads what this module writes."""

import copy
import ctypes
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

# A launch carries 4 KiB of arguments. This many 8-byte words leave 256 bytes for the others.
_TABLE_WORDS = 480


class _CpuTable(ctypes.Structure):
    _fields_ = (
        ("row_count", ctypes.c_int64),
        ("chunk_size", ctypes.c_int64),
        ("chunk_count", ctypes.c_int64),
        ("rows", ctypes.POINTER(ctypes.c_int64)),
    )


class TensorTable:
    """Rows of tensors that a kernel walks together, checked so that it can't stray outside them.

    Args:
        columns: For each of the kernel's arrays, by name, its tensor in every row. The caller has checked dtypes.
        device: Where all of them must be.
        scalars: The columns that have one element in each row, rather than as many as the first column.
        blocks: The columns that have one element for each block of the first column's, with the size of a block.
    """

    def __init__(
        self,
        columns: dict[str, Sequence[Tensor]],
        device: torch.device,
        scalars: Sequence[str] = (),
        blocks: Mapping[str, int] | None = None,
    ) -> None:
        self.columns: dict[str, Sequence[Tensor]] = {}
        self.device = device
        self.sizes = list(map(Tensor.numel, next(iter(columns.values()))))
        self.elements = sum(self.sizes)
        self._column_sizes = {
            name: [-(-size // block) for size in self.sizes] for name, block in (blocks or {}).items() if block > 1
        }
        self._column_sizes |= dict.fromkeys(scalars, [1] * len(self.sizes))
        self._names = list(columns)
        self._pointers: dict[str, list[int]] = {}
        self._rows = np.empty((len(self), 2 + len(columns)), dtype=np.int64)
        self._rows[:, 1] = self.sizes
        self._fill(columns)

    def vacate(self, name: str) -> None:
        """Let go of a column's tensors. No kernel can walk the table until `filled` has given it others."""
        self.columns[name], self._pointers[name] = (), []

    def filled(self, columns: Mapping[str, Sequence[Tensor]]) -> "TensorTable":
        """A copy with these columns replaced. Only they are checked, and the caller has checked their dtypes."""
        table = copy.copy(self)
        table.columns, table._pointers, table._rows = dict(self.columns), dict(self._pointers), self._rows.copy()
        table._fill(columns)
        return table

    def has_moved(self) -> bool:
        """Whether any tensor has been given other memory since it was checked."""
        return any(list(map(Tensor.data_ptr, self.columns[name])) != self._pointers[name] for name in self._names)

    def __len__(self) -> int:
        return len(self.sizes)

    def rows(self) -> Iterator[tuple[Tensor, ...]]:
        return zip(*self.columns.values(), strict=True)

    def named_rows(self) -> Iterator[dict[str, Tensor]]:
        return (dict(zip(self.columns, row, strict=True)) for row in self.rows())

    def for_cpu(self, chunk_size: int) -> _CpuTable:
        rows, bounds = self._pack(chunk_size)
        return _CpuTable(len(self), chunk_size, int(bounds[-1]), (ctypes.c_int64 * rows.size).from_buffer(rows.data))

    def for_cuda(self, chunk_size: int) -> Iterator[tuple[Any, int]]:
        """Yield the table in parts that fit a launch, each with its number of chunks: one for each block."""
        rows, bounds = self._pack(chunk_size)
        capacity = (_TABLE_WORDS - 2) // rows.shape[1]
        for start in range(0, len(self), capacity):
            part = rows[start : start + capacity]
            words = np.zeros(2 + capacity * rows.shape[1], dtype=np.int64)
            words[:2] = len(part), chunk_size
            words[2 : 2 + part.size] = part.reshape(-1)
            yield (ctypes.c_int64 * words.size).from_buffer(words.data), int(bounds[start + len(part)] - bounds[start])

    def _fill(self, columns: Mapping[str, Sequence[Tensor]]) -> None:
        for name, tensors in columns.items():
            pointers = checked_pointers(name, tensors, self._column_sizes.get(name, self.sizes), self.device)
            self.columns[name], self._pointers[name] = tensors, pointers
            self._rows[:, 2 + self._names.index(name)] = pointers

    def _pack(self, chunk_size: int) -> tuple[np.ndarray, np.ndarray]:
        assert all(len(pointers) == len(self) for pointers in self._pointers.values()), "A column is vacant."
        rows = self._rows.copy()
        bounds = np.zeros(len(self) + 1, dtype=np.int64)
        np.cumsum(-(-rows[:, 1] // chunk_size), out=bounds[1:])
        rows[:, 0] = bounds[:-1]
        return rows, bounds


def checked_pointers(name: str, tensors: Sequence[Tensor], sizes: list[int], device: torch.device) -> list[int]:
    """The tensors' addresses, once it is certain that a kernel may walk `sizes` elements from each."""
    pointers = list(map(Tensor.data_ptr, tensors))
    # Columns are checked without a loop in Python. The loop finds the tensor to blame, if there is one.
    dense = all(map(Tensor.is_contiguous, tensors)) and list(map(Tensor.numel, tensors)) == sizes
    if dense and all(pointers) and list(map(attrgetter("device"), tensors)).count(device) == len(tensors):
        return pointers
    for tensor, size, pointer in zip(tensors, sizes, pointers, strict=True):
        if tensor.numel() != size or tensor.device != device or not tensor.is_contiguous():
            raise ValueError(
                f"{name} must be contiguous, on {device} and have {size} elements, but it is on {tensor.device} "
                f"with shape {tuple(tensor.shape)} and strides {tensor.stride()}."
            )
        if size and not pointer:
            raise ValueError(
                f"{name}, a {type(tensor).__name__} of shape {tuple(tensor.shape)}, has no memory of its own. "
                "Pass an ordinary tensor: for a DTensor, its local part."
            )
    return pointers
