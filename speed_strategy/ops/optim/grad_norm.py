"""The 2-norm of many tensors, in one pass over them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from speed_strategy.ops.backend import CudaOp, Op
from speed_strategy.ops.core.table import TensorTable
from speed_strategy.ops.core.tensors import KERNEL_DTYPES, memory_order, pieces, sample
from speed_strategy.ops.native.cpu import CpuKernel
from speed_strategy.ops.native.cuda import CudaModule

_CPU_CHUNK = 1 << 16
# Long enough to spread the cost of a block's reduction, and short enough that its fp32 sums stay accurate.
_CUDA_CHUNK = 1 << 14
_COLUMN = "Each tensor"


@torch.compiler.disable
@torch.no_grad()
def grad_norm(parameters: Tensor | Iterable[Tensor]) -> Tensor:
    """The 2-norm of all the parameters' gradients together: what `clip_grad_norm_` returns, without the clipping.

    The result is a 0-dim fp32 tensor on the first gradient's device. Parameters with no gradient count as zero.
    """
    by_device = defaultdict(list)
    for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
        if (grad := parameter.grad) is not None:
            by_device[grad.device].append(grad.coalesce().values() if grad.is_sparse else grad)
    if not by_device:
        return torch.zeros((), dtype=torch.float32)
    return add_up([sum_of_squares(grads) for grads in by_device.values()]).sqrt().float()


def sum_of_squares(tensors: Sequence[Tensor]) -> Tensor:
    """The sum of the squares of all elements, as a 0-dim float64 tensor on the device that the tensors share.

    It is the same from run to run and for any number of threads. It isn't finite if any element isn't, or if elements
    of 32 bits or fewer are so large (about 1e18) that their squares overflow fp32.
    """
    if not tensors:
        raise ValueError("sum_of_squares got no tensors. Pass at least one.")
    dense = [each if each.is_contiguous() else each.permute(memory_order(each)).contiguous() for each in tensors]
    return SumOfSquares()(dense)


class SumOfSquares:
    """`sum_of_squares` of contiguous tensors. It keeps its tables, but no tensor, while the calls are alike."""

    def __init__(self) -> None:
        self._made_for: object = None
        self._tables: list[tuple[torch.dtype, TensorTable, list[int]]] = []

    def __call__(self, tensors: Sequence[Tensor]) -> Tensor:
        device, dtypes = tensors[0].device, [*map(attrgetter("dtype"), tensors)]
        if (form := (device, dtypes, [*map(Tensor.numel, tensors)])) != self._made_for:
            self._made_for, self._tables = None, []
            for dtype in dict.fromkeys(dtypes):
                rows = [row for row, other in enumerate(dtypes) if other == dtype]
                self._tables.append((dtype, TensorTable({_COLUMN: [tensors[row] for row in rows]}, device), rows))
            self._made_for = form
        try:
            for _, table, rows in self._tables:
                if not table.columns[_COLUMN]:
                    table.fill(_COLUMN, [tensors[row] for row in rows])
            return add_up([SUM_OF_SQUARES.select((dtype,), device)(table) for dtype, table, _ in self._tables])
        finally:
            for _, table, _ in self._tables:
                table.vacate(_COLUMN)


def add_up(sums: Sequence[Tensor]) -> Tensor:
    """The total of several results of `sum_of_squares`, on the first one's device."""
    return sum((other.to(sums[0].device) for other in sums[1:]), sums[0])


@torch.no_grad()
def _reference(table: TensorTable) -> Tensor:
    total = torch.zeros((), dtype=torch.float64, device=table.device)
    for (tensor,) in table.rows():
        values = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).view(-1)
        dtype = torch.float64 if values.dtype == torch.float64 else torch.float32
        for piece in pieces(values):
            total += _sum_in_order(values[piece].to(dtype).square())
    return total


def _sum_in_order(values: Tensor) -> Tensor:
    # torch divides a sum over all elements on the CPU among its threads, so the rounding depends on how many there are.
    # A row is summed by one thread, and so is anything shorter than 32768 elements.
    in_rows = values.numel() // 1024 * 1024
    rows, rest = values[:in_rows].view(-1, 1024), values[in_rows:]
    return rows.sum(dim=1, dtype=torch.float64).sum() + rest.sum(dtype=torch.float64)


def _cpu(kernel: CpuKernel, table: TensorTable) -> Tensor:
    rows = table.for_cpu(_CPU_CHUNK)
    sums = torch.empty(rows.chunk_count, dtype=torch.float64, device=table.device)
    total = sums.new_empty(())
    kernel(rows, sums, total, elements=table.elements)
    return total


def _cuda(module: CudaModule, table: TensorTable) -> Tensor:
    parts = table.for_cuda(_CUDA_CHUNK)
    sums = torch.empty(sum(chunks for _, chunks in parts), dtype=torch.float64, device=table.device)
    for rows, chunks in parts:
        module.launch("sum_of_squares", rows, sums, blocks=chunks)
    return sums.sum()


def _example(run: Callable[..., Tensor], variant: Any, device: torch.device) -> list[Tensor]:
    tensors = [sample(_CUDA_CHUNK + 1003, variant[0], device, seed=offset, offset=offset) for offset in (0, 1)]
    return [run(TensorTable({_COLUMN: tensors}, device)).float()]


SUM_OF_SQUARES = Op(
    name="sum_of_squares",
    variants=[(dtype,) for dtype in KERNEL_DTYPES],
    reference=_reference,
    cpu=_cpu,
    cuda=CudaOp(_cuda, _example),
)
