"""One pass of a linear head and its loss over chunks of tokens, which share one buffer of logits."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from speed_strategy.ops.head_products import ALIGNMENT, Gradients, HeadProducts
from speed_strategy.ops.loss import LossOptions
from speed_strategy.ops.loss_kernel import LossRows, run_loss_kernel

# Each chunk reads and writes the whole fp32 weight gradient: 8 bytes for every 2 * tokens operations. An H100 does
# about 270 operations in the time that it moves a byte, so with 2048 tokens that traffic takes half the product's time,
# and can hide behind it. Narrower heads get more tokens, up to a number of logits.
_GPU_TOKENS, _GPU_LOGITS = 2048, 1 << 28
_CPU_TOKENS, _CPU_LOGITS = 512, 1 << 22


def run_chunks(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    upstream: Tensor | None,
    wanted: Sequence[bool],
    chunk_size: int | None,
    options: LossOptions,
) -> tuple[Tensor, Gradients]:
    """Each token's loss, and the `wanted` gradients of input, weight and bias, given those of the losses.

    `input` is [tokens, features], and has the dtype of the logits, as the head does. `upstream` is None if no gradient
    is wanted.
    """
    # Elsewhere, the host would have to wait for the device to learn how many tokens are left.
    if not input.is_cpu or (counted := target != options.ignore_index).all():
        return _run_all(input, weight, bias, target, upstream, wanted, chunk_size, options)

    upstream = None if upstream is None else upstream[counted]
    losses, sums = _run_all(input[counted], weight, bias, target[counted], upstream, wanted, chunk_size, options)
    return _spread(losses, counted), sums._replace(input=None if sums.input is None else _spread(sums.input, counted))


def default_chunk_size(tokens: int, classes: int, device: torch.device) -> int:
    least, logits = (_CPU_TOKENS, _CPU_LOGITS) if device.type == "cpu" else (_GPU_TOKENS, _GPU_LOGITS)
    # Equal chunks, since a short last one would cost a whole pass over the weight and its gradient.
    chunks = max(1, math.ceil(tokens / max(least, logits // classes // 128 * 128)))
    return _round_up(max(1, math.ceil(tokens / chunks)), 128)


def _run_all(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    upstream: Tensor | None,
    wanted: Sequence[bool],
    chunk_size: int | None,
    options: LossOptions,
) -> tuple[Tensor, Gradients]:
    tokens, classes = len(input), len(weight)
    chunk_size = chunk_size or default_chunk_size(tokens, classes, input.device)
    allocate = input.new_empty if tokens else input.new_zeros
    shapes = (input.shape, weight.shape, (classes,))
    sums = Gradients(
        *(allocate(shape, dtype=torch.float32) if want else None for shape, want in zip(shapes, wanted, strict=True))
    )
    losses = input.new_empty(tokens, dtype=torch.float32)
    # Padded, so that every row is aligned whatever the number of classes.
    buffer = input.new_empty(min(chunk_size, tokens), _round_up(classes, ALIGNMENT))
    products, target = HeadProducts(weight, bias), target.contiguous()

    for start in range(0, tokens, chunk_size):
        chunk = slice(start, start + chunk_size)
        logits = buffer[: min(chunk_size, tokens - start), :classes]
        products.write_logits(input[chunk], logits)
        rows = LossRows(logits[None], target[chunk], losses[chunk])
        if upstream is None:
            run_loss_kernel(rows, options)
            continue
        run_loss_kernel(rows._replace(upstream=upstream[chunk], grad=logits), options)
        of_chunk = sums._replace(input=None if sums.input is None else sums.input[chunk])
        products.add_gradients(input[chunk], logits, of_chunk, first=start == 0)
    return losses, sums


def _spread(values: Tensor, counted: Tensor) -> Tensor:
    return values.new_zeros(len(counted), *values.shape[1:]).index_put_((counted,), values)


def _round_up(value: int, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple
