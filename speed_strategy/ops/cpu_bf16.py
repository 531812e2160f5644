"""Runs torch's bf16 matrix products in fp32, on a CPU where that is several times faster.

The product of two bf16 numbers is exact in fp32, and bf16 instructions also sum in fp32, so only the order of the sum
differs. The kernels sit below autograd, which therefore saves and returns what it always does.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from speed_strategy._compat import (
    DisableAutocast,
    DispatchKey,
    dispatch_keyset_full_after,
    is_avx512_bf16_supported,
    is_avx512_supported,
    onednn_supports_bf16,
)

# Every op passes this dispatch key last, and these have no kernel there.
_KEY = "BackendSelect"
_BELOW = dispatch_keyset_full_after(DispatchKey.BackendSelect)

# Copying the operands doesn't pay for fewer multiply-adds than this, nor for a matrix that is nearly a vector.
_LEAST_WORK = 2**19
_LEAST_SIDE = 4
# Rows and columns of a result that are computed at a time, which bounds the fp32 copies.
_TILE = 2048

_libraries: list[torch.library.Library] = []
_users = 0
_callers: set[int] = set()


def cpu_multiplies_bf16() -> bool:
    """Whether torch's bf16 products run on instructions made for them."""
    # oneDNN also accepts bf16 on AVX-512 without the instructions for it, and then emulates them.
    if is_avx512_supported() and not is_avx512_bf16_supported():
        return False
    return bool(torch.backends.mkldnn.enabled and onednn_supports_bf16())


@contextmanager
def widened_products() -> Iterator[None]:
    """Run bf16 products in fp32 on all threads, unless the CPU has bf16 instructions. Uses may overlap."""
    global _users
    if not _libraries and not cpu_multiplies_bf16():
        _libraries.append(library := torch.library.Library("aten", "IMPL"))
        for name, (pays, compute) in _KERNELS.items():
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            library.impl(name, _kernel(op, pays, compute), _KEY, with_keyset=True)
    _users += 1
    try:
        yield
    finally:
        _users -= 1
        # Removing a kernel is fatal to a thread that is about to enter it. If others multiply, they stay, but idle.
        while _libraries and not _users and _callers <= {threading.get_ident()}:
            _libraries.pop()._destroy()


def _kernel(op: Any, pays: Callable[..., bool], compute: Callable[..., Any]) -> Callable[..., Any]:
    @torch.compiler.disable
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        _callers.add(threading.get_ident())
        keys &= _BELOW
        dense = keys.highestPriorityTypeId() == DispatchKey.CPU
        if not (_users and dense and args[0].dtype == args[1].dtype == torch.bfloat16 and pays(*args)):
            return op.redispatch(keys, *args, **kwargs)
        with DisableAutocast():
            return compute(functools.partial(op.redispatch, keys), *args, **kwargs)

    return kernel


def _product_pays(*operands: Tensor) -> bool:
    """Operands that don't fit together are left to torch, for its error."""
    left, right = operands[-2:]
    if right.dtype != left.dtype or not left.ndim == right.ndim >= 2 or left.shape[-1] != right.shape[-2]:
        return False
    if left.shape[:-2] != right.shape[:-2]:
        return False
    return min(*left.shape[-2:], right.shape[-1]) >= _LEAST_SIDE and left.numel() * right.shape[-1] >= _LEAST_WORK


def _attention_pays(first: Tensor, *_: Any) -> bool:
    return first.ndim == 4 and first.shape[2] >= _LEAST_SIDE and first.numel() * first.shape[2] >= _LEAST_WORK


def _convolution_pays(first: Tensor, second: Tensor, *_: Any) -> bool:
    return first.numel() * second.numel() >= _LEAST_WORK * 2**6


def _in_fp32(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return op(*map(_wide, args), **{name: _wide(value) for name, value in kwargs.items()})


def _in_one_piece(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    results = _in_fp32(op, *args, **kwargs)
    if isinstance(results, Tensor):
        return results.bfloat16()
    return tuple(result if result is None else result.bfloat16() for result in results)


def _attention(op: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    out, log_sum = _in_fp32(op, *args, **kwargs)
    return out.bfloat16(), log_sum


def _tiled(op: Callable[..., Any], *operands: Tensor, **factors: Any) -> Tensor:
    *added, left, right = operands
    if left.ndim != 2 or max(len(left), right.shape[1]) <= _TILE:
        return _in_one_piece(op, *operands, **factors)
    out = left.new_empty(len(left), right.shape[1])
    return _write_tiles(out, op, [each.expand_as(out) for each in added], left, right, **factors)


def _tiled_into(op: Callable[..., Any], left: Tensor, right: Tensor, *, out: Tensor) -> Tensor:
    if out.dtype != left.dtype or left.ndim != 2 or out.shape != (len(left), right.shape[1]):
        return op(left, right, out=out)
    return _write_tiles(out, torch.mm, [], left, right)


def _write_tiles(
    out: Tensor, op: Callable[..., Any], added: list[Tensor], left: Tensor, right: Tensor, **factors: Any
) -> Tensor:
    for rows in _spans(len(left), _TILE):
        wide = _wide(left[rows])
        for columns in _spans(right.shape[1], _TILE):
            addends = (_wide(each[rows, columns]) for each in added)
            out[rows, columns] = op(*addends, wide, _wide(right[:, columns]), **factors)
    return out


def _batched(op: Callable[..., Any], *operands: Tensor, **factors: Any) -> Tensor:
    *added, left, right = operands
    rows, columns = left.shape[-2], right.shape[-1]
    at_a_time = max(1, _TILE**2 // max(rows * columns, left.shape[-1] * max(rows, columns)))
    if left.ndim != 3 or len(left) <= at_a_time:
        return _in_one_piece(op, *operands, **factors)
    out = left.new_empty(len(left), rows, columns)
    operands = (*(each.expand_as(out) for each in added), left, right)
    for matrices in _spans(len(left), at_a_time):
        out[matrices] = _in_fp32(op, *(each[matrices] for each in operands), **factors)
    return out


def _spans(length: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, length, step)]


def _wide(value: Any) -> Any:
    if not isinstance(value, Tensor) or value.dtype != torch.bfloat16:
        return value
    if all(value.stride()):
        return value.float()
    # What is broadcast, as a mask is over heads, stays so.
    return value[tuple(slice(None if stride else 1) for stride in value.stride())].float().expand_as(value)


_KERNELS: dict[str, tuple[Callable[..., bool], Callable[..., Any]]] = {
    "mm": (_product_pays, _tiled),
    "mm.out": (_product_pays, _tiled_into),
    "addmm": (_product_pays, _tiled),
    "bmm": (_product_pays, _batched),
    "baddbmm": (_product_pays, _batched),
    "convolution": (_convolution_pays, _in_one_piece),
    "convolution_backward": (_convolution_pays, _in_one_piece),
    "_scaled_dot_product_flash_attention_for_cpu": (_attention_pays, _attention),
    "_scaled_dot_product_flash_attention_for_cpu_backward": (_attention_pays, _in_one_piece),
}
