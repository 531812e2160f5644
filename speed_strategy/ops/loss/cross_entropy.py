"""Cross-entropy that reads 16-bit logits as they are, and saves two numbers a token for backward.

Its kernel takes rows of logits, and writes their losses, their gradient or both. The fused heads use it too.
"""

import ctypes
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from speed_strategy.ops.backend import CudaOp, Op
from speed_strategy.ops.core.library import define, needs_reference, reference_gradients
from speed_strategy.ops.core.pages import on_huge_pages
from speed_strategy.ops.core.tensors import KERNEL_DTYPES, divide_up, pieces, sample
from speed_strategy.ops.loss.options import (
    OPTIONS_SCHEMA,
    LossOptions,
    check_labels,
    check_options,
    check_target,
    count_tokens,
    reduce_losses,
    reference_loss,
)
from speed_strategy.ops.native.cpu import CpuKernel
from speed_strategy.ops.native.cuda import THREADS, WARP, CudaModule

# Up to here, a block's threads would have one load each at most, and spend their time in its barriers.
_WARP_CLASSES = 2048


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logit_cap: float | None = None,
    temperature: float = 1.0,
) -> Tensor:
    """The cross-entropy of `logits` [..., classes] and integer labels `target` [...], in fp32 for 16-bit logits.

    Args:
        ignore_index: Tokens with this label have no loss and no gradient, and don't count towards the mean.
        reduction: "mean", "sum", or "none" for a loss of the shape of `target`.
        label_smoothing: The part of each label's probability that is spread evenly over all classes.
        z_loss: Adds `z_loss * logsumexp(logits) ** 2` to each token's loss.
        logit_cap: First replaces the logits by `logit_cap * tanh(logits / logit_cap)`.
        temperature: Then divides them.
    """
    options = LossOptions(ignore_index, label_smoothing, z_loss, logit_cap, float(temperature))
    check_options(options, reduction)
    check_target(target, "logits", logits)
    if logits.shape[-1] == 0:
        raise ValueError(f"logits has shape {tuple(logits.shape)}. Its last dimension needs at least one class.")
    return unchecked_cross_entropy(logits, target.long(), reduction, options)


def unchecked_cross_entropy(logits: Tensor, target: Tensor, reduction: str, options: LossOptions) -> Tensor:
    if needs_reference(logits):
        return reference_loss(logits, target, reduction, options)
    return _FORWARD(logits, target, reduction, *options)[0]


class CrossEntropyLoss(nn.Module):
    """`cross_entropy` as a module. Unlike in `torch.nn.CrossEntropyLoss`, the classes are the last dimension."""

    def __init__(
        self,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        logit_cap: float | None = None,
    ) -> None:
        super().__init__()
        check_options(LossOptions(ignore_index, label_smoothing, z_loss, logit_cap), reduction)
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.label_smoothing = label_smoothing
        self.z_loss = z_loss
        self.logit_cap = logit_cap

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(
            logits,
            target,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            z_loss=self.z_loss,
            logit_cap=self.logit_cap,
        )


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
        *((name, ctypes.c_float) for name in ("smoothing", "z_loss", "cap", "scale")),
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
        1 / options.temperature,
    )


def _cpu(kernel: CpuKernel, rows: LossRows, options: LossOptions) -> None:
    kernel(_arguments(rows, options), elements=rows.logits.numel())


def _cuda(module: CudaModule, rows: LossRows, options: LossOptions) -> None:
    arguments = _arguments(rows, options)
    if arguments.classes <= _WARP_CLASSES:
        module.launch("warp_for_each_row", arguments, blocks=divide_up(arguments.count * WARP, THREADS))
    else:
        module.launch("block_for_each_row", arguments, blocks=arguments.count)


def _reference(rows: LossRows, options: LossOptions) -> None:
    logits, losses = rows.logits.flatten(0, 1), None if rows.losses is None else rows.losses.view(-1)
    rows = rows._replace(logits=logits, target=rows.target.view(-1), losses=losses)
    for piece in pieces(logits, logits.shape[1]):
        _reference_piece(options, *(None if tensor is None else tensor[piece] for tensor in rows))


