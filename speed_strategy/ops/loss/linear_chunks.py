"""One pass of a linear head and its loss over chunks of tokens, which share one buffer of logits.

Each chunk takes three matrix products. The gradients' two are summed in fp32, in the fastest way that the device has.
"""

import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from speed_strategy.ops.accumulate import sum_into
from speed_strategy.ops.core.pages import on_huge_pages
from speed_strategy.ops.core.tensors import divide_up
from speed_strategy.ops.loss.cross_entropy import LossRows, run_loss_kernel
from speed_strategy.ops.loss.heads import count_classes
from speed_strategy.ops.loss.options import LossOptions
from speed_strategy.ops.products.kernels import cpu_multiplies_bf16, matmul_dtypes
from speed_strategy.ops.products.matmul import matmul_into

# cuBLAS keeps its fastest kernels for sizes and strides that are multiples of 16 bytes, and prefers 128.
ALIGNMENT = 64

_HAS_OUT_DTYPE = "dtype" in torch.ops.aten.mm.overloads()

# Classes whose weights and logits are held in fp32 at a time, where 16-bit operands are widened.
_WIDENED_CLASSES = 2048
# Elements of a product that is made apart and then added.
_CPU_PIECE = 1 << 22
_GPU_PIECE = 1 << 25

# Each chunk reads and writes the full fp32 weight gradient: 8 bytes for every 2 * tokens operations. An H100 does
# about 270 operations in the time that it moves a byte, so with 2048 tokens that traffic takes half the product's time,
# and can hide behind it. Narrower heads get more tokens, up to a number of logits.
_GPU_TOKENS, _GPU_LOGITS = 2048, 1 << 28
_CPU_TOKENS, _CPU_LOGITS = 512, 1 << 22


class Method(enum.Enum):
    """How products get into an fp32 sum, where torch's fp32 product doesn't simply add to it."""

    OURS = "our CPU kernel adds to the fp32 sum"
    WIDEN = "copy the operands to fp32, a slice at a time"
    ACCUMULATE = "cuBLAS adds to the fp32 sum"
    ADD_FP32 = "cuBLAS returns fp32, which is then added"
    ADD_16_BIT = "the product is rounded to 16 bits, and then added"


class GradientSums(NamedTuple):
    """The contiguous fp32 gradients that the chunks add to. Those that aren't wanted are None."""

    input: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


class HeadProducts:
    """Multiplies chunks of tokens with a weight and bias that have the logits' dtype, as the tokens do."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = weight, bias
        self._method = choose_method(weight.device, weight.dtype)
        self._dtype = torch.float32 if self._method is Method.WIDEN else weight.dtype
        self._slices = class_slices(len(weight), weight.device, self._method)

    def write_logits(self, tokens: Tensor, logits: Tensor) -> None:
        tokens = tokens.to(self._dtype)
        for classes in self._slices:
            weight = self._weight[classes].to(self._dtype)
            bias = None if self._bias is None else self._bias[classes].to(self._dtype)
            if self._method is Method.WIDEN:
                logits[:, classes] = F.linear(tokens, weight, bias)
            elif self._method is Method.OURS and tokens.numel():
                matmul_into(logits, tokens, weight.T, bias)
            elif bias is None:
                torch.mm(tokens, weight.T, out=logits[:, classes])
            else:
                torch.addmm(bias, tokens, weight.T, out=logits[:, classes])

    def add_gradients(
        self, tokens: Tensor, grad_logits: Tensor, sums: GradientSums, *, to_input: bool, to_head: bool
    ) -> None:
        """Add to these tokens' gradient if `to_input`, and to the head's if `to_head`. Otherwise overwrite it."""
        tokens = tokens.to(self._dtype)
        for classes in self._slices:
            grad = grad_logits[:, classes].to(self._dtype)
            if sums.input is not None:
                weight = self._weight[classes].to(self._dtype)
                self._multiply(sums.input, grad, weight, add=to_input or classes.start > 0)
            if sums.weight is not None:
                self._multiply(sums.weight[classes], grad.T, tokens, add=to_head)
            if sums.bias is not None:
                sum_into(sums.bias[classes], [_column_sums(grad)], add=to_head)

    def _multiply(self, out: Tensor, left: Tensor, right: Tensor, *, add: bool) -> None:
        if self._method is Method.OURS:
            if out.numel():
                matmul_into(out, left, right, out if add else None)
        elif left.dtype == torch.float32:
            out.addmm_(left, right, beta=int(add))
        elif self._method is not Method.ADD_16_BIT and not add:
            torch.mm(left, right, out_dtype=torch.float32, out=out)
        elif self._method is Method.ACCUMULATE:
            torch.addmm(out, left, right, out_dtype=torch.float32, out=out)
        else:
            step = piece_rows(out.shape[1], out.device)
            for part, rows in zip(out.split(step), left.split(step), strict=True):
                wide = self._method is Method.ADD_FP32
                sum_into(part, [torch.mm(rows, right, out_dtype=torch.float32) if wide else rows @ right], add=add)


def products_reach_fp32(device: torch.device) -> bool:
    """Whether the products of fp16 gradients are never rounded to fp16, and so can't overflow or underflow."""
    return device.type == "cpu" or (device.type == "cuda" and _HAS_OUT_DTYPE)


