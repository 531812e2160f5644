"""Many tensors in one kernel call. csrc/common/table.h reads what this module writes."""

import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from speed_strategy.ops.core.plans import guard_for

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
        # For the columns that are filled again and again: whether tensors are laid out as some that passed the checks.
        self._guards: dict[str, Callable[..., bool]] = {}
        # The kernels' forms of the table, by chunk size. Each is made once, and `fill` writes to the rows in them.
        self._for_cpu: dict[int, _CpuTable] = {}
        self._for_cuda: dict[int, list[tuple[Any, int]]] = {}
        self._packed: list[tuple[slice, np.ndarray]] = []
        for name, tensors in columns.items():
            self.fill(name, tensors)

    def vacate(self, name: str) -> None:
        """Let go of a column's tensors. No kernel can walk the table until `fill` has given it others."""
        self.columns[name] = ()

    def fill(self, name: str, tensors: Sequence[Tensor]) -> None:
        """Replace a column. The caller has checked its dtypes."""
        guard, pointers = self._guards.get(name), []
        if guard is not None and len(tensors) == len(self.sizes) and guard(*tensors):
            pointers = [*map(Tensor.data_ptr, tensors)]
        if not pointers or not all(pointers):
            pointers = checked_pointers(name, tensors, self._column_sizes.get(name, self.sizes), self.device)
            if guard is None and name in self._pointers:
                self._guards[name] = guard_for(*tensors)
        if pointers != self._pointers.get(name):
            for span, rows in self._packed:
                rows[:, 2 + self._names.index(name)] = pointers[span]
        self.columns[name], self._pointers[name] = tensors, pointers

    def has_moved(self) -> bool:
        """Whether any tensor has been given other memory since it was checked."""
        for name, tensors in self.columns.items():
            if tensors and [*map(Tensor.data_ptr, tensors)] != self._pointers[name]:
                return True
        return False

    def __len__(self) -> int:
        return len(self.sizes)

    def rows(self) -> Iterator[tuple[Tensor, ...]]:
        return zip(*self.columns.values(), strict=True)

    def named_rows(self) -> Iterator[dict[str, Tensor]]:
        return (dict(zip(self.columns, row, strict=True)) for row in self.rows())

    def for_cpu(self, chunk_size: int) -> _CpuTable:
        assert all(self.columns.values()), "A column is vacant."
        if chunk_size not in self._for_cpu:
            rows, bounds = self._pack(chunk_size)
            self._packed.append((slice(None), rows))
            words = (ctypes.c_int64 * rows.size).from_buffer(rows.data)
            self._for_cpu[chunk_size] = _CpuTable(len(self), chunk_size, int(bounds[-1]), words)
        return self._for_cpu[chunk_size]

    def for_cuda(self, chunk_size: int) -> list[tuple[Any, int]]:
        """The table in parts that fit a launch, each with its number of chunks: one for each block."""
        assert all(self.columns.values()), "A column is vacant."
        if chunk_size not in self._for_cuda:
            self._for_cuda[chunk_size] = [*self._split(chunk_size)]
        return self._for_cuda[chunk_size]

    def _split(self, chunk_size: int) -> Iterator[tuple[Any, int]]:
        rows, bounds = self._pack(chunk_size)
        capacity = (_TABLE_WORDS - 2) // rows.shape[1]
        for start in range(0, len(self), capacity):
            part = rows[start : start + capacity]
            words = np.zeros(2 + capacity * rows.shape[1], dtype=np.int64)
            words[:2] = len(part), chunk_size
            words[2 : 2 + part.size] = part.reshape(-1)
            self._packed.append((slice(start, start + capacity), words[2 : 2 + part.size].reshape(part.shape)))
            yield (ctypes.c_int64 * words.size).from_buffer(words.data), int(bounds[start + len(part)] - bounds[start])

    def _pack(self, chunk_size: int) -> tuple[np.ndarray, np.ndarray]:
        """Each row's first chunk, size and pointers, and where the chunks of each row start and those of all end."""
        rows = np.empty((len(self), 2 + len(self._names)), dtype=np.int64)
        rows.T[1:] = [self.sizes, *(self._pointers[name] for name in self._names)]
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
