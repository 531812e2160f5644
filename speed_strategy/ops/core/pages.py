"""Asks Linux for huge pages under large new CPU tensors.

malloc maps each large block afresh, and a page fault for every 4 KiB then takes several times as long as writing it.
Keeping such blocks for reuse would be quicker still, but would raise the peak of memory.
"""

import ctypes
import mmap
import sys
from typing import Any

import torch
from torch import Tensor

from speed_strategy._compat import are_functorch_transforms_active, has_storage

# In bytes. glibc maps larger blocks one by one, and unmaps them when they are freed.
LARGEST_BLOCK = 2**25

if sys.platform == "linux":
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def _is_large(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.is_cpu
        and tensor.nbytes >= LARGEST_BLOCK
        and has_storage(tensor)
    )


def on_huge_pages(tensor: Tensor) -> Tensor:
    """Takes and returns a dense tensor that is yet to be written. The system is free to refuse."""
    if sys.platform == "linux" and _is_large(tensor):
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        _madvise(tensor.data_ptr() + skipped, tensor.nbytes - skipped, mmap.MADV_HUGEPAGE)
    return tensor


def cast_copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype, copy=True)`. If that is large, it is on huge pages, and so is its gradient."""
    return _CastCopy.apply(tensor, dtype) if _is_large(tensor) else tensor.to(dtype, copy=True)


class _CastCopy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.dtype = tensor.dtype
        ctx.set_materialize_grads(False)
        return on_huge_pages(torch.empty_like(tensor, dtype=dtype)).copy_(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:  # type: ignore[override]
        if grad is None or grad.dtype == ctx.dtype:
            return grad, None
        # This class has no rules for torch.func, which may wrap a backward pass alone.
        return grad.to(ctx.dtype) if are_functorch_transforms_active() else cast_copy(grad, ctx.dtype), None


def embedding_gradient(grad: Tensor, indices: Tensor, rows: int, padding: int) -> Tensor:
    """What torch's `embedding_dense_backward` gives, unless it scales by frequency."""
    total = on_huge_pages(grad.new_empty(rows, grad.shape[-1])).zero_()
    total.index_add_(0, indices.reshape(-1), grad.reshape(-1, grad.shape[-1]))
    if padding >= 0:
        total[padding] = 0
    return total