def choose_method(device: torch.device, dtype: torch.dtype) -> Method | None:
    if device.type == "cpu" and dtype in matmul_dtypes():
        return Method.OURS
    if dtype == torch.float32:
        return None
    if device.type == "cpu":
        return Method.ADD_16_BIT if dtype == torch.bfloat16 and cpu_multiplies_bf16() else Method.WIDEN
    if not products_reach_fp32(device):
        return Method.ADD_16_BIT
    return probe_out_dtype(device, dtype) or (Method.WIDEN if dtype == torch.float16 else Method.ADD_16_BIT)


@functools.cache
def probe_out_dtype(device: torch.device, dtype: torch.dtype) -> Method | None:
    """What `out_dtype` can do here. That depends on the card, and the first releases to have it refuse an fp32 sum."""
    ones = torch.ones(ALIGNMENT, ALIGNMENT, dtype=dtype, device=device)
    out = torch.zeros_like(ones, dtype=torch.float32)
    method = None
    try:
        torch.mm(ones, ones, out_dtype=torch.float32, out=out)
        method = Method.ADD_FP32 if out.eq(ALIGNMENT).all() else None
        torch.addmm(out, ones, ones, out_dtype=torch.float32, out=out)
    except RuntimeError:
        return method
    return Method.ACCUMULATE if out.eq(2 * ALIGNMENT).all() else method


def class_slices(classes: int, device: torch.device, method: Method | None) -> list[slice]:
    if method is Method.WIDEN:
        return [slice(start, start + _WIDENED_CLASSES) for start in range(0, classes, _WIDENED_CLASSES)]
    aligned = classes // ALIGNMENT * ALIGNMENT
    if device.type == "cpu" or classes % 8 == 0 or aligned == 0:
        return [slice(0, classes)]
    # Of 50257 classes, only the last 17 then take cuBLAS's slow kernels.
    return [slice(0, aligned), slice(aligned, classes)]


def _column_sums(matrix: Tensor) -> Tensor:
    if not matrix.is_cpu or matrix.dtype == torch.float32:
        return matrix.sum(0, dtype=torch.float32)
    # On the CPU, torch first copies all that it sums to fp32.
    return torch.cat([part.sum(0, dtype=torch.float32) for part in matrix.split(_WIDENED_CLASSES, dim=1)])


