"""How the ops hand tensors to their kernels, and to their plain-torch references.

A kernel that works on rows takes each tensor as a Matrix, from csrc/common/matrix.h: an address, a stride and a dtype.
"""

import ctypes
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import torch
from torch import Tensor

from speed_strategy.ops.core.plans import Plan, Workspace
from speed_strategy.ops.native.interface import ALIGNMENT

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
TYPE_CODES = {dtype: code for code, dtype in enumerate(KERNEL_DTYPES)}
PLAIN_TYPES = (Tensor, torch.nn.Parameter)

# Plain torch makes a temporary for each operation, and pieces bound their size. A GPU needs longer ones to stay busy.
_CPU_PIECE = 1 << 20
_GPU_PIECE = 1 << 24

# A CPU kernel sums a weight's gradient in parts, each a task. More parts feed more threads, but take more memory.
_USUAL_PARTS, _MOST_PARTS = 32, 128
_FEWEST_ROWS, _AMPLE_ROWS = 32, 128
_TASK_ELEMENTS = 1 << 14


def pieces(tensor: Tensor, width: int = 1) -> Iterator[slice]:
    """Cut a flat tensor, or a matrix of this `width`, into slices short enough for plain torch to work on."""
    rows = max(1, (_CPU_PIECE if tensor.is_cpu else _GPU_PIECE) // width)
    return (slice(start, start + rows) for start in range(0, tensor.numel() // width, rows))


def memory_order(tensor: Tensor) -> list[int]:
    """The permutation that makes a dense tensor (channels_last, transposed) contiguous without a copy."""
    return sorted(range(tensor.dim()), key=tensor.stride, reverse=True)


def sample(numel: int, dtype: torch.dtype, device: torch.device, *, seed: int, offset: int = 0) -> Tensor:
    """Normal values for an op's example, `offset` elements into their memory. The user's random stream is untouched."""
    values = torch.randn(
        offset + numel, dtype=torch.float32, device="cpu", generator=torch.Generator().manual_seed(seed)
    )
    return values.to(device, dtype)[offset:]


def widened(tensor: Tensor) -> Tensor:
    """The tensor in the dtype that references compute in: fp32, or float64 if it is that."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def new_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty_like(tensor, dtype=dtype, memory_format=torch.contiguous_format)


def as_matrices(*tensors: Tensor | None) -> list[Any]:
    """Each tensor as a contiguous one, or else as two dimensions of which the last is. Copies only what it has to."""
    return [tensor if tensor is None or tensor.is_contiguous() else _as_matrix(tensor) for tensor in tensors]


def _as_matrix(tensor: Tensor) -> Tensor:
    matrix = tensor.reshape(-1, tensor.shape[-1])
    if matrix.stride(1) == 1:
        return matrix
    # The gradient of a sum or a mean is one value, expanded. One row of it is enough.
    return matrix[0].contiguous().expand_as(matrix) if matrix.stride(0) == 0 else matrix.contiguous()


def as_rows(tensor: Any, width: int) -> Any:
    """A view of one of `as_matrices`, for plain torch."""
    return None if tensor is None else tensor.view(-1, width)


def describe(matrices: Iterable[Tensor | None], width: int, *numbers: int) -> ctypes.Array:
    """A C struct of a Matrix for each of `as_matrices`, and then an i64 for each number."""
    fields: list[int] = []
    for matrix in matrices:
        if matrix is None:
            fields += (0, 0, 0)
        else:
            stride = width if matrix.is_contiguous() else matrix.stride(0)
            fields += (matrix.data_ptr(), stride, TYPE_CODES[matrix.dtype])
    return words(*fields, *numbers)


def run_plan(
    struct: ctypes.Array, matrices: Sized, *launches: Callable[[], None], workspaces: Iterable[Workspace | None] = ()
) -> Plan:
    """Run launches that take `struct`, which is what `describe` made of `matrices`."""
    wanted = [workspace for workspace in workspaces if workspace is not None]
    return Plan(struct, slice(0, 3 * len(matrices), 3), launches, wanted).run()


def words(*numbers: int) -> ctypes.Array:
    """A C struct whose fields are 64-bit. A CUDA kernel gets it by value, and a CPU kernel by reference."""
    array = (ctypes.c_int64 * len(numbers))()
    array[:] = list(numbers)
    return array


def pack_width(width: int, *tensors: Tensor | None) -> int:
    """How many adjacent elements a GPU thread can move at once: 16 bytes of the widest dtype, or one if misaligned.

    Giving narrower dtypes 16 bytes as well would leave gaps between a warp's accesses to the widest.
    """
    pack, offsets = ALIGNMENT // 2, width
    for tensor in tensors:
        if tensor is not None:
            size = tensor.element_size()
            pack = min(pack, ALIGNMENT // size)
            offsets |= tensor.data_ptr() // size
            if not tensor.is_contiguous():
                for stride in tensor.stride()[:-1]:
                    offsets |= stride
    return 1 if offsets % pack else pack


def aligned(vector: Any) -> Any:
    """A parameter may lie anywhere in a flat buffer. A copy costs far less than narrow accesses to all the rows."""
    return vector if vector is None or vector.data_ptr() % ALIGNMENT == 0 else vector.clone()


def divide_up(count: int, size: int) -> int:
    return -(-count // size)


def cpu_part_rows(rows: int, width: int, *, summed: bool) -> int:
    """Rows in a CPU task. The order of a sum over rows follows from this, so it can't depend on the threads."""
    enough = divide_up(_TASK_ELEMENTS, width)
    if not summed:
        return enough
    return max(enough, _FEWEST_ROWS, min(divide_up(rows, _USUAL_PARTS), _AMPLE_ROWS), divide_up(rows, _MOST_PARTS))


def cpu_workspace(result: Tensor | None, rows: int, part_rows: int) -> Workspace | None:
    """Room for ColumnSums in csrc/cpu/column_sums.h: a double and a float for each column of each part."""
    return sum_workspace(result, 3 * divide_up(rows, part_rows))


def sum_workspace(result: Tensor | None, parts: int) -> Workspace | None:
    """Room for the partial sums of a gradient, if it is wanted."""
    return None if result is None else Workspace(result, parts)
