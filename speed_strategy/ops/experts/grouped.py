"""Sorts tokens by expert, and multiplies each expert's run of rows by its matrix.

Hopper and data-centre Blackwell GPUs have torch's grouped kernel for bf16, which reads the runs' ends on the device.
Elsewhere each expert has a product of its own, so the host has to read the ends, once for forward and backward.
"""

import functools
import sys
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from speed_strategy.ops.core.library import define
from speed_strategy.ops.core.pages import on_huge_pages

# The grouped kernel moves 16 bytes at a time, along every dimension. On an empty run some of its versions hang, and
# some leave the weight's gradient unwritten. So runs are padded with rows of zeros to a multiple of this, above zero.
_ALIGNED = 8


class Routing(NamedTuple):
    """Where each pair of a token and one of its experts lies among the sorted rows.

    Attributes:
        tokens: Each row's token. A row of padding has the number of tokens.
        rows: [tokens, choices], the row of each pair.
        ends: int32, where each expert's rows end. They are on the host unless the grouped kernel is to read them.
    """

    tokens: Tensor
    rows: Tensor
    ends: Tensor


@functools.cache
def _has_grouped_kernel(device: torch.device) -> bool:
    """On other GPUs, torch's op of that name reads the ends on the host in every call."""
    is_built = hasattr(F, "grouped_mm") and not torch.version.hip and sys.platform != "win32"
    return is_built and device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10)


def suits_grouped_kernel(*stacks: Tensor) -> bool:
    """For contiguous weights of one dtype and device, which start on a 16-byte boundary."""
    first = stacks[0]
    is_aligned = all(size % _ALIGNED == 0 for stack in stacks for size in stack.shape[1:])
    # It prepares the runs in one block of threads.
    return first.dtype == torch.bfloat16 and len(first) < 1024 and is_aligned and _has_grouped_kernel(first.device)


def route(chosen: Tensor, experts: int, for_grouped_kernel: bool) -> Routing:
    """`chosen` is [tokens, choices]. The sort is stable, so sums have one order from run to run."""
    (tokens, choices), count = chosen.shape, chosen.numel()
    owners, order = chosen.flatten().sort(stable=True)
    places = torch.arange(max(count, experts), device=chosen.device)
    ends = torch.searchsorted(owners, places[:experts], right=True, out_int32=True)
    if not for_grouped_kernel:
        rows = torch.empty_like(order).scatter_(0, order, places[:count])
        return Routing(order // choices, rows.view(tokens, choices), ends.cpu())
    sizes = ends.diff(prepend=ends.new_zeros(1))
    padding = _ALIGNED - sizes % _ALIGNED
    shifts = padding.cumsum(0, dtype=torch.int32)
    places = places[:count] + (shifts - padding)[owners]
    # The number of rows can't depend on the routing, so the last expert gets those that are left over.
    total, ends = count - count % _ALIGNED + _ALIGNED * experts, ends + shifts
    ends[-1:].fill_(total)
    padded = order.new_full((total,), tokens).scatter_(0, places, order // choices)
    return Routing(padded, torch.empty_like(order).scatter_(0, order, places).view(tokens, choices), ends)


def _runs(ends: Tensor) -> list[int]:
    return [stop - start for start, stop in pairwise([0, *ends.tolist()])]


def _rows_result(rows: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    return rows.new_empty(len(rows), stack.shape[2])


def _each_times_its_matrix(rows: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    output, sizes = on_huge_pages(_rows_result(rows, stack, ends)), _runs(ends)
    for size, left, right, out in zip(sizes, rows.split(sizes), stack.unbind(), output.split(sizes), strict=True):
        if size:
            torch.mm(left, right, out=out)
    return output


def _stack_result(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return left.new_empty(len(ends), left.shape[1], right.shape[1])


def _each_transposed_times_its_rows(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    stack, sizes = on_huge_pages(_stack_result(left, right, ends)), _runs(ends)
    for size, first, second, out in zip(sizes, left.split(sizes), right.split(sizes), stack.unbind(), strict=True):
        # With a single row or column, torch 2.7's CPU kernel reads what it is about to overwrite.
        if size < 2 or 1 in out.shape:
            out.zero_()
        if size:
            torch.mm(first.t(), second, out=out)
    return stack


# Registered, so that a tracer needn't know the ends.
_by_expert = define(
    "product_by_expert(Tensor rows, Tensor stack, Tensor ends) -> Tensor",
    kernel=_each_times_its_matrix,
    fake=_rows_result,
)
_outer_by_expert = define(
    "outer_product_by_expert(Tensor left, Tensor right, Tensor ends) -> Tensor",
    kernel=_each_transposed_times_its_rows,
    fake=_stack_result,
)


def grouped_product(rows: Tensor, stack: Tensor, ends: Tensor, on_kernel: bool) -> Tensor:
    """`rows[run] @ stack[expert]`, for each expert's run."""
    return F.grouped_mm(rows, stack, offs=ends) if on_kernel else _by_expert(rows, stack, ends)


def grouped_outer_product(left: Tensor, right: Tensor, ends: Tensor, on_kernel: bool) -> Tensor:
    """The stack of `left[run].T @ right[run]`."""
    return F.grouped_mm(left.t(), right, offs=ends) if on_kernel else _outer_by_expert(left, right, ends)
