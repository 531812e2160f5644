"""The kernel under both cross-entropy ops: rows of logits in, and their losses, their gradient or both out."""

import ctypes
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from speed_strategy.ops.backend import CudaOp, Op
from speed_strategy.ops.loss import LossOptions
from speed_strategy.ops.native.cpu import CpuKernel
from speed_strategy.ops.native.cuda import THREADS, CudaModule
from speed_strategy.ops.tensors import KERNEL_DTYPES, sample

# Up to here, a block's threads would have one load each at most, and spend their time in its barriers.
_WARP_CLASSES = 2048
_WARP = 32

# Logits that the reference holds in fp32 at a time.
_CPU_PIECE = 1 << 20
_GPU_PIECE = 1 << 24


class LossRows(NamedTuple):
    """What the kernel reads and writes, for `count` tokens.

    Attributes:
        logits: [sequences, length, classes], with any strides but the last, which is 1.
        target: `count` contiguous int64 labels, in any shape. A label out of range gives NaN.
        losses: Like `target`, but fp32, and written. Without it, `softmax` is read.
        softmax: [count, 2], contiguous fp32: each row's maximum, and its sum of exp(logit - maximum).
        upstream: [count] fp32 of any stride: the gradient of each loss.
        grad: [count, classes] like the logits, written. It may be their own memory.
    """

    logits: Tensor
    target: Tensor
    losses: Tensor | None = None
    softmax: Tensor | None = None
    upstream: Tensor | None = None
    grad: Tensor | None = None


def run_loss_kernel(rows: LossRows, options: LossOptions) -> None:
    if rows.target.numel():
        CROSS_ENTROPY.select((rows.logits.dtype,), rows.logits.device)(rows, options)


class _Arguments(ctypes.Structure):
    """LossRows in csrc/common/cross_entropy.h."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in LossRows._fields),
        *((name, ctypes.c_int64) for name in ("count", "classes", "length", "sequence_stride", "row_stride")),
        *((name, ctypes.c_int64) for name in ("upstream_stride", "grad_stride", "ignore_index")),
        *((name, ctypes.c_float) for name in ("smoothing", "z_loss", "cap")),
    )


def _arguments(rows: LossRows, options: LossOptions) -> _Arguments:
    _, length, classes = rows.logits.shape
    return _Arguments(
        *(None if tensor is None else tensor.data_ptr() for tensor in rows),
        rows.target.numel(),
        classes,
        length,
        *rows.logits.stride()[:2],
        *(0 if tensor is None else tensor.stride(0) for tensor in (rows.upstream, rows.grad)),
        options.ignore_index,
        options.label_smoothing,
        options.z_loss,
        options.logit_cap or 0.0,
    )


def _cpu(kernel: CpuKernel, rows: LossRows, options: LossOptions) -> None:
    kernel(_arguments(rows, options), elements=rows.logits.numel())


def _cuda(module: CudaModule, rows: LossRows, options: LossOptions) -> None:
    arguments = _arguments(rows, options)
    if arguments.classes <= _WARP_CLASSES:
        module.launch("warp_for_each_row", arguments, blocks=math.ceil(arguments.count * _WARP / THREADS))
    else:
        module.launch("block_for_each_row", arguments, blocks=arguments.count)


def _reference(rows: LossRows, options: LossOptions) -> None:
    logits, losses = rows.logits.flatten(0, 1), None if rows.losses is None else rows.losses.view(-1)
    rows = rows._replace(logits=logits, target=rows.target.view(-1), losses=losses)
    step = max(1, (_CPU_PIECE if logits.is_cpu else _GPU_PIECE) // logits.shape[1])
    for start in range(0, len(logits), step):
        piece = (None if tensor is None else tensor[start : start + step] for tensor in rows)
        _reference_piece(options, *piece)


def _reference_piece(options: LossOptions, *tensors: Any) -> None:
    logits, target, losses, softmax, upstream, grad = tensors
    ignore_index, smoothing, z_loss, cap = options
    classes = logits.shape[1]
    label = target.clamp(0, classes - 1)[:, None]
    ignored, invalid = (target == ignore_index)[:, None], label != target[:, None]

    values = logits.float()
    if cap is not None:
        squashed = torch.tanh(values / cap)
        values = squashed * cap
    maximum = values.amax(1, keepdim=True) if losses is not None else softmax[:, :1]
    shifted = values - maximum
    weights = shifted.exp()
    total = weights.sum(1, keepdim=True) if losses is not None else softmax[:, 1:]
    log_partition = maximum + total.log()

    if losses is not None:
        loss = total.log() - (1 - smoothing) * shifted.gather(1, label)
        if smoothing:
            loss -= smoothing * shifted.mean(1, keepdim=True)
        if z_loss:
            loss += z_loss * log_partition.square()
        losses.copy_(loss.masked_fill_(invalid, math.nan).masked_fill_(ignored, 0)[:, 0])
        if softmax is not None:
            softmax.copy_(torch.cat([maximum, total], 1))
    if grad is not None:
        weights *= (1 + 2 * z_loss * log_partition) / total if z_loss else 1 / total
        weights.sub_(smoothing / classes).scatter_add_(1, label, torch.full_like(total, smoothing - 1))
        weights *= upstream[:, None].masked_fill(invalid, math.nan).masked_fill(ignored, 0)
        grad.copy_(weights if cap is None else weights * (1 - squashed.square()))


def _example(run: Callable[..., None], variant: Any, device: torch.device) -> list[Tensor]:
    results = []
    for classes in (77, 9001):
        target = torch.tensor([classes - 1, -100, 40], device=device)
        upstream = sample(3, torch.float32, device, seed=0)
        for options in (LossOptions(), LossOptions(label_smoothing=0.1, z_loss=0.01, logit_cap=3.0)):
            logits = sample(3 * classes, variant[0], device, seed=classes, offset=1).view(1, 3, classes)
            losses, softmax, grad = upstream.new_empty(2, 3), upstream.new_empty(3, 2), logits.new_empty(3, classes)
            run(LossRows(logits, target, losses[0], softmax), options)
            run(LossRows(logits, target, None, softmax, upstream, grad), options)
            run(LossRows(logits, target, losses[1], None, upstream, logits[0]), options)
            results += [losses, grad, logits]
    return results


CROSS_ENTROPY = Op(
    name="cross_entropy",
    variants=[(dtype,) for dtype in KERNEL_DTYPES],
    reference=_reference,
    cpu=_cpu,
    cuda=CudaOp(_cuda, _example),
)