def piece_rows(columns: int, device: torch.device) -> int:
    """The rows of a product that are made at a time, where it can't be added in place."""
    elements = _CPU_PIECE if device.type == "cpu" else _GPU_PIECE
    return max(1, elements // max(1, columns) // ALIGNMENT) * ALIGNMENT


def run_chunks(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    upstream: Tensor | None,
    wanted: Sequence[bool],
    chunk_size: int | None,
    options: LossOptions,
) -> tuple[Tensor, GradientSums]:
    """Each token's loss, and the `wanted` gradients of input, weight and bias, given those of the losses.

    `input` is [tokens, features], and has the dtype of the logits, as the head does. `upstream` is None if no gradient
    is wanted.
    """
    if (counted := tokens_to_keep(target, options.ignore_index)) is None:
        return _run_all(input, weight, bias, target, upstream, wanted, chunk_size, options)

    upstream = None if upstream is None else upstream[counted]
    losses, sums = _run_all(input[counted], weight, bias, target[counted], upstream, wanted, chunk_size, options)
    return spread(losses, counted), sums._replace(input=None if sums.input is None else spread(sums.input, counted))


def tokens_to_keep(target: Tensor, ignore_index: int) -> Tensor | None:
    """A mask, or None for all. On a GPU, the host would have to wait to learn how many tokens are left."""
    return None if not target.is_cpu or (counted := target != ignore_index).all() else counted


def default_chunk_size(tokens: int, classes: int, device: torch.device) -> int:
    least, logits = (_CPU_TOKENS, _CPU_LOGITS) if device.type == "cpu" else (_GPU_TOKENS, _GPU_LOGITS)
    # Equal chunks, since a short last one would cost a full pass over the weight and its gradient.
    chunks = max(1, divide_up(tokens, max(least, logits // classes // 128 * 128)))
    return _round_up(max(1, divide_up(tokens, chunks)), 128)


def default_slice_size(tokens: int, features: int, device: torch.device) -> int:
    """The classes that a pass over all tokens takes at a time. It adds to the input's gradient once for each slice."""
    return max(_CPU_TOKENS if device.type == "cpu" else _GPU_TOKENS, piece_rows(max(tokens, features), device))


def new_logits(like: Tensor, tokens: int, classes: int, dtype: torch.dtype | None = None) -> Tensor:
    """Padded, so that every row is aligned whatever the number of classes."""
    return on_huge_pages(like.new_empty(tokens, _round_up(classes, ALIGNMENT), dtype=dtype))[:, :classes]


def logit_chunks(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, chunk_size: int | None
) -> Iterator[tuple[slice, Tensor]]:
    """Each chunk of tokens and its logits, in a buffer that the next overwrites. Without a weight, they are copied."""
    tokens, classes = len(input), count_classes(input, weight)
    chunk_size = chunk_size or default_chunk_size(tokens, classes, input.device)
    buffer = new_logits(input, min(chunk_size, tokens), classes)
    products = None if weight is None else HeadProducts(weight, bias)
    for start in range(0, tokens, chunk_size):
        chunk, logits = slice(start, start + chunk_size), buffer[: tokens - start]
        if products is None:
            logits.copy_(input[chunk])
        else:
            products.write_logits(input[chunk], logits)
        yield chunk, logits


def run_pass(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    wanted: Sequence[bool],
    chunk_size: int | None,
    kernel: Callable[[slice, Tensor], None],
) -> GradientSums:
    """Give each chunk and its logits to `kernel`, which replaces them by their gradient if any is `wanted`."""
    allocate = input.new_empty if len(input) else input.new_zeros
    shapes = (input.shape, weight.shape, weight.shape[:1])
    sums = GradientSums._make(
        on_huge_pages(allocate(shape, dtype=torch.float32)) if want else None
        for shape, want in zip(shapes, wanted, strict=True)
    )
    products = HeadProducts(weight, bias)
    for chunk, logits in logit_chunks(input, weight, bias, chunk_size):
        kernel(chunk, logits)
        if any(wanted):
            of_chunk = sums._replace(input=None if sums.input is None else sums.input[chunk])
            products.add_gradients(input[chunk], logits, of_chunk, to_input=False, to_head=chunk.start > 0)
    return sums


def _run_all(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    upstream: Tensor | None,
    wanted: Sequence[bool],
    chunk_size: int | None,
    options: LossOptions,
) -> tuple[Tensor, GradientSums]:
    losses, target = input.new_empty(len(input), dtype=torch.float32), target.contiguous()

    def kernel(chunk: slice, logits: Tensor) -> None:
        rows = LossRows(logits[None], target[chunk], losses[chunk])
        run_loss_kernel(rows if upstream is None else rows._replace(upstream=upstream[chunk], grad=logits), options)

    return losses, run_pass(input, weight, bias, wanted, chunk_size, kernel)


def spread(values: Tensor, counted: Tensor) -> Tensor:
    return values.new_zeros(len(counted), *values.shape[1:]).index_put_((counted,), values)


def _round_up(value: int, multiple: int) -> int:
    return divide_up(value, multiple) * multiple
