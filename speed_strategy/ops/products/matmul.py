"""Our matrix product, for the dtypes in `matmul_dtypes`. Sums are in fp32, and so may the result be."""

import struct

from torch import Tensor

from speed_strategy.ops.core.tensors import TYPE_CODES
from speed_strategy.ops.products.kernels import run

# Product in csrc/cpu/products/matmul.cpp.
_PRODUCT = struct.Struct("24q2d")
_ABSENT = (0,) * 5


def matmul_into(
    out: Tensor, left: Tensor, right: Tensor, addend: Tensor | None = None, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    """`out = alpha * left @ right + beta * addend`, for matrices or batches of them, none of which is empty.

    The elements of a row of `out` are adjacent. `addend` has its dtype, and is either broadcast to it or `out` itself.
    """
    *batch, rows, columns = out.shape
    count, depth = batch[0] if batch else 1, left.shape[-1]
    left = left if 1 in left.stride()[-2:] else left.contiguous()
    right = right if 1 in right.stride()[-2:] else right.contiguous()
    if addend is not None and addend is not out:
        addend = addend.expand(*addend.shape[:-1], columns).contiguous().expand_as(out)
    added = _ABSENT if addend is None else _matrices(addend)
    matrices = (*_matrices(out), *added, *_matrices(left), *_matrices(right, by_column=True))
    arguments = _PRODUCT.pack(*matrices, count, rows, columns, depth, alpha, beta)
    run("matmul", arguments, left.dtype, count * rows * columns * depth)
    return out


def _matrices(tensor: Tensor, by_column: bool = False) -> tuple[int, ...]:
    *batch, down, across = tensor.stride()
    line, depth = (across, down) if by_column else (down, across)
    return tensor.data_ptr(), TYPE_CODES[tensor.dtype], line, depth, batch[0] if batch else 0