def _reference_piece(options: LossOptions, *tensors: Any) -> None:
    logits, target, losses, softmax, upstream, grad = tensors
    ignore_index, smoothing, z_loss, cap, temperature = options
    classes = logits.shape[1]
    label = target.clamp(0, classes - 1)[:, None]
    ignored, invalid = (target == ignore_index)[:, None], label != target[:, None]

    values = logits.float()
    if cap is not None:
        squashed = torch.tanh(values / cap)
        values = squashed * cap
    values = values * (1 / temperature)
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
        weights *= upstream[:, None].masked_fill(invalid, math.nan).masked_fill(ignored, 0) / temperature
        grad.copy_(weights if cap is None else weights * (1 - squashed.square()))


def _example(run: Callable[..., None], variant: Any, device: torch.device) -> list[Tensor]:
    results = []
    for classes in (77, 9001):
        target = torch.tensor([classes - 1, -100, 40], device=device)
        upstream = sample(3, torch.float32, device, seed=0)
        capped = LossOptions(label_smoothing=0.1, z_loss=0.01, logit_cap=3.0, temperature=1.3)
        for options in (LossOptions(), LossOptions(temperature=0.7), capped):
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


def _as_sequences(logits: Tensor) -> Tensor:
    """The kernel's layout. It is a view for slices such as `logits[:, :-1]` and `logits[..., :classes]`."""
    if logits.stride(-1) != 1:
        logits = logits.contiguous()
    return logits.reshape(logits.shape[:-2].numel(), logits.shape[-2:-1].numel(), logits.shape[-1])


def _forward(logits: Tensor, target: Tensor, reduction: str, *values: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, each token's softmax, and the number of tokens that count."""
    options = LossOptions(*values)
    losses = logits.new_empty(target.shape, dtype=torch.float32)
    softmax = losses.new_empty(target.numel(), 2)
    run_loss_kernel(LossRows(_as_sequences(logits), target.contiguous(), losses, softmax), options)
    count = count_tokens(target, options.ignore_index)
    loss = reduce_losses(losses, count, reduction)
    check_labels(target, logits.shape[-1], options.ignore_index, loss)
    return loss, softmax, count


def _fake_forward(logits: Tensor, target: Tensor, reduction: str, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    loss = logits.new_empty(target.shape if reduction == "none" else (), dtype=torch.float32)
    return loss, loss.new_empty(target.numel(), 2), target.new_empty(())


def _setup_context(ctx: Any, inputs: tuple, output: tuple[Tensor, ...]) -> None:
    logits, target, ctx.reduction, *options = inputs
    ctx.options = LossOptions(*options)
    ctx.save_for_backward(logits, target, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, upstream: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    logits, target, softmax, count = ctx.saved_tensors
    if upstream is None:
        grad = None
    elif torch.is_grad_enabled():
        arguments = (logits, target, ctx.reduction, ctx.options)
        grad = reference_gradients(reference_loss, arguments, [upstream], (True, False, False, False))[0]
    else:
        upstream = upstream / count if ctx.reduction == "mean" else upstream
        grad = _GRADIENT(upstream.expand(target.shape), logits, target, softmax, *ctx.options)
    return grad, *[None] * (len(ctx.needs_input_grad) - 1)


def _gradient(upstream: Tensor, logits: Tensor, target: Tensor, softmax: Tensor, *options: Any) -> Tensor:
    grad = on_huge_pages(_empty_gradient(upstream, logits))
    rows = LossRows(
        _as_sequences(logits),
        target.contiguous(),
        softmax=softmax.contiguous(),
        upstream=upstream.reshape(-1),
        grad=grad.view(-1, logits.shape[-1]),
    )
    run_loss_kernel(rows, LossOptions(*options))
    return grad


def _empty_gradient(upstream: Tensor, logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape)


_FORWARD = define(
    f"cross_entropy(Tensor logits, Tensor target, str reduction, {OPTIONS_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    kernel=_forward,
    fake=_fake_forward,
    setup_context=_setup_context,
    backward=_backward,
)
_GRADIENT = define(
    f"cross_entropy_backward(Tensor grad, Tensor logits, Tensor target, Tensor softmax, {OPTIONS_SCHEMA}) -> Tensor",
    kernel=_gradient,
    fake=_empty_gradient,
)
