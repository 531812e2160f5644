"""Runs torch's bf16 ops in fp32, which is several times faster on a CPU without bf16 instructions.

The product of two bf16 numbers is exact in fp32, and bf16 instructions also sum in fp32, so only the order of the sum
differs. Each function takes the op and its arguments.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from speed_strategy.ops.products.attention_kernel import unexpanded

# Rows and columns of a result that are computed at a time, which bounds the fp32 copies.
_TILE = 2048


def in_one_piece(op: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Tensor | None, ...] | Tensor:
    results = _in_fp32(op, *args, **kwargs)
    if isinstance(results, Tensor):
        return results.bfloat16()
    return tuple(result if result is None else result.bfloat16() for result in results)


def attention(op: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    out, log_sum = _in_fp32(op, *args, **kwargs)
    return out.bfloat16(), log_sum


def product(_: Any, *operands: Tensor, out: Tensor | None = None, **factors: Any) -> Tensor:
    *added, left, right = operands
    rows, columns = left.shape[-2], right.shape[-1]
    out = left.new_empty(*left.shape[:-1], columns) if out is None else out
    added = [each.expand_as(out) for each in added]
    op: Any
    if left.ndim == 3:
        op = torch.baddbmm if added else torch.bmm
        at_a_time = max(1, _TILE**2 // max(rows * columns, left.shape[-1] * max(rows, columns)))
        for matrices in _spans(len(left), at_a_time):
            out[matrices] = _in_fp32(op, *(each[matrices] for each in (*added, left, right)), **factors)
        return out
    op = torch.addmm if added else torch.mm
    for down in _spans(rows, _TILE):
        wide = _wide(left[down])
        for across in _spans(columns, _TILE):
            out[down, across] = _in_fp32(op, *(each[down, across] for each in added), wide, right[:, across], **factors)
    return out


def _in_fp32(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return op(*map(_wide, args), **{name: _wide(value) for name, value in kwargs.items()})


def _spans(length: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, length, step)]


def _wide(value: Any) -> Any:
    if not isinstance(value, Tensor) or value.dtype != torch.bfloat16:
        return value
    # What is broadcast, as a mask is over heads, stays so.
    return unexpanded(value).float().expand_as(value)
